# The GPU Operator keeps its driver, toolkit, device plugin and labels.
# accelnode loads what is missing, peer memory above all, verifies it and reports.
config:
  allocation:
    mode: "off"
  maintenance:
    remoteReloads: false  # this also removes the agents' permission to evict pods
  labels:
    families:
      nfd: "off"
      gpuFeatureDiscovery: "off"
      networkOperator: "off"
