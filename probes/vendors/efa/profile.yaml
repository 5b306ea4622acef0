name: efa
replaceable: true

pci:
  vendor: "1d0f"
  match:
    # The ordinary network adapter, the ENA (ec20), has the same class.
    - {role: nic, classes: ["02"], devices: ["efa?"]}

models:
  "efa0": EFA
  "efa1": EFA
  "efa2": EFA
  "efa3": EFA
  "efa4": EFA

driver:
  # efa_nv_peermem is not listed: efa asks for it when it needs it, and it would pull in NVIDIA's driver.
  modules:
    - names: [efa]
    - names: [ib_uverbs]
  binds: [efa]

attributes:
  rdmaDevice: {entry: infiniband/*}
  # `p2p` names the driver whose memory the adapter reaches. Before release 2.6 it was `gdr`, with 1 or 0.
  # The kernel's own build has neither. Reading it loads no module.
  p2p: {file: "[pg][2d][pr]"}

gpudirect:
  ownRoute:
    attribute: p2p
    accelerators:
      "10de": [NVIDIA*, "1"]
      "1d0f": [NEURON]
    remedy: >-
      Install AWS's build of the efa module with the EFA installer. If the adapter's `p2p` file stays empty
      while NVIDIA's driver is loaded, run `modprobe efa_nv_peermem`.

# An EFA has neither management datagrams nor a connection manager.
nodes:
  perDevice:
    - {path: "/dev/infiniband/{name}", sysfs: infiniband_verbs/uverbs*}

resource:
  name: vpc.amazonaws.com/efa
  id: "{rdmaDevice}"
  aliases: [vpc.amazonaws.com/efa]
  rivalSockets: [aws-efa-device-plugin.sock]

rdma:
  alwaysActive: true
  namedOnly: true  # a program that expects InfiniBand or RoCE cannot use it
  traffic:
    transmitBytes: [tx_bytes]
    receiveBytes: [rx_bytes]
    transmitPackets: [tx_pkts]
    receivePackets: [rx_pkts]
  errors:
    - rx_drops
    - rdma_read_wr_err
    - rdma_write_wr_err
    - retrans_pkts
    - retrans_timeout_events
    - unresponsive_remote_events
    - impaired_remote_conn_events

labels:
  nfd:
    feature.node.kubernetes.io/rdma.capable: "true"
    feature.node.kubernetes.io/rdma.available: "{loaded}"
