# The labels of the Network Operator. The profile gives their values.
networkOperator:
  keys: [network.nvidia.com/]
  traces: [nvidia.com/ofed-driver-upgrade]
