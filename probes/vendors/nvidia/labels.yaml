# The labels of GPU Feature Discovery. The profile gives their values.
gpuFeatureDiscovery:
  keys: [nvidia.com/gpu., nvidia.com/cuda., nvidia.com/mig.]
  traces: [nvidia.com/gfd.timestamp, nvidia.com/gpu.deploy.gpu-feature-discovery]
  exceptKeys: [nvidia.com/gpu.deploy.]
