name: cambricon

pci:
  vendor: "cabc"
  match:
    - {role: accelerator, classes: ["12"]}

models:
  "0100": MLU100
  "0220": MLU220
  "0270": MLU270
  "0271": MLU270 VF
  "0290": MLU290
  "0291": MLU290 VF
  "0320": CE3226
  "0365": MLU365
  "0366": MLU365 VF
  "0370": MLU370
  "0371": MLU370 VF
  "0560": MLU560
  "0561": MLU560 VF
  "0570": MLU570
  "0571": MLU570 VF
  "0580": MLU580
  "0581": MLU580 VF
  "0585": MLU585
  "0586": MLU585 VF
  "0590": MLU590
  "0591": MLU590 VF

driver:
  modules:
    - names: [cambricon_drv]
  # This module creates /dev/cambricon_gdr, and the vendor's boot script does not load it.
  optionalModules: [cambricon_gdrdrv]
  logTags: [mlu_peer_mem]
  # The PCI driver's name carries a suffix for the chip family, and is not the module's.
  binds: [cambricon*]

peermem:
  modules:
    - name: cambricon_peermem

nodes:
  shared:
    - {path: /dev/cambricon_ctl, required: false}
    - {path: /dev/cambricon_gdr, required: false}
  perDevice:
    - path: "/dev/cambricon_dev{minor}"
    - {path: "/dev/cambricon_ipcm{minor}", required: false}
    - {path: "/dev/commu{minor}", required: false}
    - {path: "/dev/cmsg_ctrl{minor}", required: false}
    - {path: "/dev/cambr-msgq:{minor}", required: false}
    - {path: "/dev/cambr-rpc:{minor}", required: false}

resource:
  name: cambricon.com/mlu
  aliases: [cambricon.com/mlu*]
  rivalSockets: [cambricon*.sock]

container:
  libraries: [libcndev.so*]
  optionalPrograms: [cnmon]
  runtime:
    name: cambricon
    programs: [/usr/bin/cambricon-container-runtime]
    env: {CAMBRICON_VISIBLE_DEVICES: "{minor}"}

telemetry: {source: cndev, library: libcndev.so, directories: [/usr/local/neuware/lib64]}

check: {api: cndrv, libraries: [libcndrv.so, libcndrv.so.2], directories: [/usr/local/neuware/lib64]}
