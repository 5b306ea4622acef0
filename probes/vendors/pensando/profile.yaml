name: pensando
replaceable: true

pci:
  vendor: "1dd8"
  match:
    # 1004, of the same class, is the card's management function. The Distributed Services Cards share the
    # AI NIC's device ids and serve as ordinary Ethernet cards, so only the subsystem tells them apart.
    - role: nic
      classes: ["02"]
      devices: ["1002", "1003"]
      exceptSubsystems: ["100e", "40??", "50??", "5200"]
  virtualFunctions: ["1003"]

models:
  "1002": Pensando NIC
  "1003": Pensando NIC VF

driver:
  modules:
    - names: [ionic]
    - names: [ionic_rdma]
    - names: [ib_uverbs]
  # ib_peer_mem is the peer-memory API of AMD's package. The last two serve AMD's tool, nicctl.
  optionalModules: [ib_peer_mem, rdma_ucm, ib_umad, tawk_ipc, pds_core]
  binds: [ionic]
  expectedBlacklists:
    - {file: /etc/modprobe.d/blacklist-ionic-netop.conf, installer: AMD's Network Operator}
    - {file: /etc/modprobe.d/ionic-blacklist.conf, installer: AMD's Network Operator}  # on OpenShift

nodes:
  shared:
    - {path: /dev/infiniband/rdma_cm, required: false}
  perDevice:
    - {path: "/dev/infiniband/{name}", sysfs: infiniband_verbs/uverbs*}
    - {path: "/dev/infiniband/{name}", sysfs: infiniband_mad/umad*, required: false}
    - {path: "/dev/infiniband/{name}", sysfs: infiniband_mad/issm*, required: false}

resource:
  name: amd.com/nic
  nameByDevice: {"1003": amd.com/vnic}
  aliases: [amd.com/nic, amd.com/vnic]
  rivalSockets: [amd.com_nic.sock, amd.com_vnic.sock]

# The firmware names the counters, so an older one may lack some.
rdma:
  traffic:
    transmitBytes: [tx_rdma_ucast_bytes, tx_rdma_mcast_bytes]
    receiveBytes: [rx_rdma_ucast_bytes, rx_rdma_mcast_bytes]
    transmitPackets: [tx_rdma_ucast_pkts, tx_rdma_mcast_pkts]
    receivePackets: [rx_rdma_ucast_pkts, rx_rdma_mcast_pkts]
  errors:
    - req_tx_retry_excd_err
    - req_rx_pkt_seq_err
    - req_rx_impl_nak_seq_err
    - req_rx_rnr_retry_err
    - req_rx_cqe_err
    - resp_rx_outof_buf
    - resp_rx_outouf_seq  # as the firmware spells it
    - resp_rx_cqe_err
    - tx_rdma_ack_timeout
    - tx_rdma_retx_pkts
    - rx_rdma_mtu_discard_pkts

labels:
  nfd:
    feature.node.kubernetes.io/rdma.capable: "true"
    feature.node.kubernetes.io/rdma.available: "{loaded}"
