taints: [habana.ai/gaudi]
