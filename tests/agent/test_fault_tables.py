"""Each fault gets the action that its maker prescribes."""

import re
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.config import Config
from agent.decide.faults.ledger import Ledger
from agent.memory import Fault
from agent.state import Sample
from modules.verdict import failed, skipped
from probes.fault_table import rule_for, table_of
from probes.incidents import PCIE_EVENTS, IncidentMatcher
from probes.kernel_log import Record
from probes.readings import Readings
from tests.support.faults import FIRST, SECOND, alarms, healthy, log, sampled, turn, two_gpus, xid
from tests.support.host import PROFILES

ROOT = Path(__file__).parents[2]
MATCHER = IncidentMatcher(PROFILES)
BY_NAME = {profile.name: profile for profile in PROFILES}
HOUR = 4600.0  # after the lines


def numbers(text):
    spans = (word.partition("-") for word in text.split())
    return [number for first, _, last in spans for number in range(int(first), int(last or first) + 1)]


# Written from the catalogue, not from the shipped table.
XIDS = {
    ("reset", "fatal"): "46 48 62 64 74 95 110 119 120 136 140 143 155 156 158 159 171 172",
    ("reboot", "fatal"): "79 151",
    ("inspect", "fatal"): "54",
    (
        "restart-app",
        "count",
    ): "8 11 13 25 31 32 39-41 60 68-72 75-77 80 82-86 88 89 94 96-105 109 126-135 139",
    ("ignore", "count"): "14 37 38 43-45 66 67 93 106-108 121 137 141 152 153 157 160-162",
    ("warn", "observe"): "63 78 92 163-165",
    ("report", "transient"): "1-7 9 10 12 15-24 26-30 33-36 42 47 49-53 55-59 61 65 73 81 87 90 91 111-118 "
    "122-125 138 142",
    ("wait", "transient"): "144-150 154 166-170 173 999",  # the line does not say, or no action is known
}


def nvlink(number, word, process=""):
    return f"NVRM: Xid (PCI:0000:0f:00): {number}, {process}NETIR_LINK_EVT  {word}   XC0 i0 Link 01 (0x2)"


def recovery(action, before="None"):
    return (
        f"NVRM: Xid (PCI:0000:0f:00): 154, GPU recovery action changed from 0x0 ({before}) to 0x1 ({action})"
    )


def sxid(rest):
    return f"nvidia-nvswitch1: SXid (PCI:0000:84:00.0): {rest}"


def mlx5(rest):
    return f"mlx5_core 0000:e1:00.0: {rest}"


def port(rest):
    return f"pcieport 0000:00:01.0: {rest}"


def mlu(number, rest="some text"):
    return f"CNRM: Xid [Card1]: {number}, {rest}"


