"""The metric names of dcgm-exporter 1.x, which its `1.x-compatibility-metrics.csv` asks for."""

# Name -> the field of today that it is served from.
LEGACY_FIELDS = {
    "dcgm_sm_clock": "DCGM_FI_DEV_SM_CLOCK",
    "dcgm_memory_clock": "DCGM_FI_DEV_MEM_CLOCK",
    "dcgm_gpu_temp": "DCGM_FI_DEV_GPU_TEMP",
    "dcgm_memory_temp": "DCGM_FI_DEV_MEMORY_TEMP",
    "dcgm_power_usage": "DCGM_FI_DEV_POWER_USAGE",
    "dcgm_total_energy_consumption": "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION",
    "dcgm_pcie_replay_counter": "DCGM_FI_DEV_PCIE_REPLAY_COUNTER",
    "dcgm_gpu_utilization": "DCGM_FI_DEV_GPU_UTIL",
    "dcgm_mem_copy_utilization": "DCGM_FI_DEV_MEM_COPY_UTIL",
    "dcgm_enc_utilization": "DCGM_FI_DEV_ENC_UTIL",
    "dcgm_dec_utilization": "DCGM_FI_DEV_DEC_UTIL",
    "dcgm_xid_errors": "DCGM_FI_DEV_XID_ERRORS",
    "dcgm_fb_free": "DCGM_FI_DEV_FB_FREE",
    "dcgm_fb_used": "DCGM_FI_DEV_FB_USED",
    "dcgm_ecc_sbe_volatile_total": "DCGM_FI_DEV_ECC_SBE_VOL_TOTAL",
    "dcgm_ecc_dbe_volatile_total": "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL",
}

# With those that accelnode cannot supply.
LEGACY_NAMES = {
    *LEGACY_FIELDS,
    *(f"dcgm_pcie_{way}_throughput" for way in ("tx", "rx")),
    *(f"dcgm_ecc_{kind}_aggregate_total" for kind in ("sbe", "dbe")),
    *(f"dcgm_retired_pages_{kind}" for kind in ("sbe", "dbe", "pending")),
    *(f"dcgm_nvlink_{kind}_error_count_total" for kind in ("flit_crc", "data_crc", "replay", "recovery")),
    "dcgm_nvlink_bandwidth_total",
    *(
        f"dcgm_{cause}_violation"
        for cause in ("power", "thermal", "sync_boost", "board_limit", "low_util", "reliability")
    ),
}
