# IP over InfiniBand on a NIC that pods share. Needs Multus, and the ipoib and whereabouts CNI plugins.
# Put your interface's name in place of ib0, here and in the agent's configuration:
#
#   rdma:
#     ipoib: true
#     pools:
#       - {resourceName: rdma/infiniband, selectors: {ifNames: [ib0]}}
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: ipoib
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "name": "ipoib",
      "type": "ipoib",
      "master": "ib0",
      "ipam": {"type": "whereabouts", "range": "192.168.10.0/24"}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: ipoib
  annotations:
    k8s.v1.cni.cncf.io/networks: ipoib
spec:
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "ls /dev/infiniband /sys/class/net; exec sleep infinity"]
      securityContext:
        capabilities:
          add: [IPC_LOCK]  # RDMA pins memory
      resources:
        limits:
          rdma/infiniband: 1
