"""Made-up servers of one kind, and their Nodes."""

from agent.cluster.summary import summary_of
from agent.fleet.summary import encode
from agent.reporting.documents import labels_json
from agent.state import Sample
from modules.verdict import ready
from probes.readings import Readings
from tests.support.host import parse_config

GPUS = "0000:0f:00.0", "0000:47:00.0"
NICS = "0000:0c:00.0", "0000:4c:00.0"


def server(host, *, gpus=2, rates=(400, 400), firmware="28.43.2026", width=16, peermem=True):
    for minor, address in enumerate(GPUS[:gpus]):
        link = {"current_link_speed": "16.0 GT/s PCIe", "current_link_width": width}
        host.add_gpu(address, minor, **link)
    for number, (address, rate) in enumerate(zip(NICS, rates, strict=False)):
        device = f"{host.add_nic(address, number)}/infiniband/mlx5_{number}"
        host.write(f"{device}/fw_ver", firmware)
        host.write(f"{device}/ports/1/rate", f"{rate} Gb/sec (4X NDR)")
    host.load(*["nvidia_peermem"] * peermem)
    host.write("/sys/kernel/mm/memory_peers/nv_mem/version")
    host.nic_sample = Sample(
        ready("sampling", ""), dict.fromkeys(NICS, Readings(traits={"firmware": firmware}))
    )
    return host


def node_of(name, state, config="", *, labels=None, annotations=None, **status):
    """The Node as the API server lists it once an agent has published `state`."""
    summary = {"accelnode.io/summary": encode(summary_of(state, parse_config(config), "accelnode"))}
    ours = {
        "type": "AcceleratorsReady",
        "status": str(state.condition.done),
        "message": state.condition.message,
    }
    return {
        "metadata": {
            "name": name,
            "labels": labels_json(state) | (labels or {}),
            "annotations": state.annotations | summary | (annotations or {}),
        },
        "status": {"conditions": [{"type": "Ready", "status": "True"}, ours], **status},
    }
