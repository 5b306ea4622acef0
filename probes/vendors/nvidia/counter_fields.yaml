# The fields that a dcgm-exporter counters file may name. `unit` is the exporter's unit in our base units.
# With `fault`, the value is the number of a fault of that name, and labels describe it.
prefixes: [DCGM_FI_, DCGM_EXP_]

fields:
  DCGM_FI_DEV_SM_CLOCK: {reading: clock, unit: 1000000}
  DCGM_FI_DEV_MEM_CLOCK: {reading: memory_clock, unit: 1000000}
  DCGM_FI_DEV_GPU_TEMP: {reading: temperature}
  DCGM_FI_DEV_MEMORY_TEMP: {reading: memory_temperature}
  DCGM_FI_DEV_POWER_USAGE: {reading: power}
  DCGM_FI_DEV_ENFORCED_POWER_LIMIT: {reading: power_limit}
  DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION: {reading: energy, unit: 0.001}
  DCGM_FI_DEV_PCIE_REPLAY_COUNTER: {reading: pcie_replays}
  DCGM_FI_DEV_GPU_UTIL: {reading: utilization, unit: 0.01}
  DCGM_FI_DEV_MEM_COPY_UTIL: {reading: memory_utilization, unit: 0.01}
  DCGM_FI_DEV_ENC_UTIL: {reading: encoder_utilization, unit: 0.01}
  DCGM_FI_DEV_DEC_UTIL: {reading: decoder_utilization, unit: 0.01}
  DCGM_FI_DEV_XID_ERRORS: {reading: last_xid, fault: xid}
  DCGM_FI_DEV_FB_TOTAL: {reading: memory_total, unit: 1048576}
  DCGM_FI_DEV_FB_FREE: {reading: memory_free, unit: 1048576}
  DCGM_FI_DEV_FB_USED: {reading: memory_used, unit: 1048576}
  DCGM_FI_DEV_FB_RESERVED: {reading: memory_reserved, unit: 1048576}
  DCGM_FI_DEV_ECC_SBE_VOL_TOTAL: {reading: ecc_corrected}
  DCGM_FI_DEV_ECC_DBE_VOL_TOTAL: {reading: ecc_uncorrected}
  DCGM_FI_DEV_CORRECTABLE_REMAPPED_ROWS: {reading: rows_correctable}
  DCGM_FI_DEV_UNCORRECTABLE_REMAPPED_ROWS: {reading: rows_uncorrectable}
  DCGM_FI_DEV_ROW_REMAP_FAILURE: {reading: row_remap_failed}
  DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL: {reading: link_rate, unit: 1024000}  # DCGM divides KiB/s by 1000
  DCGM_FI_DEV_VGPU_LICENSE_STATUS: {reading: vgpu_licensed}
  DCGM_FI_PROF_GR_ENGINE_ACTIVE: {reading: compute_activity}
  DCGM_FI_PROF_PIPE_TENSOR_ACTIVE: {reading: tensor_activity}
  DCGM_FI_PROF_DRAM_ACTIVE: {reading: memory_activity}
  DCGM_FI_PROF_PCIE_TX_BYTES: {reading: pcie_transmit_rate}
  DCGM_FI_PROF_PCIE_RX_BYTES: {reading: pcie_receive_rate}

labelFields:
  DCGM_FI_DRIVER_VERSION: driver
  DCGM_FI_DEV_SERIAL: serial
  DCGM_FI_DEV_NAME: product

# dcgm-exporter 1.x, as its `1.x-compatibility-metrics.csv` asks for it.
legacyFields:
  dcgm_sm_clock: DCGM_FI_DEV_SM_CLOCK
  dcgm_memory_clock: DCGM_FI_DEV_MEM_CLOCK
  dcgm_gpu_temp: DCGM_FI_DEV_GPU_TEMP
  dcgm_memory_temp: DCGM_FI_DEV_MEMORY_TEMP
  dcgm_power_usage: DCGM_FI_DEV_POWER_USAGE
  dcgm_total_energy_consumption: DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION
  dcgm_pcie_replay_counter: DCGM_FI_DEV_PCIE_REPLAY_COUNTER
  dcgm_gpu_utilization: DCGM_FI_DEV_GPU_UTIL
  dcgm_mem_copy_utilization: DCGM_FI_DEV_MEM_COPY_UTIL
  dcgm_enc_utilization: DCGM_FI_DEV_ENC_UTIL
  dcgm_dec_utilization: DCGM_FI_DEV_DEC_UTIL
  dcgm_xid_errors: DCGM_FI_DEV_XID_ERRORS
  dcgm_fb_free: DCGM_FI_DEV_FB_FREE
  dcgm_fb_used: DCGM_FI_DEV_FB_USED
  dcgm_ecc_sbe_volatile_total: DCGM_FI_DEV_ECC_SBE_VOL_TOTAL
  dcgm_ecc_dbe_volatile_total: DCGM_FI_DEV_ECC_DBE_VOL_TOTAL
  dcgm_nvlink_bandwidth_total: DCGM_FI_DEV_NVLINK_BANDWIDTH_TOTAL
legacyUnsupported:
  - dcgm_board_limit_violation
  - dcgm_ecc_dbe_aggregate_total
  - dcgm_ecc_sbe_aggregate_total
  - dcgm_low_util_violation
  - dcgm_nvlink_data_crc_error_count_total
  - dcgm_nvlink_flit_crc_error_count_total
  - dcgm_nvlink_recovery_error_count_total
  - dcgm_nvlink_replay_error_count_total
  - dcgm_pcie_rx_throughput
  - dcgm_pcie_tx_throughput
  - dcgm_power_violation
  - dcgm_reliability_violation
  - dcgm_retired_pages_dbe
  - dcgm_retired_pages_pending
  - dcgm_retired_pages_sbe
  - dcgm_sync_boost_violation
  - dcgm_thermal_violation
