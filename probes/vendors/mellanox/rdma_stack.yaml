# OFED, which replaces the kernel's RDMA stack and adds the peer-memory API to it.
name: OFED
packages: MLNX_OFED or DOCA-OFED
modulePrefixes: [mlx]
