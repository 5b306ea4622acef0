# A GPU and the NIC that `accelnode topo` pairs it with. Another vendor's class works the same.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: pair
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly: {deviceClassName: nvidia.accelnode.io}
        - name: nic
          exactly: {deviceClassName: nic.accelnode.io}
      constraints:
        - matchAttribute: dra.accelnode.io/pair
---
apiVersion: v1
kind: Pod
metadata:
  name: pair
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: pair}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, ls -R /dev; env]
      resources:
        claims: [{name: devices}]