LINES = [
    *((xid(n), f"xid-{n}", *verdict) for verdict, text in XIDS.items() for n in numbers(text)),
    *((nvlink(n, "Fatal"), f"xid-{n}", "reset", "fatal") for n in range(144, 151)),
    *((nvlink(n, "Nonfatal"), f"xid-{n}", "ignore", "count") for n in range(144, 151)),
    (nvlink(145, "Nonfatal", "pid=1, name=a Fatal b, "), "xid-145", "ignore", "count"),
    (nvlink(145, "Fatal", "pid=1, name=Nonfatal, "), "xid-145", "reset", "fatal"),
    (recovery("GPU Reset Required"), "xid-154", "needs-reset", "fatal"),
    (recovery("Drain and Reset"), "xid-154", "needs-reset", "fatal"),
    (recovery("Node Reboot Required", "GPU Reset Required"), "xid-154", "reboot", "fatal"),
    (recovery("Drain P2P"), "xid-154", "wait", "transient"),
    (recovery("Recover IMEX Domain"), "xid-154", "warn", "observe"),
    (recovery("None", "GPU Reset Required"), "xid-154", "ignore", "count"),
    ("NVRM: GPU 0000:0f:00.0: RmInitAdapter failed! (0x24:0x72:1568)", "init-failed", "wait", "transient"),
    *(
        (line, "fell-off-bus", "reboot", "fatal")
        for line in (
            "NVRM: GPU 0000:29:00.0: GPU has fallen off the bus.",
            "NVRM: GPU at 0000:02:00.0 has fallen off the bus.",
            r"NVRM: The NVIDIA GPU 0000:b3:00.0\x0aNVRM: (PCI ID: 10de:26b5) installed in this system has"
            r"\x0aNVRM: fallen off the bus and is not responding to commands.",
        )
    ),
    (sxid("20034, Fatal, Link 30 LTSSM Fault Up"), "sxid-20034", "reset", "fatal"),
    (sxid("26006, SOE HALTED"), "sxid-26006", "reset", "fatal"),
    *((sxid(f"{n}, Non-fatal, Link 3 stall"), f"sxid-{n}", "reset", "fatal") for n in (11004, 19084)),
    *((sxid(f"{n}, no severity"), f"sxid-{n}", "reset", "fatal") for n in (10003, 22003, 22011)),
    (sxid("10006, PMGR OVERT Threshold reached. Shutting Down"), "sxid-10006", "inspect", "fatal"),
    (sxid("10004, NVSWITCH Temperature 102C | TSENSE WARN Threshold 102C"), "sxid-10004", "warn", "observe"),
    (sxid("10005, NVSWITCH Temperature 90C | TSENSE WARN Threshold 102C"), "sxid-10005", "ignore", "count"),
    (sxid("22013, Non-fatal, Link 57 Minion Link DLREQ interrupt"), "sxid-22013", "ignore", "count"),
    (sxid("12028, Data {0x000001c0, 0x00bd5c8a}"), "sxid-12028", "ignore", "count"),
    (sxid("12028, Severity 0 Engine instance 46 Sub-engine instance 00"), "sxid-12028", "ignore", "count"),
    (sxid("10007, IO failure"), "sxid-10007", "warn", "observe"),
    (mlx5("poll_health:801:(pid 0): device's health compromised - reached"), "nic-stalled", "reset", "fatal"),
    (mlx5("poll_health:803: Fatal error 1 detected"), "nic-failed", "reset", "fatal"),
    ("mlx4_core 0000:e1:00.0: Internal error detected:", "nic-failed", "reset", "fatal"),
    (mlx5("f:1:(pid 9): health recovery failed"), "nic-recovery-failed", "reboot", "fatal"),
    (mlx5("synd 0x7: irisc not responding"), "nic-syndrome", "reset", "fatal"),
    (
        mlx5("Health issue observed, firmware internal error, severity(3) ERROR:"),
        "nic-syndrome",
        "warn",
        "observe",
    ),
    (
        mlx5("Health issue observed, firmware internal error, severity(6) INFO:"),
        "nic-syndrome",
        "ignore",
        "count",
    ),
    (
        mlx5("wait_func:1189:(pid 7): ACCESS_REG(0x805) timeout. Will cause"),
        "nic-timeout",
        "wait",
        "transient",
    ),
    (
        mlx5("0000:e1:00.0:wait_func:790:(pid 3): ALLOC_UAR(0x802) timeout."),
        "nic-timeout",
        "wait",
        "transient",
    ),
    (mlx5("health revovery succeded"), "nic-restarted", "forget", "count"),
    (mlx5("temp_warn:170:(pid 0): High temperature on sensors"), "nic-overheating", "warn", "observe"),
    (mlx5("Detected insufficient power on the PCIe slot (27W)."), "nic-underpowered", "warn", "observe"),
    (
        mlx5("Port module event[error]: module 0, Cable error, Bus stuck"),
        "nic-cable-error",
        "warn",
        "observe",
    ),
    (port("PCIe Bus Error: severity=Correctable, type=Physical Layer"), "aer-corrected", "ignore", "count"),
    (
        port("AER: PCIe Bus Error: severity=Uncorrected (Non-Fatal), type=T"),
        "aer-nonfatal",
        "warn",
        "observe",
    ),
    (port("PCIe Bus Error: severity=Uncorrectable (Fatal), type=T"), "aer-fatal", "reset", "fatal"),
    (port("AER: aer_uncor_severity: 0x00463010"), "aer-uncorrected", "warn", "observe"),
    (port("AER: can't recover (no error_detected callback)"), "aer-unhandled", "warn", "observe"),
    (port("AER: device recovery successful"), "aer-recovered", "warn", "observe"),
    (port("AER: Device recovery failed"), "aer-recovery-failed", "reboot", "fatal"),
    (port("DPC: containment event, status:0x1f01 source:0x0000"), "pcie-contained", "wait", "transient"),
    (port("not ready 65535ms after bus reset; giving up"), "pcie-inaccessible", "reboot", "fatal"),
    (
        port("Unable to change power state from D3cold to D0, device inaccessible"),
        *("pcie-inaccessible", "reboot", "fatal"),
    ),
    (
        port("can't change power state from D3hot to D0 (config space inaccessible)"),
        *("pcie-inaccessible", "reboot", "fatal"),
    ),
    (mlu(3, "DDR chl 2 two bit ecc occured in address:0x10"), "mlu-xid-3", "reset", "fatal"),
    (mlu(3, "DDR chl 2 one bit ecc!"), "mlu-xid-3", "ignore", "count"),
    *(
        (mlu(n), f"mlu-xid-{n}", *verdict)
        for verdict, text in {
            ("reset", "fatal"): "2 8 12 15 28-31",
            ("reboot", "fatal"): "14",
            ("wait", "transient"): "4 7 9 13 16 20 200257",
            ("warn", "observe"): "3 6 10",
            ("restart-app", "count"): "1 5 17",
            ("ignore", "count"): "11 19",
        }.items()
        for n in numbers(text)
    ),
]
CHECKS = {
    "wait": "not-listed not-running check-failed drain-required",
    "reboot": "gpu-lost node-reboot-required",
    "needs-reset": "reset-required",
    "inspect": "row-remap-failed",
    "below-par": "imex-recovery row-remap-pending page-retirement-pending thermal-slowdown power-brake "
    "hardware-slowdown fabric-unhealthy ecc-uncorrected links-down link-degraded port-slow port-errors "
    "port-flapping",
}


