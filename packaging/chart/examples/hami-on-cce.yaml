# The node side of HAMi on Huawei Cloud CCE. Install HAMi 2.10's chart with devicePlugin.enabled=false,
# and keep CCE's own GPU device plugin off these nodes. docs/hami.md has the settings for older versions.

# A mirror that has accelnode:0.1.0 and projecthami/hami:v2.10.0.
registry: registry.example.com/mirror
imagePullSecrets:
  - name: default-secret

nodeSelector:
  gpu: "on"

hami:
  image: docker.io/projecthami/hami:v2.10.0

config:
  allocation:
    mode: hami
    hami:
      split: 10
  vendors:
    nvidia:
      driverRoot: /usr/local/nvidia
