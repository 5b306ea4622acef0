# RoCE on a NIC that pods share. Needs Multus, and the macvlan and whereabouts CNI plugins.
# Put your interface's name in place of ens1, here and in the agent's configuration:
#
#   rdma:
#     pools:
#       - {resourceName: rdma/roce, selectors: {ifNames: [ens1]}}
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: macvlan
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "name": "macvlan",
      "type": "macvlan",
      "master": "ens1",
      "mode": "bridge",
      "ipam": {"type": "whereabouts", "range": "192.168.11.0/24"}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: macvlan
  annotations:
    k8s.v1.cni.cncf.io/networks: macvlan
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
          rdma/roce: 1
