# Generated from probes/vendors by `make manifests`.
amd:
  accelerator: true
  taints:
  - amd.com/gpu
ascend:
  accelerator: true
  taints:
  - huawei.com/Ascend910
  - huawei.com/Ascend310
  - huawei.com/Ascend310P
  - huawei.com/npu
broadcom: {}
cambricon:
  accelerator: true
efa: {}
gaudi:
  accelerator: true
  taints:
  - habana.ai/gaudi
hygon:
  accelerator: true
mellanox:
  knowsRoot: true
moffett:
  accelerator: true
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
  taints:
  - nvidia.com/gpu
pensando: {}
