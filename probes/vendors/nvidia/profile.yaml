name: nvidia

pci:
  vendor: "10de"
  match:
    - {role: accelerator, classes: ["0300", "0302"]}
    - {role: switch, classes: ["0680"]}

# Used until the driver names the card itself.
models:
  "15f8": Tesla P100-PCIE-16GB
  "1db1": Tesla V100-SXM2-16GB
  "1db4": Tesla V100-PCIE-16GB
  "1db5": Tesla V100-SXM2-32GB
  "1db6": Tesla V100-PCIE-32GB
  "1eb8": Tesla T4
  "20b0": NVIDIA A100-SXM4-40GB
  "20b2": NVIDIA A100-SXM4-80GB
  "20b5": NVIDIA A100 80GB PCIe
  "20b7": NVIDIA A30
  "20f1": NVIDIA A100-PCIE-40GB
  "2235": NVIDIA A40
  "2236": NVIDIA A10
  "2321": NVIDIA H100 NVL
  "2324": NVIDIA H800
  "2329": NVIDIA H20
  "2330": NVIDIA H100 80GB HBM3
  "2331": NVIDIA H100 PCIe
  "2335": NVIDIA H200
  "26b5": NVIDIA L40
  "26b9": NVIDIA L40S
  "27b8": NVIDIA L4
  "2901": NVIDIA B200
  "1af1": NVSwitch (A100)
  "22a3": NVSwitch (H100)

driver:
  # By name: a GPU's modalias also resolves to nouveau and nvidiafb.
  modules:
    - names: [nvidia]
    - names: [nvidia_uvm]
  binds: [nvidia, nvidia-nvswitch]
  conflicts: [nouveau, nvidiafb]
  logTags: [NVRM]
  services: [nvidia-persistenced, nvidia-fabricmanager, nvidia-dcgm]
  library: libnvidia-ml.so.1
  fabric: {name: Fabric Manager, process: nv-fabricmanager, unit: nvidia-fabricmanager}
  roots:
    - path: /run/nvidia/driver
      installer: NVIDIA's driver container
      signs: [/run/nvidia/nvidia-driver.pid, /run/nvidia/driver/usr, /run/nvidia/driver/lib/modules]
      readyFile: /run/nvidia/validations/.driver-ctr-ready
      statusFile: /run/nvidia/validations/.driver-daemons-status
    - path: /usr/local/nvidia
      installer: the cloud's driver installer
      signs: [/usr/local/nvidia/bin, /usr/local/nvidia/lib64, /usr/local/nvidia/lib, /usr/local/nvidia/drivers]
      mountAt: /usr/local/nvidia
  pauses:
    - installer: NVIDIA's driver manager
      label: nvidia.com/gpu.deploy.*
      values: ["*paused-for-driver-upgrade"]
    - installer: NVIDIA's MIG Manager
      label: nvidia.com/gpu.deploy.*
      values: ["*paused-for-mig-change"]
      changes: partitions

peermem:
  modules:
    - name: nvidia_peermem
    - {name: nv_peer_mem, belowDriver: 465}
  clients: [nv_mem, nv_mem_nc]

# The device ids cover cards that the driver has not named yet.
gpudirect:
  limits:
    - effect: none
      why: this GPU shares the CPU's memory and has no GPUDirect RDMA; register host memory instead
      devices: ["2b00", "2e??"]
      models: ["*GB10", "*Thor*", "*Orin*"]
    # From Maxwell on, a graphics chip's professional boards have 3, 7, b or f as the third digit.
    - effect: none
      why: NVIDIA's consumer GPUs have no GPUDirect RDMA
      devices: ["1[3467b-f][!37bf]?", "2[124-8b-df][!37bf]?"]
      models: ["*GeForce*", "*TITAN*", "*CMP *", "*P10[246]-*"]
    - effect: unknown
      why: on a vGPU it depends on the vGPU's type and on the hypervisor
      models: ["GRID *", "*-*[0-9][ACQ]", "*-*[0-9]B", "*[0-9]CME", "*-[0-9]", "*-[0-9][0-9]"]
    - effect: unknown
      why: whether NVIDIA's professional laptop GPUs can do it is not known
      models: ["* Laptop GPU", "*with Max-Q Design"]
    - effect: no-dmabuf
      why: DMA-BUF needs a Turing GPU or a newer one
      devices: ["0???", "1[0-9a-d]??"]
  # Joined to a Grace CPU by NVLink-C2C.
  coherent:
    - devices: ["2342", "2348", "2941", "31c2"]
      models: ["*GH200*", "*GB200*", "*GB300*"]

