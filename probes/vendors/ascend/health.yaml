remedies:
  reset: >-
    Drain the node, and reset the chip with `npu-smi set -t reset -i CARD -c CHIP`, which may reset the others too;
    or reboot. If it stays withdrawn after its code has gone, run `accelnode clear-fault {address}`.
