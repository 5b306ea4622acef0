events:
  # After the address the driver may print its name again, an event number, and the die.
  - code: amdgpu
    pattern: 'amdgpu (?P<address>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]): (?:amdgpu: +)?(?:\{[0-9]+\} ?)?(?:socket: [0-9]+,? (?:die: [0-9]+,? )?)?'
    kinds:
      # Each report is followed by the sums "in total", which may be 0 or old.
      uncorrectable: '[1-9][0-9]* (?:new )?uncorrectable hardware errors detected in (?!total)|uncorrectable hardware error ?\(ERREVENT_ATHUB_INTERRUPT\) detected'
      correctable: '[1-9][0-9]* (?:new )?correctable hardware errors detected(?! in total)'
      deferred: '[1-9][0-9]* (?:new )?deferred hardware errors detected in (?!total)|Poison is created'
      poison: 'poison is consumed|GPU reset for \w+ RAS poison consumption'
      bad-pages: 'Saved bad pages [0-9]+ reaches threshold|RAS records: ?[0-9]+ exceed threshold'
      reset: 'GPU reset begin'
      reset-failed: 'GPU reset(?:\([0-9]+\))? failed'
      reset-done: 'GPU reset(?:\([0-9]+\))? succeeded!'
      init-failed: 'Fatal error during GPU init'
      lost: 'device lost from bus'
      throttled: 'WARN: GPU (?:is throttled|thermal throttling temperature reached)'
      page-fault: '\[\w+\] +(?:(?:no-)?retry )?page fault'
      ring-timeout: 'ring \S+ timeout'
  - code: amdgpu-started
    pattern: '\[drm\] Initialized amdgpu [0-9. ]+ for (?P<address>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]) on minor'

remedies:
  reset: >-
    Drain the node, since a reset reaches every card of the XGMI hive. Then run
    `amd-smi reset --gpureset --gpu {address} && accelnode clear-fault {address}`. Or reboot.
  amdgpu-uncorrectable: >-
    Drain the node and reboot it: the counters outlast a reset of the card. If it comes again, have the card checked.
  amdgpu-bad-pages: Have the card replaced. `amd-smi bad-pages --gpu {address}` shows the evidence.
  amdgpu-init-failed: >-
    Read the lines before it in `dmesg`. The usual causes are missing firmware, and a driver that is older than the card.
  amdgpu-reset: The lines before it in `dmesg` say what hung. Jobs on its XGMI hive have lost their memory.
  amdgpu-deferred: The driver retires the page. If that goes on, have the card checked.
  amdgpu-throttled: Check the fans, the heat sink and the inlet temperature.
  page-retirement-pending: The pages are retired when the job that has them ends. If this stays, reboot.
