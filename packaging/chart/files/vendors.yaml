# Generated from probes/vendors by `make manifests`.
amd:
  accelerator: true
  resources:
  - amd.com/gpu
  taints:
  - amd.com/gpu
ascend:
  accelerator: true
  resources:
  - huawei.com/Ascend310
  - huawei.com/Ascend310P
  - huawei.com/Ascend910
  - huawei.com/npu
  taints:
  - huawei.com/Ascend910
  - huawei.com/Ascend310
  - huawei.com/Ascend310P
  - huawei.com/npu
broadcom:
  pooled: true
cambricon:
  accelerator: true
  resources:
  - cambricon.com/mlu
efa:
  resources:
  - vpc.amazonaws.com/efa
gaudi:
  accelerator: true
  resources:
  - habana.ai/gaudi
  taints:
  - habana.ai/gaudi
hygon:
  accelerator: true
  resources:
  - hygon.com/dcu
mellanox:
  knowsRoot: true
  pooled: true
moffett:
  accelerator: true
  resources:
  - moffett.ai/spu
  taints:
  - moffett.ai/spu
nvidia:
  accelerator: true
  idleEnv:
    NVIDIA_VISIBLE_DEVICES: void
  knowsRoot: true
  rdmaHeaders:
    below: /run/mellanox/
    directory: ofa_kernel
    from: mellanox
    path: /run/mellanox/drivers/usr/src
    variable: GPU_DIRECT_RDMA_ENABLED
  resources:
  - nvidia.com/gpu
  taints:
  - nvidia.com/gpu
pensando:
  resources:
  - amd.com/nic
  - amd.com/vnic
