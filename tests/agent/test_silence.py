"""What is decided, and what the running agent does, when something does not answer."""

import os

import pytest
from msgspec.structs import replace

from agent.reporting.documents import labels_json
from agent.snapshot.sample import RELEASE
from agent.state import KubeletFacts
from probes.slow_reads import Silence
from probes.unknown import NotRead, Unreadable
from tests.support.agent import accelnode, report
from tests.support.blocking import blocked
from tests.support.host import uuid_of
from tests.support.waiting import becomes, eventually

FIRST, SECOND, NIC = "0000:0f:00.0", "0000:10:00.0", "0000:0c:00.0"
KUBELET = KubeletFacts("kubelet.sock", present=True, registered=frozenset({"nvidia.com/gpu"}))
PENDING = "accelnode.io/nvidia.reload-pending"


@pytest.fixture
def gpus(host):
    return host.add_gpu(FIRST, 0), host.add_gpu(SECOND, 1)


def decide(host, now=1000.0, **changes):
    return host.decide(now=now, facts=replace(host.observe(), **changes), kubelet=KUBELET)


def offered(state):
    return [device.healthy for device in state.offers["nvidia"].devices.values()]


def with_health(state, health):
    return {**state.labels, "own": {**state.labels["own"], "accelnode.io/health": health}}


def findings(state):
    return {(each.code, each.severity, each.subject) for each in state.findings if "answer" in each.code}


@pytest.mark.parametrize(
    ("silence", "healthy", "severity"),
    [
        (Silence("/sys/file", 2.0, True), True, "warning"),
        (Silence("/sys/file", 5.0, True), False, "error"),
        (Silence("/sys/file", 2.0, False), False, "error"),
    ],
)
def test_a_silent_card_is_reported_then_withdrawn_and_only_the_health_label_moves(
    host, gpus, silence, healthy, severity
):
    before = decide(host).state
    for now in (1000.0, 2000.0):
        state = decide(host, now, silent_cards={FIRST: silence}).state
    assert (offered(state), state.labels) == (
        [healthy, True],
        with_health(before, "ok" if healthy else "degraded"),
    )
    assert findings(state) == {("card-not-answering", severity, FIRST)}
    assert state.components["nvidia.health"].done == state.condition.done == healthy
    assert offered(decide(host).state) == [True, True]


def test_a_card_that_has_never_answered_is_not_ready(host, gpus):
    for _ in range(2):
        state = decide(host, silent_cards={FIRST: Silence(None, 3.0, False)}).state
    assert state.components["nvidia.driver"].reason == "not-answering"
    assert state.labels["own"]["accelnode.io/nvidia.wait"] == "true"
    assert offered(state) == [True]


def test_a_card_that_cannot_be_read_freezes_only_its_own_vendors_labels(host, gpus):
    host.add_mlu()
    decide(host)
    host.write(f"{gpus[0]}/class", "garbage")
    host.add_mlu("0000:50:00.0", 1)
    for now in (1000.0, 2000.0):
        state = decide(host, now).state
    own = state.labels["own"]
    assert (own["accelnode.io/nvidia.count"], own["accelnode.io/cambricon.count"]) == ("2", "2")
    assert labels_json(state)["nvidia.com/gpu.count"] == "2"
    assert (offered(state), state.components["nvidia.health"].reason) == ([False, True], "not-answering")


def test_a_card_that_has_never_answered_keeps_no_label_of_another_vendor(host, gpus):
    host.add_mlu()
    assert "accelnode.io/cambricon.present" in labels_json(decide(host).state)
    host.remove("/sys/bus/pci/devices/0000:4f:00.0")
    for now in (1000.0, 2000.0):
        state = decide(host, now, silent_cards={FIRST: Silence(None, 3.0, False)}).state
    assert not [key for key in labels_json(state) if "cambricon" in key]


def test_nothing_is_loaded_and_no_removal_counted_on_an_old_module_list(host, gpus):
    decide(host)
    host.unload("nvidia_uvm")
    decision = decide(host, silent_parts={"kernel": Silence("/proc/modules", 9.0, True)})
    assert (decision.actions, decision.memory.boot.modules["nvidia_uvm"].removals) == ({}, ())
    assert findings(decision.state) == {("scan-not-answering", "warning", "kernel")}
    assert decision.state.components["nvidia.health"].reason == "not-answering"
    decide(host)
    assert decide(host, 2000.0).actions["nvidia"][0].module == "nvidia_uvm"


@pytest.mark.parametrize("file", ["/sys/module/nvidia/version", "/proc/modules"])
def test_after_a_restart_a_driver_that_does_not_answer_keeps_its_labels_and_its_spec(host, gpus, file):
    host.add_nic()
    before = decide(host).state
    with blocked(host, file):
        facts = host.observe()
    for now in (1000.0, 2000.0):
        decision = host.decide(now=now, facts=facts, kubelet=KUBELET)
    state = decision.state
    assert (offered(state), state.labels) == ([False, False], with_health(before, "degraded"))
    assert "nvidia" not in {**state.specs, **decision.actions}
    assert [each[:2] for each in findings(state)] == [("scan-not-answering", "error")]


