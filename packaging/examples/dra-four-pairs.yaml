# Four GPUs, each with its own NIC.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: four-pairs
spec:
  spec:
    devices:
      requests:
        - {name: gpu-0, exactly: {deviceClassName: nvidia.accelnode.io}}
        - {name: nic-0, exactly: {deviceClassName: nic.accelnode.io}}
        - {name: gpu-1, exactly: {deviceClassName: nvidia.accelnode.io}}
        - {name: nic-1, exactly: {deviceClassName: nic.accelnode.io}}
        - {name: gpu-2, exactly: {deviceClassName: nvidia.accelnode.io}}
        - {name: nic-2, exactly: {deviceClassName: nic.accelnode.io}}
        - {name: gpu-3, exactly: {deviceClassName: nvidia.accelnode.io}}
        - {name: nic-3, exactly: {deviceClassName: nic.accelnode.io}}
      constraints:
        - {requests: [gpu-0, nic-0], matchAttribute: dra.accelnode.io/pair}
        - {requests: [gpu-1, nic-1], matchAttribute: dra.accelnode.io/pair}
        - {requests: [gpu-2, nic-2], matchAttribute: dra.accelnode.io/pair}
        - {requests: [gpu-3, nic-3], matchAttribute: dra.accelnode.io/pair}
---
apiVersion: v1
kind: Pod
metadata:
  name: four-pairs
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: four-pairs}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, ls -R /dev; env]
      resources:
        claims: [{name: devices}]
