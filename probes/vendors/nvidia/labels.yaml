# The labels of GPU Feature Discovery. The profile and label_rules.py give their values.
gpuFeatureDiscovery:
  keys:
    - nvidia.com/gpu.
    - nvidia.com/cuda.
    - nvidia.com/mig.capable
    - nvidia.com/mig.strategy
    - nvidia.com/mig-
    - nvidia.com/mps.capable
    - nvidia.com/vgpu.present
    - nvidia.com/vgpu.host-driver-
  traces: [nvidia.com/gfd.timestamp, nvidia.com/gpu.deploy.gpu-feature-discovery]
  # Written by others: the GPU Operator's labels, and the request for a MIG layout with its state.
  exceptKeys: [nvidia.com/gpu.deploy., nvidia.com/mig.config]