def incidents(line):
    return MATCHER.incidents(Record(0, 0.0, line))


@pytest.fixture
def gpus(host):
    return two_gpus(host)


def test_every_row_of_every_table():
    rules, wrong = set(), []
    for line, *expected in LINES:
        (incident,) = incidents(line)
        rules.add(rule := incident.rule)
        if [incident.code, rule.action, rule.severity] != expected:
            wrong.append((line, incident.code, rule.action))
    for action, code in ((action, code) for action, codes in CHECKS.items() for code in codes.split()):
        rules.add(rule := rule_for(None, code))
        wrong += [code] * (rule.action != action)
    assert wrong == []
    assert {rule for name in BY_NAME for rows in table_of(name).values() for rule in rows} - rules == set()


def test_every_code_that_can_arise_has_a_row():
    source = "".join(path.read_text() for path in (ROOT / "probes/vendors").rglob("*.py"))
    assert set(re.findall(r'faults\["([-a-z]+)"\]', source)) <= set(table_of(None))
    for profile in PROFILES:
        events = (each for each in (*PCIE_EVENTS, *profile.health.events) if "number" not in each.pattern)
        assert {code for event in events for code in event.codes} <= set(table_of(profile.name))


@pytest.mark.parametrize(
    "line",
    [
        mlx5("Port module event: module 0, Cable unplugged"),
        mlx5("mlx5_cmd_out_err:838:(pid 1): ACCESS_REG(0x805) op_mod(0x1) failed, status bad resource(0x5)"),
        mlx5("print_health_info:443:(pid 0): ext_synd 0x8a02"),
        port("not ready 1023ms after DPC; waiting"),
        port("AER: enabled with IRQ 25"),
        "NVRM: GPU at PCI:0000:0f:00: GPU-aaaaaaaa-0000-4000-8000-000000000000",
        "CNRM: Xid [N/A]: 2, unknown board type",
        f"NVRM: Xid [7]: segfault at 0 in {xid(79)}",
        f"NVRM:NVRM: Xid [7]: segfault at 0 in {xid(79)}",
        # A process chooses 15 characters of its name, and the name of its file.
        f"traps: {FIRST}: [7] trap invalid opcode in a change power state from a inaccessible[400000+1000]",
        f"a {FIRST}: invoked oom-killer: cpuset=a change power state from a inaccessible {xid(79)}",
    ],
)
def test_everyday_lines_are_no_fault(line):
    assert incidents(line) == []


