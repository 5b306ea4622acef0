# One accelerator, of whichever vendor.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: any
spec:
  spec:
    devices:
      requests:
        - name: accelerator
          exactly: {deviceClassName: accelerator.accelnode.io}
---
apiVersion: v1
kind: Pod
metadata:
  name: any
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: any}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, ls -R /dev; env]
      resources:
        claims: [{name: devices}]
