import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.state import Sample
from modules.verdict import failed, ready
from probes.incidents import IncidentMatcher
from probes.kernel_log import parse_records
from probes.readings import Readings
from tests.support.agent import accelnode, report
from tests.support.faults import BRIDGE, FIRST, SECOND, cycle, healthy, log, xid
from tests.support.host import PROFILES, uuid_of
from tests.support.waiting import becomes, eventually


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (xid(79), [False, True]),
        ("NVRM: Xid (PCI:0000:47:00 GPU-I:05): 48, Ch 1", [True, False]),
        ("NVRM: GPU 0000:47:00.0: RmInitAdapter failed! (0x24:0x72:1568)", [True, False]),
        (
            f"pcieport {BRIDGE}: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Transaction Layer",
            [False, True],
        ),
        (
            f"nvidia {SECOND}: AER: PCIe Bus Error: severity=Uncorrected (Fatal), type=Inaccessible",
            [True, False],
        ),
        (f"nvidia {SECOND}: PCIe Bus Error: severity=Corrected, type=Physical Layer", [True, True]),
        *((xid(number), [True, True]) for number in (13, 31, 45, 94)),
        (xid(79, bus="99"), [True, True]),
        (f"app[4242]: segfault at 0 ip 0 sp 0 error 4 in {xid(79)}[55d0+1000]", [True, True]),
        ("NVRM: Xid (0f:00[7]: segfault at 0 in x): 79", [True, True]),
    ],
)
def test_which_lines_withdraw_which_gpu(gpus, line, expected):
    log(gpus, line)
    assert healthy(gpus) == expected


def test_a_fault_takes_every_replica_and_shows_in_the_condition_but_in_no_wait_flag(gpus):
    config = "vendors: {nvidia: {replicas: 2}}\nlabels: {graceSeconds: 0}"
    log(gpus, xid(79))
    assert healthy(gpus, config=config) == [False, False, True, True]
    state = cycle(gpus, config=config).state
    assert (state.condition.reason, "xid-79" in state.condition.message) == ("device-fault", True)
    assert state.labels["own"]["accelnode.io/wait"] == "false"


def test_a_burst_is_one_incident_and_no_record_counts_twice(gpus):
    cycle(gpus)
    changes = []
    for _ in range(3):
        log(gpus, xid(79), xid(45), xid(45))
        changes += [change.name for change in cycle(gpus).changes]
    assert changes == ["nvidia.health"]
    assert {code: fault.count for code, fault in cycle(gpus).state.faults[FIRST].items()} == {
        "xid-79": 3,
        "xid-45": 6,
    }


def test_a_card_keeps_a_bounded_number_of_codes_and_still_takes_a_worse_one(gpus):
    config = "health: {severities: {xid-1???: count}}"
    log(gpus, *(xid(1000 + number) for number in range(200)))
    assert healthy(gpus, config=config) == [True, True]
    log(gpus, xid(7), xid(9), xid(79))
    assert healthy(gpus, config=config) == [False, True]
    assert list(gpus.memory.boot.faults[FIRST])[63:] == ["xid-1063", "xid-7", "xid-79"]


def test_a_transient_fault_needs_quiet_and_a_passing_check(gpus):
    log(gpus, xid(999))
    assert cycle(gpus).wake_at == 1300
    log(gpus, xid(999), at=1200)
    assert healthy(gpus, 1499.0) == [False, True]
    assert healthy(gpus, 1500.0, samples={}) == [False, True]
    assert healthy(gpus, 1500.0, samples={"nvidia": Sample(failed("library-hung", "", ""), {})}) == [
        False,
        True,
    ]
    assert healthy(gpus, 1500.0, samples={"nvidia": Sample(ready("", ""), {FIRST: Readings()})}) == [
        False,
        True,
    ]
    assert healthy(gpus, 1500.0) == [True, True]


def test_a_fatal_fault_waits_for_a_reboot(gpus):
    log(gpus, xid(79))
    assert healthy(gpus, 1e6) == [False, True]
    gpus.boot("second")
    gpus.remove("/dev/kmsg")
    assert healthy(gpus, 10.0) == [True, True]


def test_the_vendors_check_is_one_fault_for_as_long_as_it_fails(gpus):
    failing = {
        "nvidia": Sample(ready("sampling", ""), {FIRST: Readings(faults={"check-failed": "it says so"})})
    }
    assert healthy(gpus, 1000.0, samples=failing) == healthy(gpus, 5000.0, samples=failing) == [False, True]
    assert [healthy(gpus, now) for now in (5010.0, 5310.0)] == [[False, True], [True, True]]
    assert gpus.memory.boot.faults[FIRST]["check-failed"].count == 1


