# One MIG instance, by its profile.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: mig.accelnode.io
            selectors:
              - cel:
                  expression: device.attributes["dra.accelnode.io"].profile == "3g.20gb"
---
apiVersion: v1
kind: Pod
metadata:
  name: mig
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: mig}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, ls -R /dev; env]
      resources:
        claims: [{name: devices}]
