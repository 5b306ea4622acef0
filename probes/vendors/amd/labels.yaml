# The labels of AMD's node labeller. It writes most of them under beta.amd.com too, and the agent does not.
amdNodeLabeller:
  keys: [amd.com/gpu.]
  traces: [beta.amd.com/gpu.]
