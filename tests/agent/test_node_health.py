"""What the agent publishes on the Node: the health label, the summary and the fault condition."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.cluster import writes
from agent.cluster.node import Node
from agent.cluster.summary import summary_of
from agent.configuration.schema import ReloadOptions
from agent.decide.health import clear_faults
from agent.decide.intents import with_hold
from agent.fleet import summary as summaries
from agent.fleet.summary import Cards, Summary, Trouble, Vendor
from agent.persistence.memory import RELOAD_STEPS, Hold, Reload
from agent.reporting.documents import labels_json
from agent.state import Sample
from modules.verdict import failed
from probes.document import DocumentError
from probes.readings import Readings
from tests.support.agent import report
from tests.support.faults import FIRST, HOUR, PASSING, SECOND, cycle, log, sampled, xid
from tests.support.fleet import server
from tests.support.host import NVIDIA, parse_config

HOT = sampled({FIRST: Readings(faults={"thermal-slowdown": "its clocks are held down"})})
NO_FAULT = "False", "NoFault"


def health(decision):
    return labels_json(decision.state).get("accelnode.io/health")


def conditions(state, config="", node=None):
    node = Node.from_json(node or {"metadata": {"name": "a", "uid": "a", "resourceVersion": "1"}})
    write = writes.condition(node, state, "now", parse_config(config).cluster)
    return write and {each["type"]: each for each in write.body["status"]["conditions"]}


def fault(decision):
    found = conditions(decision.state)["AcceleratorFault"]
    return found["status"], found["reason"]


def summary(decision, config=""):
    return summaries.encode(summary_of(decision.state, parse_config(config), "accelnode"))


def unplug(host, address=SECOND):
    host.remove(f"/sys/bus/pci/devices/{address}")


@pytest.mark.parametrize(
    ("damage", "samples", "expected"),
    [
        (lambda host: None, PASSING, "ok"),
        (lambda host: log(host, xid(13)), PASSING, "ok"),  # an application's error
        (lambda host: host.module_files(*NVIDIA), PASSING, "ok"),  # an upgrade that waits for its reload
        (lambda host: None, HOT, "degraded"),
        (lambda host: log(host, xid(63)), PASSING, "degraded"),
        (lambda host: None, {"nvidia": Sample(failed("library-hung", "it hangs", ""), {})}, "degraded"),
        (lambda host: log(host, xid(79)), PASSING, "failed"),
        (lambda host: log(host, xid(142)), PASSING, "failed"),  # transient, but withdrawn
        (unplug, PASSING, "failed"),
        (lambda host: host.remove(f"/sys/bus/pci/devices/{SECOND}/driver"), PASSING, "failed"),
    ],
)
def test_the_label_follows_the_worst_finding(gpus, damage, samples, expected):
    assert health(cycle(gpus)) == "ok"
    damage(gpus)
    assert health(cycle(gpus, samples=samples)) == expected


def test_peer_memory_that_cannot_load_is_below_par_and_a_driver_that_cannot_has_failed(host):
    server(host, peermem=False).write("/etc/modprobe.d/a.conf", "blacklist nvidia_peermem")
    assert health(host.decide()) == "degraded"
    host.unload("nvidia_uvm")
    host.write("/etc/modprobe.d/a.conf", "blacklist nvidia_uvm")
    assert health(host.decide(now=HOUR)) == "failed"


def test_labels_says_ok_without_the_vendors_library_and_with_an_unused_setting(gpus, tmp_path):
    (tmp_path / "config.yaml").write_text("vendors: {nvidia: {renameShared: true}}")
    labels = report("labels", "--host-root", gpus.root, "--config", tmp_path / "config.yaml")
    assert labels["accelnode.io/health"] == "ok"


def test_there_is_no_label_before_the_first_verdict_of_a_boot(gpus):
    assert [health(cycle(gpus, samples=samples)) for samples in ({}, PASSING)] == [None, "ok"]
    gpus.boot("second")
    gpus.unload(*NVIDIA)
    assert (health(decision := cycle(gpus, samples={})), fault(decision)) == (None, NO_FAULT)


@pytest.mark.parametrize("meanwhile", ["it waits for a Lease", "the RDMA stack is held"])
def test_a_failed_driver_shows_during_a_wait_for_the_lease_or_an_rdma_hold(host, meanwhile):
    samples = {"mellanox": server(host).nic_sample, **PASSING}
    assert health(cycle(host, samples=samples)) == "ok"
    if "turn" in meanwhile:
        host.memory = replace(host.memory, reload=Reload("nvidia", "a", ReloadOptions(), True))
    else:
        host.memory = with_hold(host.memory, "mellanox", Hold("new cables"))
        host.unload("nvidia_peermem")
    assert health(cycle(host, HOUR, samples=samples)) == "ok"
    host.remove(f"/sys/bus/pci/devices/{SECOND}/driver")
    assert health(cycle(host, HOUR, samples=samples)) == "failed"


def test_a_restart_drops_no_finding_of_a_driver_that_has_failed(gpus):
    gpus.remove(f"/sys/bus/pci/devices/{SECOND}/driver")
    first = cycle(gpus, samples={"nvidia": Sample(failed("library-hung", "it hangs", ""), {})})
    assert [each.code for each in first.state.troubles] == ["unbound", "library-hung"]
    assert summary(cycle(gpus, samples={})) == summary(first)


def test_an_installer_that_never_finishes_does_not_leave_the_node_ok(gpus):
    cycle(gpus)
    gpus.write("/run/nvidia/nvidia-driver.pid")
    assert [health(cycle(gpus, now)) for now in (1000, 2799, 2800)] == ["ok", "ok", "degraded"]


def test_a_driver_that_never_becomes_ready_does_not_stay_ok(gpus):
    cycle(gpus)
    gpus.remove("/dev/nvidiactl")
    assert [health(cycle(gpus, now)) for now in (1000, 1299, 1300, 1400)] == [
        "ok",
        "ok",
        "degraded",
        "degraded",
    ]


@pytest.mark.parametrize(("samples", "expected"), [(PASSING, "ok"), (HOT, "degraded")])
def test_a_restart_a_hold_and_a_reload_move_neither_the_label_nor_the_findings(gpus, samples, expected):
    def stays(**options):
        decision = cycle(gpus, HOUR, **options)
        assert (health(decision), decision.state.troubles, fault(decision)) == (
            expected,
            first.state.troubles,
            NO_FAULT,
        )
        return decision

    first = cycle(gpus, samples=samples)
    assert summary(stays(samples={})) == summary(first)

    gpus.memory = with_hold(gpus.memory, "nvidia", Hold("new packages"))
    stays(samples={})
    gpus.unload(*NVIDIA)
    gpus.remove(f"/sys/bus/pci/devices/{FIRST}/driver")
    stays(samples={})

    gpus.memory = with_hold(gpus.memory, "nvidia", None)
    for step in RELOAD_STEPS[1:]:
        gpus.memory = replace(gpus.memory, reload=Reload("nvidia", "a", ReloadOptions(), False, step))
        stays(samples={})
    gpus.memory = replace(
        gpus.memory, reload=replace(gpus.memory.reload, step="load", failure="no", stranded=True)
    )
    assert (health(decision := cycle(gpus, HOUR, samples={})), fault(decision)) == ("failed", NO_FAULT)


@pytest.mark.parametrize(
    ("line", "config", "expected"),
    [
        (xid(48), "", ("True", "ResetRequired")),
        (xid(79), "", ("True", "RebootRequired")),
        (xid(54), "", ("True", "ReplacementRequired")),
        (xid(142), "", NO_FAULT),
        (xid(63), "", NO_FAULT),
        (xid(79), "health: {observeOnly: true}", NO_FAULT),
        (xid(79), "vendors: {nvidia: {enabled: false}}", NO_FAULT),
        (xid(79), f"vendors: {{nvidia: {{exclude: ['{FIRST}']}}}}", NO_FAULT),
    ],
)
def test_the_condition_is_true_only_for_a_lasting_fault(gpus, line, config, expected):
    cycle(gpus, config=config)
    log(gpus, line)
    assert fault(cycle(gpus, config=config)) == expected


@pytest.mark.parametrize("when", ["before the first start", "in a reload"])
def test_a_line_that_a_reset_may_have_followed_counts_only_without_the_librarys_all_clear(gpus, when):
    if when == "in a reload":
        cycle(gpus)
        gpus.memory = replace(gpus.memory, reload=Reload("nvidia", "a", ReloadOptions(), False, "unload"))
    log(gpus, xid(119))
    assert fault(cycle(gpus, samples={})) == NO_FAULT
    gpus.memory = replace(gpus.memory, reload=None)
    assert [(fault(each := cycle(gpus, now)), health(each)) for now in (1000, HOUR)] == [
        (NO_FAULT, "failed")
    ] * 2
    doubting = gpus.memory
    assert fault(cycle(gpus, HOUR, samples=sampled({}))) == ("True", "ResetRequired")
    gpus.memory = doubting
    log(gpus, xid(119))
    assert fault(cycle(gpus, HOUR)) == ("True", "ResetRequired")


def test_cards_of_a_vendor_that_has_opted_out_may_all_go(gpus):
    cycle(gpus)
    gpus.memory = replace(gpus.memory, node_labels={"accelnode.io/deploy.nvidia": "false"})
    unplug(gpus, FIRST)
    unplug(gpus)
    assert [fault(cycle(gpus, now)) for now in (1000, HOUR)] == [NO_FAULT] * 2


def test_a_fault_that_the_kernel_may_take_back_and_a_card_that_may_return_get_time(gpus):
    cycle(gpus)
    log(gpus, f"nvidia {FIRST}: PCIe Bus Error: severity=Uncorrected (Fatal), type=Transaction Layer")
    assert [fault(cycle(gpus, now))[0] for now in (1000, 1059, 1060)] == ["False", "False", "True"]
    gpus.memory = clear_faults(gpus.memory, frozenset([FIRST]), frozenset())
    unplug(gpus)
    assert [fault(cycle(gpus, now)) for now in (2000, 2060)] == [NO_FAULT, ("True", "RebootRequired")]
    gpus.boot("second")
    gpus.remove("/dev/kmsg")
    gpus.write("/proc/uptime", "200.0 1.0")
    assert [fault(cycle(gpus, now)) for now in (100, 200)] == [NO_FAULT, NO_FAULT]
    gpus.write("/proc/uptime", "400.0 1.0")
    assert [fault(cycle(gpus, now)) for now in (400, 460)] == [NO_FAULT, ("True", "ReplacementRequired")]


def test_a_hold_neither_raises_the_condition_nor_hides_an_earlier_fault(gpus):
    cycle(gpus)
    gpus.memory = with_hold(gpus.memory, "all", Hold("a reset"))
    log(gpus, xid(79))
    unplug(gpus)
    assert [fault(cycle(gpus, now)) for now in (1000, HOUR)] == [NO_FAULT, NO_FAULT]
    gpus.memory = with_hold(gpus.memory, "all", None)
    assert fault(cycle(gpus, HOUR, samples=sampled({})))[0] == "True"
    gpus.memory = with_hold(gpus.memory, "all", Hold("another"))
    assert fault(cycle(gpus, HOUR))[0] == "True"


def test_an_unknown_is_no_fault(gpus):
    cycle(gpus)
    hung = {"nvidia": Sample(failed("library-hung", "it hangs", ""), {})}
    assert fault(cycle(gpus, HOUR, samples=hung)) == NO_FAULT
    gpus.remove("/sys/bus/pci")
    assert [(fault(each := cycle(gpus, now))[0], health(each)) for now in (HOUR, 2 * HOUR)] == [
        ("Unknown", "degraded")
    ] * 2


def test_a_condition_keeps_its_time_while_the_other_changes(gpus):
    cycle(gpus)
    log(gpus, xid(79))
    state, config = cycle(gpus).state, "cluster: {faultCondition: GpuBroken}"
    written = [each | {"lastTransitionTime": "then"} for each in conditions(state, config).values()]
    node = {"metadata": {"name": "a", "uid": "a", "resourceVersion": "1"}, "status": {"conditions": written}}
    assert conditions(state, config, node) is None
    written[0]["status"] = "True"
    times = {name: each["lastTransitionTime"] for name, each in conditions(state, config, node).items()}
    assert times == {"AcceleratorsReady": "now", "GpuBroken": "then"}


@pytest.mark.parametrize("name", ["Ready", "AcceleratedHardwareReady", "gpuready", "DiskPressure", "a b"])
def test_a_condition_type_that_others_would_misread_is_refused(name):
    with pytest.raises(DocumentError, match=f"config.yaml:1: cluster.*faultCondition: '{name}'"):
        parse_config(f"cluster: {{faultCondition: {name}}}")


def test_the_summary_has_the_inventory_and_the_findings(host):
    server(host, rates=(400, 100))
    information = f"/proc/driver/nvidia/gpus/{FIRST}/information"
    host.write(information, (host.root / information[1:]).read_text() + "\nVideo BIOS: \t 92.00.45.00.0d")
    samples = {"mellanox": host.nic_sample, **PASSING}
    said = json.loads(summary(cycle(host, samples=samples)))
    nic, gpu = (
        {"model": "ConnectX-7", "role": "nic", "count": 1, "firmware": "28.43.2026"},
        {"model": "NVIDIA A100-SXM4-40GB", "role": "accelerator", "count": 1, "width": 16},
    )
    assert [(each["name"], each.get("driver"), each["cards"]) for each in said["vendors"]] == [
        ("mellanox", None, [nic | {"ports": [400]}, nic | {"ports": [100]}]),
        ("nvidia", "550.54.15", [gpu | {"firmware": "92.00.45.00.0D"}, gpu]),
    ]
    assert (said["formatVersion"], said["findings"][0]["code"], said["findings"][0]["health"]) == (
        1,
        "port-slow",
        "degraded",
    )

    # An idle GPU slows its link down, and the readings change with every sample.
    host.write(f"/sys/bus/pci/devices/{FIRST}/current_link_speed", "2.5 GT/s PCIe")
    busy = samples | sampled({FIRST: Readings({"temperature": 70})})
    assert json.loads(summary(cycle(host, HOUR, samples=busy))) == said


TEXT = st.text(max_size=100)
CARDS = st.builds(Cards, TEXT, TEXT, st.just(1), TEXT)
TROUBLES = st.builds(Trouble, st.just("failed"), st.just("error"), st.just("a"), TEXT, st.just("卡" * 66))


@given(st.lists(st.lists(CARDS, max_size=12), max_size=4), st.lists(TROUBLES, max_size=16), st.integers(1, 5))
def test_the_summary_is_bounded_and_keeps_its_worst_finding(cards, troubles, times):
    vendors = tuple(Vendor("a", cards=tuple(some) * times) for some in cards)
    whole = Summary(1, vendors=vendors, findings=tuple(troubles))
    text = summaries.encode(whole)
    read = summaries.decode(text)
    assert len(text.encode()) <= 4096
    assert (read.findings[:1], read.truncated) == (whole.findings[:1], read != whole)


@given(st.data())
def test_a_garbled_summary_is_an_error_in_words(data):
    text = summaries.encode(
        Summary(1, "0.1", vendors=(Vendor("a", cards=(Cards("b", "nic", 1, ports=(0,)),)),))
    )
    start = data.draw(st.integers(0, len(text)))
    text = (
        text[:start]
        + data.draw(st.text('{}[]":,-019ae\\\ud800', max_size=4))
        + text[start + data.draw(st.integers(0, 4)) :]
    )
    try:
        outcome = summaries.decode(text).format_version
    except ValueError as error:
        outcome = str(error).split(" (")[0].split(",")[0].rstrip("-0123456789")
    assert outcome in (1, "is garbled", "has format ")
