name: gaudi
replaceable: true

pci:
  vendor: "1da3"
  match:
    # Not Goya and Greco (00??), which Habana's plugin offers under other names.
    - {role: accelerator, classes: ["12"], devices: ["10??"]}

models:
  "1000": Gaudi
  "1001": Gaudi
  "1010": Gaudi
  "1011": Gaudi
  "1020": Gaudi2
  "1021": Gaudi2
  "1030": Gaudi3
  "1060": Gaudi3
  "1061": Gaudi3
  "1062": Gaudi3
  "1063": Gaudi3

driver:
  modules:
    - names: [habanalabs]
  # The first came with release 1.21. The others drive the card's ports, and the kernel's own build has none.
  optionalModules: [habanalabs_compat, habanalabs_cn, habanalabs_en, habanalabs_ib]
  binds: [habanalabs]

gpudirect:
  ownPorts: true

attributes:
  revision: {file: revision, pattern: '0x(\w+)'}
  # From the reader.
  minor: {}
  moduleId: {}
  deviceType: {}
  firmware: {}
  driverRelease: {}
  driverHash: {}
  # From HLML.
  serial: {}

nodes:
  perDevice:
    - path: "/dev/accel/accel{minor}"
    - path: "/dev/accel/accel_controlD{minor}"
    - {path: "/dev/infiniband/{name}", sysfs: infiniband_verbs/uverbs*, required: false}

resource:
  name: habana.ai/gaudi
  id: "{serial}"
  env:
    HABANA_VISIBLE_DEVICES: "{minor}"
    HL_VISIBLE_DEVICES: "/dev/accel/accel{minor}"
    HL_VISIBLE_DEVICES_UUID: "{serial}"  # as in Habana's plugin, despite the name
  partialEnv:
    HABANA_VISIBLE_MODULES: "{moduleId}"
  mounts: [/etc/habanalabs/gaudinet.json]
  aliases: [habana.ai/gaudi]
  rivalSockets: [gaudi_habanalabs.sock, gaudi.intel.com*]

# Images bring all of their user space. Habana's hook is not run, since it acts on a container's variables.
container:
  runtime:
    name: habana
    programs: [/usr/bin/habana-container-runtime, /usr/local/habana/bin/habana-container-runtime]

telemetry: {source: hlml, library: libhlml.so, directories: [/usr/lib/habanalabs], sysfs: habanalabs}

check:
  skipped: no test is written for Gaudi's runtime, SynapseAI; Intel's own is hl_qual

labels:
  gaudiFeatureDiscovery:
    habana.ai/device.family: gaudi
    habana.ai/device.count: "{count}"
    habana.ai/device.id: "{deviceId}"
    habana.ai/device.revision: "{revision}"
    habana.ai/device.type: "{deviceType}"
    habana.ai/driver.version: "{driverRelease}"
    habana.ai/driver.hash: "{driverHash}"
    habana.ai/fw.version: "{firmware}"
