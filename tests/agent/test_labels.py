import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.decide.label_text import sanitise
from agent.reporting.documents import labels_json
from tests.support.host import NVIDIA

LABEL = re.compile(r"(([A-Za-z0-9][-A-Za-z0-9_.]{0,61})?[A-Za-z0-9])?")


@pytest.fixture
def healthy(host):
    host.add_nic(sriov_totalvfs=8, sriov_numvfs=0)
    host.add_gpu()
    host.load("nvidia_peermem")
    host.decide()
    return host


def labels(host, *arguments, **options):
    return labels_json(host.decide(*arguments, **options).state)


def raised(found):
    return {key for key, value in found.items() if key.endswith("wait") and value == "true"}


def test_a_healthy_host(healthy):
    healthy.write("/etc/os-release", 'ID=ubuntu\nVERSION_ID="24.04"')
    healthy.write("/sys/class/dmi/id/product_name", "PowerEdge XE9680")
    expected = """
        accelnode.io/ gpudirect=peermem health=ok wait=false
        accelnode.io/mellanox. count=1 device-id=1021 model=ConnectX-7 present=true wait=false
        accelnode.io/ mellanox.reload-pending=false nvidia.reload-pending=false
        accelnode.io/nvidia. count=1 device-id=20b0 driver-version=550.54.15 gpudirect=peermem
        accelnode.io/nvidia. model=NVIDIA-A100-SXM4-40GB peermem.wait=false present=true wait=false
        feature.node.kubernetes.io/kernel-version. full=6.8.0-sample major=6 minor=8 revision=0
        feature.node.kubernetes.io/ network-sriov.capable=true rdma.available=true rdma.capable=true
        feature.node.kubernetes.io/pci- 10de.present=true 0302_10de.present=true 15b3.present=true
        feature.node.kubernetes.io/pci- 0207_15b3.present=true 15b3.sriov.capable=true
        feature.node.kubernetes.io/pci- 0207_15b3.sriov.capable=true
        feature.node.kubernetes.io/system-os_release. ID=ubuntu VERSION_ID=24.04
        network.nvidia.com/ operator.mofed.wait=false
        nvidia.com/cuda.driver .major=550 .minor=54 .rev=15
        nvidia.com/cuda.driver-version. full=550.54.15 major=550 minor=54 revision=15
        nvidia.com/gpu. count=1 machine=PowerEdge-XE9680 mode=compute present=true
        nvidia.com/gpu. product=NVIDIA-A100-SXM4-40GB replicas=1 sharing-strategy=none
        nvidia.com/ mps.capable=false
    """
    rows = (line.split() for line in expected.strip().splitlines())
    assert labels(healthy) == dict((prefix + pair).split("=") for prefix, *pairs in rows for pair in pairs)


def test_a_host_without_cards_has_nothing_to_wait_for(host):
    assert labels(host) == {"accelnode.io/wait": "false", "accelnode.io/health": "ok"}


@given(st.text())
def test_any_text_becomes_a_valid_value(text):
    assert LABEL.fullmatch(sanitise(text))


def test_mixed_models_are_counted_apart(host):
    host.add_gpu("0000:01:00.0", 0, model="NVIDIA TITAN X (Pascal)")
    host.add_gpu("0000:02:00.0", 1, model="Tesla " + "V100 " * 20)
    found = labels(host)
    assert found["accelnode.io/nvidia.model"] == found["nvidia.com/gpu.product"] == "mixed"
    assert found["accelnode.io/nvidia.count.NVIDIA-TITAN-X-Pascal"] == "1"
    assert all(LABEL.fullmatch(key.partition("/")[2]) for key in found)


def test_a_lost_driver_changes_no_label_until_the_grace_has_passed(healthy):
    before = labels(healthy)
    healthy.unload("nvidia_peermem", *NVIDIA)
    healthy.remove("/proc/driver/nvidia")
    assert labels(healthy, now=2000.0) == labels(healthy, now=2059.0) == before
    after = labels(healthy, now=2060.0)
    assert raised(after) == {
        "accelnode.io/wait",
        "accelnode.io/nvidia.wait",
        "accelnode.io/nvidia.peermem.wait",
    }
    assert "accelnode.io/nvidia.driver-version" not in after


def test_the_grace_starts_afresh_after_a_recovery(healthy):
    for now in (2000.0, 2050.0, 2100.0):
        healthy.unload("ib_umad")
        assert raised(labels(healthy, now=now)) == set()
        healthy.load("ib_umad")
        healthy.decide(now=now + 40)


def test_a_new_boot_gets_no_grace(healthy):
    healthy.boot("second")
    healthy.unload("ib_umad")
    assert "network.nvidia.com/operator.mofed.wait" in raised(labels(healthy))


def test_peer_memory_moves_its_own_flag_alone(healthy):
    healthy.unload("nvidia_peermem")
    state = healthy.decide("labels: {graceSeconds: 0}").state
    assert raised(labels_json(state)) == {"accelnode.io/nvidia.peermem.wait"}
    assert (labels_json(state)["accelnode.io/gpudirect"], state.condition.state) == ("none", "ready")


@pytest.mark.parametrize(
    "lost", ["/sys/bus/pci", "/proc/modules", "/dev", "/sys/devices/pci0000:0f/0000:0f:00.0/vendor"]
)
def test_unknown_facts_never_change_a_label(healthy, lost):
    before = labels(healthy)
    healthy.remove(lost)
    assert labels(healthy, now=2000.0) == labels(healthy, now=9000.0) == before


def test_a_loaded_driver_is_not_enough(healthy):
    healthy.boot("second")
    healthy.function("0000:47:00.0", "10de:20b0", "030200")
    state = healthy.decide().state
    assert "no driver has taken 0000:47:00.0" in state.components["nvidia.driver"].message
    assert "accelnode.io/nvidia.wait" in raised(labels_json(state))
    assert raised(labels(healthy, "vendors: {nvidia: {exclude: [47:00.0]}}")) == set()
