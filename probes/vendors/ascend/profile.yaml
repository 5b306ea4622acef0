name: ascend
replaceable: true

pci:
  vendor: "19e5"
  match:
    # The class is not enough: a Kunpeng CPU's compression engine, a250, has it too.
    - {role: accelerator, classes: ["12"], devices: ["d???"]}

# DCMI gives the whole name, such as 910B2.
models:
  "d100": "310"
  "d105": 310B
  "d500": 310P
  "d501": 310P
  "d801": "910"
  "d802": 910B
  "d803": 910C
  "d804": 910B
  "d805": 910B VF
  "d806": "950"

driver:
  modules:
    - names: [drv_pcie_host]
  # Some twenty more modules claim the same ids, and their names change between releases.
  allByModalias: true
  binds: [devdrv_device_driver]
  neverReload: unloading its modules can leave the chips stuck until a reboot

attributes:
  minor: {}  # Huawei's "physical id"
  series: {}  # Ascend910
  chip: {}  # 910B2
  hbm: {}  # 64G

nodes:
  shared:
    - path: /dev/davinci_manager
    - {path: /dev/davinci_manager_docker, containerPath: /dev/davinci_manager, required: false}  # 310B
    - {path: /dev/devmm_svm, required: false}
    - {path: /dev/hisi_hdc, required: false}
    - {path: /dev/dvpp_cmdlist, required: false}
    - {path: /dev/uburma/*, required: false}
    - {path: /dev/ummu/*, required: false}
  perDevice:
    - path: "/dev/davinci{minor}"

resource:
  name: huawei.com/Ascend910
  nameByDevice:
    "d1??": huawei.com/Ascend310
    "d5??": huawei.com/Ascend310P
    # Huawei's plugin has one name for the 950 and for every later chip.
    "d2??": huawei.com/npu
    "d806": huawei.com/npu
    "d807": huawei.com/npu
    "d808": huawei.com/npu
    "d809": huawei.com/npu
  id: "{resource}-{minor}"
  env: {ASCEND_VISIBLE_DEVICES: "{minor}"}
  # CANN's images have these paths in LD_LIBRARY_PATH.
  mounts:
    - /usr/local/Ascend/driver/lib64
    - /usr/local/Ascend/driver/include
    - /usr/local/Ascend/driver/topo
    - /usr/local/dcmi
    - /var/queue_schedule
  # Also Huawei's virtual chips, such as Ascend910-4c, and HAMi's names, such as Ascend910B2.
  aliases: [huawei.com/Ascend*, huawei.com/npu*]
  rivalSockets: [Ascend*.sock, ascend*.sock, npu.sock, npu-core.sock]

container:
  # What npu-smi and DCMI need, for an image that does not have those paths.
  libraries: [libdcmi.so, libdrvdsmi_host.so, libascend_hal.so, libdevmmap.so, libc_sec.so, libmmpa.so]
  required: [libascend_hal.so]
  optionalPrograms: [npu-smi]
  inPlace:
    - usr/local/bin/npu-smi
    - usr/local/Ascend/driver/version.info
    - usr/local/Ascend/driver/tools/hccn_tool
    - etc/ascend_install.info
    - etc/hccn.conf
    - etc/hccl_rootinfo.json
  # No `idleEnv`: older releases refuse the value `void`, and the runtime adds only what is there already.
  runtime:
    name: ascend
    programs: [/usr/local/Ascend/Ascend-Docker-Runtime/ascend-docker-runtime]
    env: {ASCEND_VISIBLE_DEVICES: "{minor}"}

gpudirect: {ownPorts: true}

telemetry:
  source: dcmi
  library: libdcmi.so
  directories: [/usr/local/Ascend/driver/lib64/driver, /usr/local/Ascend/driver/lib64/common, /usr/local/dcmi]

check:
  skipped: the driver has no interface for copies; AscendCL comes with CANN, in the workload's image

labels:
  mindCluster:
    accelerator: "huawei-{series}"
    node.kubernetes.io/npu.chip.name: "{chip}"
    mind-cluster/npu-chip-memory: "{hbm}"
    huawei.com/driver.version: "{driverVersion}"
