"""A host with a card of every vendor, and recorded answers of their libraries."""

import msgspec

from agent.persistence.memory import uptime
from agent.snapshot.context import CONTEXT, Context
from agent.state import Sample
from modules.verdict import ready
from probes.readings import MIB, Readings

GPU, MLU, DCU, SPU, NIC = "0000:0f:00.0", "0000:4f:00.0", "0000:37:00.0", "0000:3a:00.0", "0000:0c:00.0"


def build(host):
    host.add_gpu(GPU, aer_dev_correctable="TOTAL_ERR_COR 5")
    host.add_mlu(MLU)
    host.add_spu(SPU, node="a")
    host.add_dcu(DCU, gpu_busy_percent=50, serial_number="TRFU34")
    port = f"{host.add_nic(NIC)}/infiniband/mlx5_0/ports/1"
    host.write(f"{port}/rate", "400 Gb/sec (4X NDR)")
    for counter in (
        "port_xmit_data",
        "port_rcv_data",
        "port_xmit_packets",
        "port_rcv_packets",
        "symbol_error",
    ):
        host.write(f"{port}/counters/{counter}", "10")
    host.load("nvidia_peermem", "cambricon_peermem")
    host.write("/dev/kmsg", f"4,0,{uptime() * 1e6:.0f},-;NVRM: Xid (PCI:0000:0f:00): 31, pid=1")
    values = {
        "temperature": 61,
        "power": 312.5,
        "power_limit": 700,
        "energy": 5.5,
        "utilization": 0.87,
        "tensor_activity": 0.62,
        "clock": 1980e6,
        **{
            f"memory_{part}": size * MIB
            for part, size in {"total": 800, "used": 200, "free": 590, "reserved": 10}.items()
        },
        "ecc_uncorrected": 0,
        "rows_correctable": 1,
        "links_up": 18,
        "pcie_replays": 2,
        "aer_correctable": 5,
    }
    readings = Readings(values, {"index": "3", "serial": "165"}, {"thermal-slowdown": "it is hot"})
    cards = {"nvidia": GPU, "cambricon": MLU, "moffett": SPU}
    samples = {
        vendor: Sample(ready("sampling", "recorded"), {card: readings}) for vendor, card in cards.items()
    }
    host.write(CONTEXT, msgspec.json.encode(Context(samples=samples)).decode())
    return host