def test_no_driver_is_loaded_for_a_card_that_may_be_reserved(host):
    host.add_gpu(FIRST, ready=False)
    silent = {FIRST: Silence("driver_override", 2.0, False)}
    assert decide(host, silent_cards=silent).actions == {}
    host.add_gpu(SECOND, ready=False)
    assert decide(host, silent_cards=silent).actions["nvidia"][0].module == "nvidia"


@pytest.mark.parametrize("unknown", [NotRead(), Unreadable("it cannot be read")])
def test_a_module_file_that_is_unread_is_not_taken_for_the_loaded_build(host, gpus, unknown):
    host.write("/sys/module/nvidia/version", "550.54.15")
    host.module_files("nvidia", version="580.82.07")
    facts = host.observe()
    chain = tuple(
        tuple(replace(each, file_unknown=unknown) for each in link) for link in facts.vendors[0].chain
    )
    unread = replace(facts, vendors=(replace(facts.vendors[0], chain=chain),))
    values = [host.decide(facts=each).state.labels["own"].get(PENDING) for each in (unread, facts, unread)]
    assert values == [None, "true", "true"]


def test_a_module_file_that_cannot_be_read_says_so(host, gpus):
    (host.root / f"lib/modules/{RELEASE}/updates/nvidia.ko.zst").mkdir(parents=True)
    assert isinstance(host.observe().vendors[0].modules[0].needs_reload, Unreadable)


def test_with_a_stuck_nic_a_lost_gpu_is_withdrawn_and_commands_a_stop_and_a_start_go_on(
    host, gpus, agent, kubelet
):
    nic = host.add_nic(NIC)
    options = "--kubelet-dir", kubelet.root

    def healthy():
        return [name for name, each in (kubelet.health("nvidia.com/gpu") or {}).items() if each == "Healthy"]

    agent.start(*options)
    becomes(healthy, [uuid_of(0), uuid_of(1)])

    def nic_state():
        device = agent.status()["vendors"][0]["devices"][0]
        return device["reason"], device["old"]

    with blocked(host, f"{nic}/driver_override"):
        host.remove(f"/sys/bus/pci/devices/{SECOND}")
        becomes(healthy, [uuid_of(0)])
        becomes(lambda: agent.status()["labels"]["accelnode.io/nvidia.count"], "1")
        finding = f"accelnode_finding{{code=card-not-answering,severity=error,subject={NIC}}}"
        eventually(lambda: finding in agent.metrics())
        assert nic_state() == ("not-answering", True)
        agent.stop()
        kubelet.plugins.clear()

        alone = accelnode("doctor", *agent.common)
        assert f"reading {nic}/driver_override blocks" in alone.stdout
        agent.start(*options)
        becomes(healthy, [uuid_of(0)])
        assert nic_state() == ("not-answering", True)
    becomes(nic_state, ("verified", False))


def test_a_counter_that_blocks_costs_only_its_own_cards_readings(host, agent):
    nics = host.add_nic(NIC, 0), host.add_nic("0000:0d:00.0", 1)
    stuck, sound = (f"{nic}/infiniband/mlx5_{n}/ports/1/counters/link_downed" for n, nic in enumerate(nics))
    host.write(sound, "1")
    with blocked(host, stuck):
        agent.start(config="metrics: {intervalSeconds: 0.1}")
        becomes(lambda: agent.reason("mellanox.metrics"), "sysfs-hung")
        host.write(sound, "7")
        becomes(lambda: [value for name, value in agent.metrics().items() if "link_downed" in name], [7])


def test_names_that_are_not_text_and_escapes_reach_no_output(host, agent):
    nic = host.add_nic()
    os.rename(host.root / nic[1:] / "infiniband/mlx5_0", host.root / nic[1:] / "infiniband/mlx\udcff\x1b[2J")
    host.write(f"{nic}/infiniband/mlx\udcff\x1b[2J/ports/1/counters/link_downed", "3")
    host.add_gpu(model="A100\x1b[31m")
    host.unload("nvidia_uvm")
    host.write("/etc/modprobe.d/caf\udce9\x1b[2J.conf", "blacklist nvidia_uvm")
    agent.start()
    assert accelnode("hold", "hygon", "--reason", "caf\udce9 \x1b[2J", *agent.common).returncode == 0
    eventually(lambda: [name for name in agent.metrics() if "link_downed" in name and "mlx\ufffdff" in name])
    assert "caf\ufffde9\ufffd1b[2J.conf" in agent.log
    assert report("status", *agent.common)["holds"][0]["reason"] == "caf\ufffde9 \ufffd1b[2J"
    assert "\x1b" not in agent.log + agent.get("/metrics")[1]
    assert "\\u001b" not in agent.get("/status")[1]