def test_a_gpu_that_awaits_a_reset_is_still_out_an_hour_later(gpus):
    log(gpus, nvlink(149, "Fatal"), recovery("Drain and Reset"), recovery("GPU Reset Required"))
    assert healthy(gpus, HOUR) == [False, True]
    (finding,) = turn(gpus, HOUR).state.findings
    assert f"accelnode hold nvidia && nvidia-smi --gpu-reset -i {FIRST} &&" in finding.remedy


@pytest.mark.parametrize("words", [("Nonfatal", "Fatal"), ("Fatal", "Nonfatal")])
@pytest.mark.parametrize("together", [True, False])
def test_the_graver_line_of_one_code_decides(gpus, words, together):
    for word in words:
        log(gpus, nvlink(145, word))
        together or turn(gpus)
    fault = turn(gpus, HOUR).state.faults[FIRST]["xid-145"]
    assert (fault.count, fault.line, healthy(gpus, HOUR)) == (2, nvlink(145, "Fatal"), [False, True])


@pytest.mark.parametrize(
    ("lines", "back"),
    [
        ([recovery("Drain P2P"), recovery("None", "Drain P2P")], True),
        ([xid(119), recovery("GPU Reset Required"), recovery("None")], True),
        ([xid(119), recovery("Drain P2P"), recovery("None")], False),
        (
            [
                recovery("GPU Reset Required"),
                recovery("None"),
                xid(62),
                recovery("Drain P2P"),
                recovery("None"),
            ],
            False,
        ),
        ([xid(79), recovery("GPU Reset Required"), recovery("None")], False),
        ([recovery("GPU Reset Required"), recovery("None"), recovery("GPU Reset Required")], False),
    ],
)
def test_the_driver_takes_back_only_what_it_asked_for(gpus, lines, back):
    log(gpus, *lines)
    assert healthy(gpus)[0] is back


def test_a_reset_that_the_library_has_seen_ends_the_faults_that_needed_it(gpus):
    log(gpus, xid(95), recovery("GPU Reset Required"), xid(79, bus="47"))
    needing = {each: Readings(faults={"reset-required": "NVML says so"}) for each in (FIRST, SECOND)}
    assert healthy(gpus, samples=sampled(needing)) == [False, False]
    draining = sampled({FIRST: Readings(faults={"imex-recovery": "NVML says so"})})
    no_library = {"nvidia": Sample(skipped("no-source", ""), {FIRST: Readings()})}
    for unsure in ({}, sampled({FIRST: Readings(checked=False)}), draining, no_library):
        assert healthy(gpus, HOUR, samples=unsure) == [False, False]
    assert healthy(gpus, HOUR, "metrics: {enabled: false}", samples={}) == [False, False]
    after = sampled({FIRST: Readings(), SECOND: Readings()})
    assert healthy(gpus, HOUR, samples=after) == [True, False]


@pytest.mark.parametrize("still_asked", [True, False])
def test_a_reset_mends_only_what_came_before_it(gpus, still_asked):
    needing = sampled({FIRST: Readings(faults={"reset-required": "NVML says so"})})
    turn(gpus, samples=needing)
    log(gpus, xid(143), at=1100)
    if still_asked:
        turn(gpus, 1100.0, samples=needing)
    assert healthy(gpus, 1200.0)[0] is still_asked


def test_observing_only_keeps_a_fatal_fault_in_view(gpus):
    log(gpus, xid(79))
    assert alarms(turn(gpus, HOUR, "health: {observeOnly: true}").state) == [f"warning xid-79 {FIRST}"]
    assert healthy(gpus, HOUR) == [False, True]


def test_a_library_that_never_asked_for_a_reset_ends_nothing(gpus):
    log(gpus, xid(46))
    assert healthy(gpus, HOUR) == [False, True]


@pytest.mark.parametrize(
    ("severities", "line", "expected"),
    [
        ("xid-149: count", nvlink(149, "Fatal"), True),
        ("xid-*: fatal", nvlink(149, "Nonfatal"), False),
        ("xid-*: observe", f"NVRM: GPU {FIRST}: GPU has fallen off the bus.", True),
        ("aer-fatal: observe", port("AER: device recovery failed"), True),
        ("xid-109: fatal", xid(109), False),
        ("xid-46: transient", xid(46), True),
    ],
)
def test_a_users_severity_beats_the_table_and_the_line(gpus, severities, line, expected):
    log(gpus, line)
    assert healthy(gpus, HOUR, f"health: {{severities: {{{severities}}}}}")[0] is expected


