events:
  # Some lines give the address a second time.
  - code: gaudi
    pattern: 'habanalabs (?P<address>[0-9a-f:.]+): (?:[0-9a-f:.]+ )?'
    kinds:
      heartbeat-lost: Device heartbeat failed
      reset-failed: Failed to reset! Device is NOT usable

remedies:
  reset: >-
    Stop the job on it, and run `echo 1 > /sys/bus/pci/devices/{address}/hard_reset`, or reboot.
    On old kernels that file is in /sys/class/accel/accelN/device. The card returns once its status is Operational.