display:
  # NVIDIA's own device plugin leaves it out too.
  - models: ["*DGX Display"]
  # Older than Turing, which the open module and the newest drivers decline.
  - {classes: ["0300"], devices: ["0???", "1[0-9a-d]??"], declined: true, beside: {}}
  # Entry-level boards: up to Fermi, GT 6x0 to 1030, NVS, Quadro K420 to P2200, T400 to T1000, RTX A400 and A1000.
  - classes: ["0300"]
    devices: ["0???", "10[4-7]?", "128?", "13b[9a-c]", "1430", "1c3?", "1c[bf]?", "1d0?", "1f[bf]?", "25b[02]"]
    beside: {}
  # The larger Quadros up to Pascal, beside GPUs that have no display outputs.
  - classes: ["0300"]
    devices: ["103[ac]", "11b[4a]", "11fa", "13f[01]", "17f[01]", "1b30", "1bb[01]"]
    beside: {classes: ["0302"]}

# Loading the modules creates none of these. Major 195 is "nvidia-frontend" before driver 545.
nodes:
  shared:
    - {path: /dev/nvidiactl, majors: [nvidia, nvidia-frontend, nvidiactl], minor: 255}
    - {path: /dev/nvidia-uvm, majors: [nvidia-uvm], minor: 0}
    - {path: /dev/nvidia-uvm-tools, majors: [nvidia-uvm], minor: 1, required: false}
    - {path: /dev/nvidia-modeset, majors: [nvidia-modeset], minor: 254, required: false}
  perDevice:
    - {path: "/dev/nvidia{minor}", majors: [nvidia, nvidia-frontend]}
    - {path: "/dev/dri/{name}", sysfs: drm/card*, required: false}
    - {path: "/dev/dri/{name}", sysfs: drm/renderD*, required: false}
  perPartition:
    - {path: "/dev/nvidia-caps/nvidia-cap{minor}", majors: [nvidia-caps]}

resource:
  name: nvidia.com/gpu
  env:
    NVIDIA_VISIBLE_DEVICES: "{uuid}"
  partitionName: mig-{shape}
  aliases: [nvidia.com/gpu.shared, nvidia.com/mig-*]
  rivalSockets: [nvidia.sock, nvidia-gpu*.sock, nvidia-mig-*.sock, nvidiaGPU*.sock, gpu.nvidia.com*]

