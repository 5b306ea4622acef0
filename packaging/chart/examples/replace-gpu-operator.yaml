# In place of the GPU Operator, NFD and dcgm-exporter. Uninstall them first: see docs/migrating.md.
config:
  vendors:
    nvidia:
      takeOver: true
      migStrategy: single  # the operator's default
      migLayouts: {enabled: true}  # follow nvidia.com/mig.config; see docs/mig.md
  labels:
    families:
      nfd: "on"
      gpuFeatureDiscovery: "on"
  metrics:
    counters: default  # dcgm-exporter's names

# For time-slicing by the operator's own ConfigMap, see docs/node-groups.md.

# Runs only on nodes without a driver of their own. The tag names the nodes' distribution.
drivers:
  nvidia:
    image: nvcr.io/nvidia/driver:580.82.07-ubuntu22.04

metrics:
  port: 9400
  serviceMonitor:  # needs the Prometheus Operator
    enabled: true
    interval: 15s
