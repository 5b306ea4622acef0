name: broadcom
replaceable: true
# Most of these NICs are a server's ordinary ports, and distributions load bnxt_re for them too.
optIn: true

pci:
  vendor: "14e4"
  match:
    # The chips, partitions and virtual functions that can do RoCE.
    - role: nic
      classes: ["02"]
      devices: [
        "1605", "1606", "1614", "16c0", "16c1", "16ce", "16cf", "16d6", "16d7", "16d8", "16d9", "16df", "16e2",
        "16e3", "16e5", "16eb", "16ed", "16ef", "16f0", "16f1", "1750", "1751", "1752", "176?", "1803", "1804",
        "1805", "1806", "1807", "1808", "1809", "1819", "181b", "d800", "d802", "d804",
      ]
  virtualFunctions: ["1606", "16c1", "16e5", "1806", "1807", "1808", "1809", "1819", "181b", "d800"]

models:
  "1605": BCM5745X partition
  "1606": BCM5745X VF
  "1614": BCM57454
  "16c0": BCM57417 partition
  "16c1": NetXtreme-E VF
  "16ce": BCM57311
  "16cf": BCM57312
  "16d6": BCM57412
  "16d7": BCM57414
  "16d8": BCM57416
  "16d9": BCM57417
  "16df": BCM57314
  "16e2": BCM57417
  "16e3": BCM57416
  "16e5": NetXtreme-C VF
  "16eb": BCM57412 partition
  "16ed": BCM57414 partition
  "16ef": BCM57416 partition
  "16f0": BCM58730
  "16f1": BCM57452
  "1750": BCM57508
  "1751": BCM57504
  "1752": BCM57502
  "1760": BCM57608
  "1803": BCM5750X partition
  "1804": BCM5750X partition
  "1805": BCM5750X partition
  "1806": BCM5750X VF
  "1807": BCM5750X VF
  "1808": BCM5750X VF
  "1809": BCM5750X VF
  "1819": BCM5760X VF
  "181b": BCM5760X VF
  "d800": BCM5880X VF
  "d802": BCM58802
  "d804": BCM58804

driver:
  modules:
    - names: [bnxt_en]
    - names: [bnxt_re]
    - names: [ib_uverbs]
  # ib_peer_mem is the peer-memory API of Broadcom's package.
  optionalModules: [ib_peer_mem, rdma_ucm, ib_umad]
  binds: [bnxt_en]

nodes:
  shared:
    - {path: /dev/infiniband/rdma_cm, required: false}
  perDevice:
    - {path: "/dev/infiniband/{name}", sysfs: infiniband_verbs/uverbs*}
    - {path: "/dev/infiniband/{name}", sysfs: infiniband_mad/umad*, required: false}
    - {path: "/dev/infiniband/{name}", sysfs: infiniband_mad/issm*, required: false}

# Broadcom has no device plugin. This name is from the RDMA shared device plugin's example.
resource:
  name: rdma/rdma_shared_device_a
  pooled: true
  replicas: 63

rdma:
  traffic:
    transmitBytes: [tx_bytes]
    receiveBytes: [rx_bytes]
    transmitPackets: [tx_pkts]
    receivePackets: [rx_pkts]
  errors:
    - rx_roce_errors
    - rx_roce_discards
    - tx_roce_errors
    - tx_roce_discards
    - max_retry_exceeded
    - unrecoverable_err
    - res_tx_pci_err
    - res_rx_pci_err
    # Older drivers have the next five. Newer ones count the same under mlx5's names, the last five.
    - to_retransmits
    - seq_err_naks_rcvd
    - rnr_naks_rcvd
    - oos_drop_count
    - rx_out_of_buffer
    - local_ack_timeout_err
    - packet_seq_err
    - rnr_nak_retry_err
    - out_of_sequence
    - out_of_buffer

labels:
  nfd:
    feature.node.kubernetes.io/rdma.capable: "true"
    feature.node.kubernetes.io/rdma.available: "{loaded}"