container:
  libraries:
    # Every library of a driver release is named for its version, so there is no list to keep up.
    - lib*.so.{version}
    - vdpau/lib*.so.{version}
    # These have versions of their own.
    - libnvidia-nvvm70.so.*
    - libnvidia-egl-*.so.*
    - libnvidia-api.so.*
  follow:
    - libcuda.so*
    - libcudadebugger.so*
    - libnvcuvid.so*
    - libnvoptix.so*
    - libnvidia-*.so*
    - lib*_nvidia.so*
    - vdpau/lib*_nvidia.so*
  links:
    libcuda.so: libcuda
    libcuda.so.1: libcuda
    libnvidia-ml.so.1: libnvidia-ml
    libnvidia-opticalflow.so: libnvidia-opticalflow
    libnvidia-vulkan-producer.so: libnvidia-vulkan-producer
    libGLX_indirect.so.0: libGLX_nvidia
    gbm/nvidia-drm_gbm.so: libnvidia-allocator
  # Debian and Ubuntu link it to Mesa's GLX, which Xvfb's clients need.
  imageLinks: [libGLX_indirect.so.0]
  required: [libcuda.so.1, libnvidia-ml.so.1]
  # This directory comes before the loader's cache, in which an image may have an older libcuda.
  libraryPath: [/usr/local/nvidia/lib64]
  # Triton looks here, in the loader's cache and in LD_LIBRARY_PATH, but not where the loader does by default.
  libraryEnv: {TRITON_LIBCUDA_PATH: libcuda.so.1}
  uses:
    libnvidia-gpucomp.*: compiling kernels and shaders at run time
    libnvidia-tileiras.*: CUDA Tile
    libnvidia-pkcs11*: confidential computing
    libnvidia-rtcore.*: OptiX
    libnvidia-*glcore.*: Vulkan, EGL and OpenGL
  optionalPrograms:
    - nvidia-smi
    - nvidia-debugdump
    - nvidia-persistenced
    - nvidia-cuda-mps-control
    - nvidia-cuda-mps-server
    - nvidia-imex
    - nvidia-imex-ctl
    - nvidia-xconfig
  data:
    /etc:
      - vulkan/icd.d/nvidia_icd.json
      - vulkan/icd.d/nvidia_icd.x86_64.json
      - vulkan/icd.d/nvidia_icd.aarch64.json
      - vulkan/icd.d/nvidia_layers.json
      - vulkan/implicit_layer.d/nvidia_layers.json
      - OpenCL/vendors/nvidia.icd
    /usr/share:
      - glvnd/egl_vendor.d/10_nvidia.json
      - egl/egl_external_platform.d/*_nvidia_*.json
      - nvidia/nvoptix.bin
      - X11/xorg.conf.d/10-nvidia.conf
      - X11/xorg.conf.d/nvidia-drm-outputclass.conf
  # The X server's modules, where the two xorg.conf.d files above expect them.
  inPlace:
    - usr/lib/xorg/modules/drivers/nvidia_drv.so
    - usr/lib/xorg/modules/extensions/libglxserver_nvidia.so*
    - usr/lib64/xorg/modules/drivers/nvidia_drv.so
    - usr/lib64/xorg/modules/extensions/libglxserver_nvidia.so*
    - usr/lib/xorg/modules/updates/*/*nvidia*.so*
    - usr/lib64/xorg/modules/updates/*/*nvidia*.so*
    - usr/lib/nvidia/xorg/*nvidia*.so*
    - usr/lib64/nvidia/xorg/*nvidia*.so*
    - usr/lib/x86_64-linux-gnu/nvidia/xorg/*nvidia*.so*
    - usr/lib/aarch64-linux-gnu/nvidia/xorg/*nvidia*.so*
  firmware: ["nvidia/{version}/gsp*.bin"]
  sockets: [/run/nvidia-persistenced/socket, /run/nvidia-fabricmanager/socket, /tmp/nvidia-mps]
  hooks:
    programs: [/usr/bin/nvidia-cdi-hook, /usr/local/bin/nvidia-cdi-hook]
    versionMarker: internal/info.version=  # in the build flags that Go records
    oldest: 1.19.1  # CVE-2025-23266 was fixed in 1.17.8, and CVE-2026-24260 in this one
    commands:
      - [enable-cuda-compat, "--host-driver-version={version}"]
      - [update-ldcache, --folder, "{libraries}"]
    env: {NVIDIA_CTK_DEBUG: "false"}
  runtime:
    name: nvidia
    programs: [/usr/bin/nvidia-container-runtime, /usr/local/nvidia/toolkit/nvidia-container-runtime]
    idleEnv: {NVIDIA_VISIBLE_DEVICES: void}

telemetry:
  source: nvml
  library: libnvidia-ml.so.1
  # Debian's directories, to which its alternatives link.
  directories: &debian [/usr/lib/x86_64-linux-gnu/nvidia/current, /usr/lib/aarch64-linux-gnu/nvidia/current]

check:
  api: cuda
  libraries: [libcuda.so.1]
  directories: *debian
  # Also by process name, because in the GPU Operator's pods they are not systemd services.
  daemons:
    - nvidia-persistenced
    - nv-fabricmanager
    - nvidia-imex
    - nvidia-gridd
    - nvidia-powerd
    - nv-hostengine
    - dcgm-exporter
    - nvidia-device-plugin
    - gpu-feature-discovery

slurmFlags: [nvidia_gpu_env]

# label_rules.py adds those of MIG, vGPU and the fabric.
labels:
  gpuFeatureDiscovery:
    nvidia.com/gpu.present: "true"
    nvidia.com/gpu.count: "{count}"
    nvidia.com/gpu.product: "{product}"
    nvidia.com/gpu.machine: "{machine}"
    nvidia.com/gpu.mode: "{mode}"
    nvidia.com/gpu.replicas: "{replicas}"
    nvidia.com/gpu.sharing-strategy: "{sharing}"
    nvidia.com/mig.strategy: "{migStrategy}"
    nvidia.com/mps.capable: "false"  # true would ask for a daemon that we do not run
    nvidia.com/cuda.driver.major: "{driverMajor}"
    nvidia.com/cuda.driver.minor: "{driverMinor}"
    nvidia.com/cuda.driver.rev: "{driverRevision}"
    nvidia.com/cuda.driver-version.major: "{driverMajor}"
    nvidia.com/cuda.driver-version.minor: "{driverMinor}"
    nvidia.com/cuda.driver-version.revision: "{driverRevision}"
    nvidia.com/cuda.driver-version.full: "{driverVersion}"
    nvidia.com/gpu.memory: "{memory}"
    nvidia.com/gpu.family: "{family}"
    nvidia.com/gpu.compute.major: "{computeMajor}"
    nvidia.com/gpu.compute.minor: "{computeMinor}"
    nvidia.com/cuda.runtime.major: "{runtimeMajor}"
    nvidia.com/cuda.runtime.minor: "{runtimeMinor}"
    nvidia.com/cuda.runtime-version.major: "{runtimeMajor}"
    nvidia.com/cuda.runtime-version.minor: "{runtimeMinor}"
    nvidia.com/cuda.runtime-version.full: "{runtimeVersion}"
