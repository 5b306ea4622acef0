"""A card that works, but worse than it should, gets a warning in every report."""

import json
import re
from types import SimpleNamespace

import pytest

from agent.cluster import writes
from probes.readings import Readings
from tests.support import paired
from tests.support.agent import accelnode
from tests.support.faults import FIRST, SECOND, alarms, cycle, healthy, log, sampled, xid
from tests.support.paired import GPU, NIC, link, sysfs
from tests.support.waiting import becomes

PORT = sysfs(NIC, "infiniband/mlx5_0/ports/1")


@pytest.fixture
def pair(host):
    return paired.build(host)


def address(number):
    return f"0000:{0x10 + number:02x}:00.0"


def codes(state):
    return [(finding.code, finding.device) for finding in state.findings if finding.severity != "info"]


@pytest.mark.parametrize(
    ("readings", "code"),
    [
        (Readings({"ecc_uncorrected": 1}), "ecc-uncorrected"),
        *(
            (Readings(faults={code: "it says so"}), code)
            for code in ("row-remap-pending", "thermal-slowdown", "power-brake", "fabric-unhealthy")
        ),
    ],
)
def test_a_degraded_card_stays_on_offer_and_the_warning_ends_with_its_cause(gpus, readings, code):
    state = cycle(gpus, samples=sampled({FIRST: readings})).state
    assert (codes(state), state.findings[0].severity) == ([(code, FIRST)], "warning")
    assert (state.offers["nvidia"].healthy, state.condition.state) == (2, "ready")
    assert [state.health_of(each) for each in state.vendors[0].devices] == ["degraded", "ok"]
    # A missing sample does not clear the warning.
    assert codes(cycle(gpus, samples={}).state) == [(code, FIRST)]
    assert codes(cycle(gpus).state) == []


@pytest.mark.parametrize(("severity", "expected"), [("count", [True, True]), ("fatal", [False, True])])
def test_a_severity_can_silence_the_warning_or_withdraw_the_card(gpus, severity, expected):
    config = f"health: {{severities: {{ecc-uncorrected: {severity}}}}}"
    samples = sampled({FIRST: Readings({"ecc_uncorrected": 2})})
    assert healthy(gpus, config=config, samples=samples) == expected
    assert len(alarms(cycle(gpus, config=config, samples=samples).state)) == expected.count(False)


def test_being_below_par_keeps_no_card_from_recovering(gpus):
    log(gpus, xid(999))
    hot = sampled({FIRST: Readings(faults={"thermal-slowdown": "it says so"})})
    assert [healthy(gpus, now, samples=hot)[0] for now in (1000.0, 1300.0)] == [False, True]


@pytest.mark.parametrize(
    ("fabric", "uptime", "reason"),
    [("pending", 20, "fabric-starting"), ("pending", 9999, "fabric-incomplete"), ("joined", 20, "joined")],
)
def test_a_fabric_is_judged_with_no_switch_on_the_bus(gpus, fabric, uptime, reason):
    gpus.write("/proc/uptime", f"{uptime}.00 1.00")
    assert "nvidia.fabric" not in cycle(gpus).state.components
    state = cycle(gpus, samples=sampled({FIRST: Readings(traits={"fabric": fabric})})).state
    assert (state.components["nvidia.fabric"].reason, state.condition.done) == (reason, fabric == "joined")
    assert ("nvidia.fabric" in cycle(gpus, samples={}).state.components) == (fabric == "joined")


def with_links(ports, ups, **traits):
    values = ({"links_up": up, "links_down": ports - up} for up in ups)
    return sampled({address(n): Readings(each, dict(traits)) for n, each in enumerate(values)})


