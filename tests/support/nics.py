"""RDMA NICs of AWS, Broadcom and Pensando on a made-up host. Each `add_` returns the function's path."""

from agent.metrics.readings import measured, reading_metrics
from agent.reporting.documents import labels_json
from probes.root import HostRoot
from tests.support.allocation import served
from tests.support.sampling import sample

EFA = ("efa", "ib_uverbs")
BROADCOM = ("bnxt_en", "bnxt_re", "ib_uverbs", "rdma_ucm", "ib_umad")
PENSANDO = ("ionic", "ionic_rdma", "ib_uverbs", "rdma_ucm", "ib_umad")
POLLARA = "5201"


def add_efa(host, address="0000:10:1b.0", number=0, *, ready=True, ids="1d0f:efa0", name=None, **attributes):
    """An EFA has no netdev. `p2p="NVIDIA"` makes its driver AWS's build, beside NVIDIA's driver."""
    host.install(*EFA)
    path = host.function(address, ids, "020000", driver="efa" if ready else None, **attributes)
    if ready:
        host.load(*EFA)
        bus, slot = (int(part, 16) for part in address[:-2].split(":")[1:])
        _rdma_device(host, path, name or f"rdmap{bus}s{slot}", number, "Unknown", "100 Gb/sec (4X EDR)")
    return path


def add_broadcom(host, address="0000:23:00.0", number=0, *, ready=True, ids="14e4:1760", **attributes):
    """A NIC that is not `ready` is an Ethernet port: its RDMA driver is installed and not loaded."""
    return _add_roce(host, BROADCOM, address, ids, f"bnxt_re{number}", number, ready, attributes)


def add_pensando(
    host, address="0000:09:00.0", number=0, *, ready=True, ids="1dd8:1002", board=POLLARA, **attributes
):
    attributes |= {"subsystem_vendor": "0x1dd8", "subsystem_device": f"0x{board}"}
    attributes["modalias"] = f"pci:v00001DD8d0000{ids[5:]}sv00001DD8sd0000{board.upper()}bc02sc00i00"
    return _add_roce(host, PENSANDO, address, ids, f"ionic_{number}", number, ready, attributes)


def write_counters(host, function, **counters):
    (port,) = (host.root / function.lstrip("/")).glob("infiniband/*/ports/1")
    for name, value in counters.items():
        host.write(f"/{port.relative_to(host.root)}/hw_counters/{name}", str(value))


def port_metrics(host, vendor, config=""):
    """Samples the host. Returns the value of each RDMA series, by its name or its `counter` label."""
    state = host.decide(config).state
    samples = {vendor: sample(state.vendor(vendor)[0], root=HostRoot.open(host.root))}
    series = (each for family in reading_metrics(measured(state, samples)) for each in family.samples)
    return {
        each.labels.get("counter") or each.name.removeprefix("accelnode_rdma_port_"): each.value
        for each in series
        if "port" in each.labels
    }


def to_load(host, config=""):
    return [step.module for step in host.decide(config).state.steps if step.load]


def is_untouched(host, config=""):
    """True if the agent would load nothing, offer nothing, and report only that nothing is awaited."""
    state = served(host, config)
    labels = {key for key in labels_json(state) if key not in ("accelnode.io/wait", "accelnode.io/health")}
    assert labels_json(state)["accelnode.io/wait"] == "false"
    return not (state.vendors or state.steps or state.offers or labels or state.findings)


def _add_roce(host, modules, address, ids, name, number, ready, attributes):
    host.install(*modules)
    host.load(*(modules if ready else modules[:1]))
    path = host.function(address, ids, "020000", driver=modules[0], **attributes)
    host.write(f"{path}/net/ens{number}np0/operstate", "up")
    if ready:
        _rdma_device(host, path, name, number, "Ethernet", "400 Gb/sec (4X NDR)")
        host.write(f"{path}/infiniband_mad/umad{number}/ibdev", name)
        host.write(f"/dev/infiniband/umad{number}")
        host.write("/dev/infiniband/rdma_cm")
    return path


def _rdma_device(host, function, name, number, link_layer, rate):
    port = {"state": "4: ACTIVE", "phys_state": "5: LinkUp", "link_layer": link_layer, "rate": rate}
    for file, text in port.items():
        host.write(f"{function}/infiniband/{name}/ports/1/{file}", text)
    host.link(f"{function}/infiniband/{name}/device", function)
    host.link(f"/sys/class/infiniband/{name}", f"{function}/infiniband/{name}")
    host.write(f"{function}/infiniband_verbs/uverbs{number}/ibdev", name)
    host.write(f"/dev/infiniband/uverbs{number}")
