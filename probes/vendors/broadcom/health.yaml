events:
  # After the address may come the name of the network interface, or of the RDMA device.
  - code: nic
    pattern: 'bnxt_en (?P<address>[0-9a-f:]+\.[0-7])(?: [-\w.]+)?: (?:QPLIB: )?'
    kinds:
      stalled: 'bnxt_re_is_fw_stalled: FW STALL'
      restarting: Fatal firmware reset event|Firmware fatal reset event
      recovery-failed: Firmware reset aborted

remedies:
  reset: Stop the jobs that use the NIC, and reboot. If it recurs, update the NIC's firmware and driver together.
