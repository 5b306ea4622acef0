# The labels of Gaudi Feature Discovery. The profile gives their values.
gaudiFeatureDiscovery:
  keys: [habana.ai/device., habana.ai/driver., habana.ai/fw.]
  traces: [habana.ai/hfd.timestamp]
