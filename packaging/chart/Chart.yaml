apiVersion: v2
name: accelnode
description: One agent per host that takes accelerators and RDMA NICs from the PCI bus to a pod
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
keywords: [gpu, rdma, device-plugin, dra, nvidia, mellanox, cambricon, hygon, moffett]
