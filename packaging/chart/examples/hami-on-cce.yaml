# The node side of HAMi on Huawei Cloud CCE. Install HAMi's chart with devicePlugin.enabled=false,
# and keep CCE's own GPU device plugin off these nodes: see docs/migrating.md.

# Holds accelnode:0.1.0 and projecthami/hami:v2.10.0.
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