def test_with_observe_only_a_hung_library_holds_up_nothing(gpus):
    hung = {"nvidia": Sample(failed("library-hung", "it hangs", ""), {})}
    state = cycle(gpus, config="health: {observeOnly: true}", samples=hung).state
    assert (state.components["nvidia.health"].reason, state.condition.state) == ("unknown", "ready")


def test_a_hung_library_withdraws_nothing(gpus):
    decision = cycle(gpus, samples={"nvidia": Sample(failed("library-hung", "it hangs", ""), {})})
    assert (decision.state.offers["nvidia"].healthy, decision.state.condition.reason) == (2, "unknown")
    assert [change.notable for change in decision.changes if change.name == "nvidia.metrics"] == [True]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("health: {severities: {XID-13: fatal, xid-79: observe}}", [True, False]),
        ("health: {severities: {xid-*: count, xid-13: transient}}", [True, False]),
        ("health: {observeOnly: true}", [True, True]),
    ],
)
def test_the_table_can_be_overridden(gpus, config, expected):
    log(gpus, xid(79), xid(13, bus="47"))
    assert healthy(gpus, config=config) == expected


def test_a_gap_in_the_log_is_reported(gpus):
    gpus.write("/dev/kmsg", f"4,700,5,-;{xid(13)}")
    assert [finding.evidence[:11] for finding in cycle(gpus).state.findings] == ["700 records"]


def test_a_vendors_last_card_stays_missing(gpus):
    cycle(gpus)
    for address in (FIRST, SECOND):
        gpus.remove(f"/sys/bus/pci/devices/{address}")
    gpus.boot("second")
    assert cycle(gpus).state.condition.reason == "card-missing"
    gpus.add_gpu("0001:00:00.0", 5)  # a VM's cards come back at other addresses
    gpus.add_gpu("0002:00:00.0", 6)
    assert cycle(gpus).state.missing == {}


def test_a_nic_that_the_hypervisor_moves_is_not_missing(host):
    host.add_nic("c941:00:02.0")
    host.decide()
    host.remove("/sys/bus/pci/devices/c941:00:02.0")
    assert list(host.decide().state.missing) == ["mellanox"]
    host.add_nic("77aa:00:02.0")
    assert host.decide().state.missing == {}


def test_only_a_port_that_has_worked_is_reported_as_down(host):
    host.add_nic("0000:0c:00.0", 0)
    state = f"{host.add_nic('0000:0c:00.1', 1)}/infiniband/mlx5_1/ports/1/state"
    for text, codes in (("1: DOWN", []), ("4: ACTIVE", []), ("1: DOWN", ["rdma-port-down"])):
        host.write(state, text)
        decided = host.decide().state
        assert ([finding.code for finding in decided.findings], decided.condition.state) == (codes, "ready")


@given(
    st.lists(
        st.sampled_from(["4,1,2,-;", ",", "\n", "NVRM: Xid (PCI:", "0000:0f:00", ":", "): ", "79", "\xff"])
    )
)
def test_any_log_is_read(words):
    incidents = filter(
        None, map(IncidentMatcher(PROFILES).match, parse_records("".join(words).encode("latin-1")))
    )
    assert all(incident.code.startswith("xid-79") for incident in incidents)


@pytest.mark.parametrize("running", [True, False])
def test_a_fault_from_before_the_start_outlives_restarts_until_it_is_cleared(gpus, agent, kubelet, running):
    def start():
        agent.start("--device-plugin-dir", kubelet.directory)
        becomes(lambda: agent.reason("nvidia.device-plugin"), "serving")
        return eventually(lambda: kubelet.plugins["nvidia.com/gpu"].lists)[0][0].health

    log(gpus, xid(79))
    for _ in range(2):
        agent.stop()
        assert start() == "Unhealthy"
    assert agent.metrics()[f"accelnode_device_faults_total{{address={FIRST},code=xid-79,vendor=nvidia}}"] == 1
    assert "xid-79" in accelnode("top", *agent.common).stdout
    assert "device-fault" in [finding["code"] for finding in report("doctor", *agent.common)["findings"]]

    if not running:
        agent.stop()
    assert accelnode("clear-fault", uuid_of(0), *agent.common).stdout == f"{FIRST}: cleared xid-79\n"
    if not running:
        assert start() == "Healthy"
    becomes(lambda: kubelet.health("nvidia.com/gpu")[uuid_of(0)], "Healthy")
    assert accelnode("clear-fault", "0000:99:00.0", *agent.common).returncode == 2
