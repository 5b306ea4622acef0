events:
  - code: nic
    pattern: 'ionic (?P<address>[0-9a-f:.]+):\s'
    kinds:
      stalled: FW heartbeat stalled
      stopped: FW stopped
      resumed: FW heartbeat restored
      restarted: 'FW running|FW Up: LIFs restarted'

remedies:
  reset: If the firmware is being updated, wait for it to start. Otherwise stop the jobs that use the NIC, and reboot.
