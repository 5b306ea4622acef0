# An H100 with at least 70 GiB. A card has no `memory` capacity until its vendor's library reports it.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: by-model
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: nvidia.accelnode.io
            selectors:
              - cel:
                  expression: device.attributes["dra.accelnode.io"].model.contains("H100")
              - cel:
                  expression: >-
                    "memory" in device.capacity["dra.accelnode.io"] &&
                    device.capacity["dra.accelnode.io"].memory.compareTo(quantity("70Gi")) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: by-model
spec:
  restartPolicy: Never
  resourceClaims:
    - {name: devices, resourceClaimTemplateName: by-model}
  containers:
    - name: main
      image: busybox
      command: [sh, -c, ls -R /dev; env]
      resources:
        claims: [{name: devices}]
