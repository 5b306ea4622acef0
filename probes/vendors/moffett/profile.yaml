# MOFFETT publishes neither its module's name nor its device nodes, so both are left to the defaults:
# the module that the function's modalias resolves to, and the nodes that sysfs shows below it.
name: moffett

pci:
  vendor: "1f36"
  match:
    - {role: accelerator, classes: ["1200"]}

models:
  "7030": S30  # three PCI functions to a card

driver:
  loadedBy: MOFFETT's mx-daemon service
  services: [mx-daemon]
  firmware:
    program: /usr/bin/mx-mft
    arguments: [status, "{index}"]
    ready: 'Mode\s*:\s*Kernel UMD'
    service: mx-daemon

resource:
  name: moffett.ai/spu
  rivalSockets: ["*moffett*", "spu*.sock"]

container:
  libraries: [libmfml.so*]
  optionalPrograms: [mx-smi]

telemetry: {source: mx-smi, program: /usr/bin/mx-smi}

optOuts:
  moffett.ai/spu.deploy.operands: all
  moffett.ai/spu.deploy.driver: driver
  moffett.ai/spu.deploy.container-toolkit: container-toolkit
  moffett.ai/spu.deploy.device-plugin: device-plugin
  moffett.ai/spu.deploy.dcsm-exporter: metrics