@pytest.mark.parametrize(
    ("ports", "ups", "traits", "short"),
    [
        (18, [18, 17, 18, 18], {}, [1]),
        (18, [17], {}, [0]),
        (18, [14, 14], {}, [0, 1]),  # one switch of four is gone
        (18, [18, 0], {"fabric": "joined"}, [1]),
        (12, [8, 8, 7], {}, [2]),
        (6, [6, 6, 5], {}, [2]),
        (12, [12, 12, 0], {}, []),  # two GPUs are bridged, and the third is not
        (12, [12, 0], {"fabric": "joined", "partitions": ""}, []),  # in MIG mode
        (12, [8, 8], {}, []),  # a model with a third of its links switched off
        (12, [0, 0], {}, []),
        (6, [4, 4, 5, 5], {}, []),  # half of a mesh of eight, in a VM
    ],
)
def test_links_are_compared_with_those_of_peers(host, ports, ups, traits, short):
    for number in range(len(ups)):
        host.add_gpu(address(number), number)
    found = codes(cycle(host, samples=with_links(ports, ups, **traits)).state)
    assert found == [("links-down", address(number)) for number in short]


def test_links_that_were_up_and_go_down_are_reported(host):
    host.add_gpu(address(0))
    assert [len(alarms(cycle(host, samples=with_links(6, [up])).state)) for up in (4, 0, 4)] == [0, 1, 0]


@pytest.mark.parametrize(
    ("links", "narrow"),
    [([(16, 16), (16, 8)], [1]), ([(2.5, 16), (16, 16)], []), ([(16, 8), (16, 8)], [])],
)
def test_without_its_slot_a_pcie_link_is_compared_with_its_peers(host, links, narrow):
    for number, (speed, width) in enumerate(links):
        rates = {"current_link_speed": f"{speed} GT/s", "max_link_speed": "16 GT/s", "max_link_width": 16}
        host.add_gpu(address(number), number, current_link_width=width, **rates)
    assert codes(cycle(host).state) == [("link-degraded", address(number)) for number in narrow]


@pytest.mark.parametrize(
    ("ports", "slow"),
    [
        ([("400", "InfiniBand")] * 3 + [("10", "InfiniBand")], [3]),
        ([("200", "InfiniBand"), ("400", "InfiniBand")], [0]),
        ([("400", "InfiniBand")] * 2 + [("25", "Ethernet")], []),
        ([("200", "InfiniBand")] * 3 + [("400", "InfiniBand")], []),
    ],
)
def test_a_ports_rate_is_compared_with_its_peers(host, ports, slow):
    for number, (rate, layer) in enumerate(ports):
        port = f"{host.add_nic(address(number), number)}/infiniband/mlx5_{number}/ports/1"
        host.write(f"{port}/rate", f"{rate} Gb/sec (4X NDR)")
        host.write(f"{port}/link_layer", layer)
    assert codes(cycle(host).state) == [("port-slow", address(number)) for number in slow]


def test_a_storage_nic_may_be_slower_than_those_of_the_gpus(pair):
    storage = pair.add_nic("0000:09:00.0", 1, above=["0000:00:02.0"])
    pair.write(f"{PORT}/rate", "400 Gb/sec (4X NDR)")
    pair.write(f"{storage}/infiniband/mlx5_1/ports/1/rate", "200 Gb/sec (4X HDR)")
    assert codes(cycle(pair).state) == []


@pytest.mark.parametrize(
    ("counter", "counts", "found"),
    [
        ("link_downed", [255, 255], []),  # the errors are of unknown age
        ("link_downed", [0, 1], ["port-flapping"]),
        ("link_downed", [9, 0], []),  # the counter was cleared
        ("local_link_integrity_errors", [3, 4], ["port-errors"]),
        ("symbol_error", [14, 60, 100], []),
        ("symbol_error", [14, 80, 150], ["port-errors"]),
        ("symbol_error", [9000], ["port-errors"]),  # too many for the host's uptime
        ("port_rcv_errors", [0, 100, 200, 300], []),
        ("port_rcv_errors", [0, 200], ["port-errors"]),
    ],
)
def test_port_counters_are_judged_by_their_rise(host, counter, counts, found):
    def scan(now, count):
        samples = sampled({address(0): Readings(ports={"mlx5_0/1": {counter: count}})}, "mellanox")
        return [code for code, _ in codes(cycle(host, now, samples=samples).state)]

    host.add_nic(address(0))
    host.write("/proc/uptime", "1000.00 1.00")
    assert [scan(1000.0 + 15 * n, count) for n, count in enumerate(counts)][-1] == found
    assert scan(2000.0, counts[-1]) == []


