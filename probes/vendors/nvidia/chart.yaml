taints: [nvidia.com/gpu]
# The driver image builds its peer-memory module against the RDMA stack's headers, if `variable` is true.
rdmaHeaders:
  from: mellanox
  below: /run/mellanox/
  path: /run/mellanox/drivers/usr/src
  directory: ofa_kernel
  variable: GPU_DIRECT_RDMA_ENABLED
driver:
  image: ""
  command: [nvidia-driver, init]
  # Where OFED's headers come from, for peer memory: container, host or none.
  # auto is container if OFED runs in one, and otherwise host.
  ofed: auto
  readyCheck: test -d /run/nvidia/driver/usr && nvidia-smi
  readyFile: /run/nvidia/validations/.driver-ctr-ready
  hostPaths:
    - {path: /run/nvidia, type: DirectoryOrCreate, mountPropagation: Bidirectional}
    - {path: /run/nvidia/driver/lib/firmware, type: DirectoryOrCreate, mountPath: /lib/firmware}
    - {path: /run/nvidia-fabricmanager, type: DirectoryOrCreate}
    - {path: /run/mellanox/drivers, type: DirectoryOrCreate, mountPropagation: HostToContainer}
    - {path: /etc/os-release, mountPath: /host-etc/os-release, readOnly: true}
    - {path: /sys/module/firmware_class/parameters/path}
    - {path: /var/log}
    - {path: /dev/log}
