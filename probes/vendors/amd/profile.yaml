name: amd
replaceable: true

pci:
  vendor: "1002"
  match:
    # From the MI300 on, every Instinct has this class.
    - {role: accelerator, classes: ["1200"]}
    # A CPU's integrated graphics can be of class 0380 too, so match these by device id.
    - role: accelerator
      classes: ["0380", "0302"]  # a Radeon Pro VII has the MI50's id, and class 0300
      devices: ["66a0", "66a1", "738?", "7390", "740?", "7410", "74a?", "74b?", "75a?", "75b?"]
    - {role: accelerator, classes: ["03"], optIn: true}

# libdrm's names, where it has one. A card with an EEPROM reports its own name.
models:
  "66a1": AMD Instinct MI60 / MI50
  "738c": AMD Instinct MI100
  "738e": AMD Instinct MI100
  "7408": AMD Instinct MI250X
  "740c": AMD Instinct MI250X / MI250
  "740f": AMD Instinct MI210
  "7410": AMD Instinct MI210 VF
  "74a0": AMD Instinct MI300A
  "74a1": AMD Instinct MI300X
  "74a2": AMD Instinct MI308X
  "74a5": AMD Instinct MI325X
  "74a8": AMD Instinct MI308X HF
  "74a9": AMD Instinct MI300X HF
  "74b5": AMD Instinct MI300X VF
  "74b6": AMD Instinct MI308X
  "74b9": AMD Instinct MI325X VF
  "74bc": AMD Instinct MI308X HF VF
  "74bd": AMD Instinct MI300X HF
  "75a0": AMD Instinct MI350X
  "75a3": AMD Instinct MI355X
  "75a8": AMD Instinct MI350P
  "75b0": AMD Instinct MI350X VF
  "75b3": AMD Instinct MI355X VF
  "75b8": AMD Instinct MI350P VF

driver:
  modules:
    - names: [amdgpu]
  binds: [amdgpu]
  logTags: [kfd, amdkcl]
  # AMD's guide has the administrator write the first file, and a MachineConfig the third.
  expectedBlacklists:
    - {file: /etc/modprobe.d/blacklist-amdgpu.conf, installer: &operator AMD's GPU Operator}
    - {file: /etc/modprobe.d/blacklist-amdgpu-by-operator.conf, installer: *operator}
    - {file: /etc/modprobe.d/amdgpu-blacklist.conf, installer: *operator}
  pauses:
    # This label stays while the operator manages the driver. It names the namespace, by default *amd-gpu.
    - {installer: *operator, label: kmm.node.kubernetes.io/version-module.*amd-gpu*, untilLoaded: true}
    # The cards are about to go to virtual machines.
    - {installer: *operator, label: gpu.operator.amd.com/*.driver, values: ["?f-passthrough"]}

peermem:
  builtin: true
  needsApi: true
  clients: [amdkfd]

nodes:
  shared:
    - path: /dev/kfd
  perDevice:
    - {path: "/dev/dri/{name}", sysfs: drm/card*, required: false}
    - {path: "/dev/dri/{name}", sysfs: drm/renderD*}

# The image brings ROCm, so a container gets no file and no variable.
resource:
  name: amd.com/gpu
  id: "{address}"
  partitionName: "{shape}"
  aliases: ["amd.com/?px_nps*"]
  rivalSockets: ["amd.com_?px_nps*", gpu.amd.com*]

container:
  runtime: {name: amd, programs: [/usr/bin/amd-container-runtime, /usr/local/bin/amd-container-runtime]}

attributes:
  shape: {}
  peers: {}
  memory: {}
  productName: {}
  chipFamily: {}
  vram: {}
  cuCount: {}
  simdCount: {}
  computePartitioning: {}
  memoryPartitioning: {}
  sourceVersion: {file: driver/module/srcversion}

telemetry: {source: amdgpu}

# The runtime is part of ROCm, and not of the driver.
check:
  api: hip
  libraries: [libamdhip64.so, libamdhip64.so.7, libamdhip64.so.6, libamdhip64.so.5]
  directories: [/opt/rocm/lib, /opt/rocm/lib64, /opt/rocm/core/lib]
  daemons: [gpuagent, rdcd, k8s-device-plugin, k8s-node-labeller]

slurmFlags: [amd_gpu_env]

labels:
  amdNodeLabeller:
    amd.com/gpu.device-id: "{deviceId}"
    amd.com/gpu.product-name: "{productName}"
    amd.com/gpu.family: "{chipFamily}"
    amd.com/gpu.vram: "{vram}"
    amd.com/gpu.cu-count: "{cuCount}"
    amd.com/gpu.simd-count: "{simdCount}"
    amd.com/gpu.driver-version: "{driverVersion}"
    amd.com/gpu.driver-src-version: "{sourceVersion}"
    amd.com/gpu.compute-memory-partition: "{shape}"
    amd.com/gpu.compute-partitioning-supported: "{computePartitioning}"
    amd.com/gpu.memory-partitioning-supported: "{memoryPartitioning}"

countedLabels:
  - amd.com/gpu.device-id
  - amd.com/gpu.product-name
  - amd.com/gpu.family
  - amd.com/gpu.vram
  - amd.com/gpu.cu-count
  - amd.com/gpu.simd-count