def unplug(host):
    host.write(f"{PORT}/state", "1: DOWN")
    host.write(f"{PORT}/phys_state", "2: Polling")


def test_a_port_that_was_never_cabled_raises_nothing(pair):
    unplug(pair)
    state = cycle(pair).state
    assert (alarms(state), state.condition.state, state.diagnosis.paths[0].verdict) == ([], "ready", "none")


def test_a_down_port_that_a_gpu_needs_is_still_reported_after_a_reboot(pair):
    cycle(pair)
    unplug(pair)
    state = cycle(pair).state
    assert (alarms(state), state.condition.reason) == ([f"error rdma-port-down {NIC}"], "rdma-port-down")
    pair.boot("second")
    for uptime, condition in ((20, "waiting"), (400, "failed")):
        pair.write("/proc/uptime", f"{uptime}.00 1.00")
        state = cycle(pair).state
        assert (alarms(state), state.condition.state) == ([f"error rdma-port-down {NIC}"], condition)


def test_a_down_port_is_reported_if_its_counter_shows_that_it_had_a_link(pair):
    unplug(pair)
    samples = sampled({NIC: Readings(ports={"mlx5_0/1": {"link_downed": 1}})}, "mellanox")
    assert alarms(cycle(pair, samples=samples).state) == [f"error rdma-port-down {NIC}"]


def events(host, now):
    node = SimpleNamespace(name="n")
    bodies = (writes.event(node, each, "now").body for each in cycle(host, now).changes if each.notable)
    return [(body["type"], body["reason"], body["message"][:12]) for body in bodies]


def test_a_new_finding_makes_one_event_that_names_the_card(pair):
    cycle(pair)
    said = []
    for now, width in ((1000.0, 8), (1010.0, 8), (1020.0, 16), (1030.0, 8), (1040.0, 16), (1200.0, 8)):
        link(pair, GPU, "current", 32, width)
        said.append(events(pair, now))
    event = ("Warning", "LinkDegraded", GPU)
    assert said == [[event], [], [], [], [], [event]]


def test_each_fault_makes_one_event(gpus):
    cycle(gpus)
    log(gpus, xid(79), xid(63, bus="47"))
    assert [reason for _, reason, _ in events(gpus, 1000.0)] == ["HealthFailed", "FaultObserved"]
    log(gpus, xid(92, bus="47"))
    assert events(gpus, 1001.0) == [("Warning", "FaultObserved", SECOND)]
    log(gpus, xid(48))
    assert [reason for _, reason, _ in events(gpus, 1002.0)] == ["HealthFailed"]


def narrow(host):
    link(host, GPU, "current", 32, 8)


@pytest.mark.parametrize(
    ("damage", "card", "code", "word", "status"),
    [(narrow, GPU, "link-degraded", "degraded", 0), (unplug, NIC, "rdma-port-down", "failed", 1)],
)
def test_the_reports_and_their_exit_statuses_agree(pair, agent, kubelet, damage, card, code, word, status):
    agent.start("--device-plugin-dir", kubelet.directory)
    becomes(lambda: agent.status()["ready"], True)
    damage(pair)
    done = {name: accelnode(name, *agent.common) for name in ("doctor", "top", "status")}
    assert {name: each.returncode for name, each in done.items()} == dict.fromkeys(done, status)
    assert code in done["doctor"].stdout
    assert re.search(rf"{card} .* {code}", done["top"].stdout)
    assert re.search(rf"{card} .* {word}", done["status"].stdout)
    report = json.loads(accelnode("status", "-o", "json", *agent.common).stdout)
    words = {device["address"]: device["health"] for each in report["vendors"] for device in each["devices"]}
    assert words == {GPU: "ok", NIC: "ok"} | {card: word}
    metrics = agent.metrics()
    degraded = f"accelnode_device_degraded{{address={card},code={code},vendor=nvidia}}"
    assert (metrics["accelnode_ready{}"], degraded in metrics) == (1 - status, not status)
