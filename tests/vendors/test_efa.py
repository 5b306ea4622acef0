"""AWS's Elastic Fabric Adapter."""

import pytest
import yaml

from agent.metrics.readings import health_metrics
from agent.reporting.documents import labels_json
from tests.support.allocation import answer, nodes, offer_of, served, usable
from tests.support.captures import capture, snapshot_of
from tests.support.host import FakeHost
from tests.support.nics import add_efa, is_untouched, port_metrics, to_load, write_counters
from tests.support.platforms import alarms, in_vm, inbox_stack

EFA = "vpc.amazonaws.com/efa"


def test_efa_is_loaded_without_the_modules_that_it_cannot_use(host):
    add_efa(host, ready=False)
    host.install("ib_umad", "rdma_ucm", "efa_nv_peermem")
    assert to_load(host) == ["efa", "ib_uverbs"]
    assert labels_json(host.decide().state)["accelnode.io/efa.wait"] == "true"


def test_a_pod_gets_whole_adapters_under_the_ids_of_aws_plugin(host):
    add_efa(host)
    add_efa(host, "0000:20:1b.0", 1, ids="1d0f:efa3")
    host.function("0000:20:01.0", "1d0f:ec20", "020000", driver="ena")
    state = served(host)
    assert (usable(state), alarms(state)) == ({EFA: ["rdmap16s27", "rdmap32s27"]}, [])
    assert nodes(answer(state, EFA, "rdmap32s27")) == {"infiniband/uverbs1"}
    cdi = {name: device.nodes for device in state.specs["efa"].devices for name in device.names}
    assert cdi["rdmap32s27"] == ("/dev/infiniband/uverbs1",)
    labels = labels_json(state)
    assert (labels["accelnode.io/efa.count"], labels["accelnode.io/efa.wait"]) == ("2", "false")
    claimable = served(host, "allocation: {mode: dra}").claimable.values()
    assert [each.rdma_devices for each in claimable if each.offered] == [("rdmap16s27",), ("rdmap32s27",)]


def test_the_agent_yields_to_aws_plugin(host):
    add_efa(host)
    assert offer_of(served(host, other_sockets=("/d/aws-efa-device-plugin.sock",)), EFA).yielded


def test_an_ena_gets_nothing(host):
    host.function("0000:00:05.0", "1d0f:ec20", "020000", driver="ena")
    host.install("efa", "ib_uverbs")
    assert is_untouched(host)


def test_an_instance_without_an_efa_gets_nothing(tmp_path):
    assert is_untouched(FakeHost(snapshot_of("more/sysfs-aws-arm64-no-efa.tar.gz", tmp_path / "host")))


@pytest.mark.parametrize(
    ("files", "open_module", "works"),
    [
        ({"p2p": "NVIDIA"}, False, True),
        ({"p2p": "NVIDIA peermem"}, False, True),
        ({"gdr": "1"}, False, True),
        ({"gdr": "0"}, False, False),
        ({"p2p": ""}, False, False),
        ({"p2p": "NEURON"}, False, False),
        ({}, False, False),
        ({}, True, True),  # the kernel's own driver, by DMA-BUF
    ],
)
def test_the_adapters_p2p_or_gdr_file_shows_gpudirect(host, files, open_module, works):
    host.add_gpu("0000:10:1c.0")
    add_efa(host, **files)
    inbox_stack(host, open_module=open_module)
    in_vm(host)
    state = host.decide().state
    assert (labels_json(state).get("accelnode.io/gpudirect") not in (None, "none")) == works
    assert to_load(host) == []
    assert not works or alarms(state) == []
    assert not any("OFED" in finding.remedy for finding in state.findings)


def devices_of(name):
    (each,) = yaml.safe_load(capture(f"more/{name}").read_text())["items"]
    for device in each["spec"]["devices"]:
        attributes = device["attributes"].items()
        yield {key.rpartition("/")[2]: value for key, typed in attributes for value in typed.values()}


def test_on_a_p4d_each_gpu_is_paired_with_the_efa_of_its_root(host):
    nics = [each for each in devices_of("aws-p4d-nics.yaml") if "rdmaDevice" in each]
    numa = {each["pcieRoot"]: each["numaNode"] for each in nics}
    for number, nic in enumerate(nics):
        add_efa(host, nic["pciAddress"], number, p2p="NVIDIA", numa_node=nic["numaNode"])
    gpus = list(devices_of("aws-p4d-gpus.yaml"))
    for minor, gpu in enumerate(gpus):
        host.add_gpu(gpu["pciBusID"], minor, numa_node=numa[gpu["pcieRoot"]])
    inbox_stack(host, open_module=False)
    in_vm(host)
    state = served(host)
    pairs = {
        str(path.accelerator.address): str(path.pair.nic.device.address) for path in state.diagnosis.paths
    }
    assert pairs == {gpu["pciBusID"]: f"{gpu['pciBusID'][:8]}1b.0" for gpu in gpus}
    assert (len(pairs), usable(state)[EFA], alarms(state)) == (8, [each["rdmaDevice"] for each in nics], [])


def test_its_counters_are_in_bytes_and_its_port_has_no_state(host):
    counters = {"tx_bytes": 10, "rx_bytes": 20, "tx_pkts": 1, "rx_pkts": 2, "send_wrs": 9}
    write_counters(host, add_efa(host), **counters, rx_drops=3, unresponsive_remote_events=4)
    assert port_metrics(host, "efa") == {
        "transmit_bytes_total": 10,
        "receive_bytes_total": 20,
        "transmit_packets_total": 1,
        "receive_packets_total": 2,
        "rx_drops": 3,
        "unresponsive_remote_events": 4,
    }
    series = (each for family in health_metrics(host.decide().state, {}) for each in family.samples)
    ports = {each.name for each in series if "port" in each.labels}
    assert ports == {"accelnode_rdma_port_rate_bytes_per_second"}
