events:
  - code: xid
    pattern: 'NVRM: Xid \((?:PCI:)?(?P<address>[0-9a-fA-F:.]+)(?: GPU-[A-Z]+:\w+)*\): (?P<number>[0-9]{1,4})(?![0-9])'
  - code: sxid
    pattern: 'nvidia-nvswitch[0-9]+: SXid \(PCI:(?P<address>[0-9a-fA-F:.]+)\): (?P<number>[0-9]{5})(?![0-9])'
  - code: init-failed
    pattern: 'NVRM: GPU (?P<address>[0-9a-fA-F:.]+): RmInitAdapter failed'
  # Logged without an Xid. During a probe it is one record of three lines.
  - code: fell-off-bus
    pattern: 'NVRM: (?:The NVIDIA )?GPU (?:at )?(?P<address>[0-9a-fA-F:.]+[0-9])(?:: GPU has| has|\\x0a.*) fallen off the bus'

remedies:
  # `accelnode hold` closes the agent's NVML, which would otherwise make the reset fail.
  reset: &reset >-
    Stop whatever uses the GPU, and run `accelnode hold nvidia && nvidia-smi --gpu-reset -i {address}
    && accelnode clear-fault {address}; accelnode release nvidia`. Or reboot.
  reset-switch: >-
    Reboot. Or stop whatever uses any GPU, and run `accelnode hold nvidia && systemctl stop nvidia-fabricmanager
    && nvidia-smi --gpu-reset && accelnode clear-fault {address}; systemctl start nvidia-fabricmanager;
    accelnode release nvidia`. Clear any other switch's fault with it.
  row-remap-pending: *reset
  page-retirement-pending: *reset
  ecc-uncorrected: *reset
  report: If it comes again, send NVIDIA what `nvidia-bug-report.sh` saves.
  xid-54: Power the machine off, and check the GPU's power cables.
  xid-63: A bad part of its memory is taken out of use at the next reset. Nothing is urgent.
  xid-92: It corrects many memory errors. If that goes on, have the GPU checked.
  xid-78: Install a vGPU manager and a guest driver that go together.
  row-remap-failed: Have the GPU replaced. `nvidia-smi -q -d ROW_REMAPPER -i {address}` shows the evidence.
  links-down: Run `nvidia-smi nvlink --status -i {address}` to see which. If a reboot does not bring them up, have the board checked.
  fabric-unhealthy: Read the Fabric section of `nvidia-smi -q -i {address}`, and the log of Fabric Manager or of the switch trays.
  imex-recovery: Run `systemctl restart nvidia-imex` on the nodes of its IMEX domain.
