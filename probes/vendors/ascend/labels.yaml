# The labels of Huawei's device plugin, which is part of MindCluster. The profile gives their values.
mindCluster:
  keys: [accelerator, node.kubernetes.io/npu., mind-cluster/npu-, huawei.com/driver.]
  traces: [baseDeviceInfos]
  exceptKeys: [accelerator]  # administrators and node pools set it too