def test_what_a_user_calls_fatal_waits_for_that_user(gpus):
    log(gpus, recovery("GPU Reset Required"), recovery("None"))
    assert healthy(gpus, HOUR, "health: {severities: {xid-154: fatal}}") == [False, True]


def test_a_fault_that_the_first_release_stored_is_judged_by_its_line():
    stored = {
        "xid-154": Fault(1, 5.0, recovery("Node Reboot Required"), True),
        "xid-8": Fault(1, 5.0, "", True),
    }
    active = Ledger(stored, BY_NAME["nvidia"], Config()).active
    assert [(each.code, each.severity) for each in active] == [("xid-154", "fatal"), ("xid-8", "count")]


def test_an_unknown_code_is_reported_with_its_text(gpus):
    log(gpus, "NVRM: Xid (PCI:0000:0f:00): 987, something new")
    (finding,) = turn(gpus).state.findings
    assert (finding.fault, finding.evidence.endswith("987, something new")) == ("xid-987", True)


@pytest.mark.parametrize(
    ("line", "codes"),
    [
        (f"NVRM: Xid (PCI:0000:47{xid(79)}", ["xid-79"]),
        *((xid(13)[:length] + xid(79), ["xid-79"]) for length in (1, 8, 15, 16, 22)),
        (f"{xid(13)}NVRM: GPU {FIRST}: GPU has fallen off the bus.", ["xid-13", "fell-off-bus"]),
        (mlx5("Link up") + mlx5("device's health compromised"), ["nic-stalled"]),
        (xid(13)[:40] + mlx5("device's health compromised"), ["xid-13", "nic-stalled"]),
        (mlx5("Link u") + xid(79), ["xid-79"]),
        (mlx5("Link u") + port("AER: device recovery failed"), ["aer-recovery-failed"]),
        (port("AER: device recovery successful") + xid(79), ["aer-recovered", "xid-79"]),
    ],
)
def test_a_line_that_was_cut_hides_none_that_follows_it(line, codes):
    assert [incident.code for incident in incidents(line)] == codes


def test_lines_that_have_run_together_both_count(gpus):
    log(gpus, f"{nvlink(145, 'Nonfatal')[:60]}{nvlink(149, 'Fatal').replace(':0f:', ':47:')}")
    assert alarms(turn(gpus).state) == [f"error xid-149 {SECOND}"]


@given(st.sampled_from([line for line, *_ in LINES]), st.integers(0, 120), st.text(max_size=20))
def test_a_damaged_line_hides_no_other(line, length, noise):
    ledger = Ledger({}, BY_NAME["nvidia"], Config())
    for incident in (*incidents(line[:length] + noise), *incidents(xid(79))):
        ledger.log(incident)
    assert ("xid-79", "fatal") in [(each.code, each.severity) for each in ledger.active]


@given(*[st.sampled_from([line for line, *_ in LINES])] * 2)
def test_any_two_lines_that_have_run_together_both_count(first, second):
    def seen(line):
        return [(each.address, each.code, each.rule) for each in incidents(line)]

    assert seen(f"{first} {second}") == seen(first) + seen(second)


@pytest.mark.parametrize(("reason", "other"), [("calls-failed", "ok"), ("library-hung", "unknown")])
def test_a_check_that_fails_to_answer_is_never_health(gpus, reason, other):
    devices = sampled({FIRST: Readings(checked=False), SECOND: Readings(checked=other == "ok")})[
        "nvidia"
    ].devices
    state = turn(gpus, samples={"nvidia": Sample(failed(reason, "", ""), devices)}).state
    assert [state.health_of(each) for each in state.vendors[0].devices] == ["unknown", other]
    assert (state.components["nvidia.health"].state, state.condition.reason) == ("waiting", "unknown")
    assert (state.offers["nvidia"].healthy, alarms(state)) == (2, [f"error {reason} None"])
    restarted = turn(gpus, samples={})
    assert (restarted.state.condition.reason, restarted.changes) == ("unknown", ())
    assert turn(gpus, samples=sampled({FIRST: Readings(), SECOND: Readings()})).state.condition.done
