taints: [amd.com/gpu]
