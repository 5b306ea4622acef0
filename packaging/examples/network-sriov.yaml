# RoCE on a virtual function of the pod's own. Needs Multus, and the sriov and whereabouts CNI plugins.
# For the host-device plugin, change "type". Create the functions first, and put your interface's name
# in place of ens1 in the agent's configuration:
#
#   rdma:
#     sriov:
#       - {resourceName: example.com/roce_vf, selectors: {pfNames: [ens1]}}
apiVersion: k8s.cni.cncf.io/v1
kind: NetworkAttachmentDefinition
metadata:
  name: sriov
  annotations:
    # Multus passes the PCI address of the pod's function to the CNI plugin.
    k8s.v1.cni.cncf.io/resourceName: example.com/roce_vf
spec:
  config: |
    {
      "cniVersion": "0.3.1",
      "name": "sriov",
      "type": "sriov",
      "ipam": {"type": "whereabouts", "range": "192.168.12.0/24"}
    }
---
apiVersion: v1
kind: Pod
metadata:
  name: sriov
  annotations:
    k8s.v1.cni.cncf.io/networks: sriov
spec:
  containers:
    - name: main
      image: debian:13-slim
      command: [sh, -c, "ls /dev/infiniband /sys/class/net; printenv PCIDEVICE_EXAMPLE_COM_ROCE_VF; exec sleep infinity"]
      securityContext:
        capabilities:
          add: [IPC_LOCK]  # RDMA pins memory
      resources:
        limits:
          example.com/roce_vf: 1
