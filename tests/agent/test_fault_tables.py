"""Each fault gets the action that its maker prescribes."""

import re
from pathlib import Path

import pytest

from agent.configuration.schema import Config
from agent.decide.faults.ledger import Ledger
from agent.persistence.memory import Fault
from probes.fault_table import rule_for, table_of
from probes.incidents import PCIE_EVENTS
from tests.support.fault_lines import BY_NAME, LINES, incidents, nvlink, port, recovery
from tests.support.faults import FIRST, HOUR, cycle, healthy, log, xid
from tests.support.host import PROFILES

ROOT = Path(__file__).parents[2]
# Tested in tests/vendors, since some of their faults come from readings.
HAVE_OWN_TESTS = {"amd", "ascend", "gaudi"}
CHECKS = {
    "wait": "not-listed not-running check-failed drain-required",
    "reboot": "gpu-lost node-reboot-required",
    "needs-reset": "reset-required",
    "inspect": "row-remap-failed",
    "below-par": "imex-recovery row-remap-pending page-retirement-pending thermal-slowdown power-brake "
    "hardware-slowdown fabric-unhealthy ecc-uncorrected links-down link-degraded port-slow port-errors "
    "port-flapping",
}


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
    tables = (table_of(name) for name in BY_NAME.keys() - HAVE_OWN_TESTS)
    assert {rule for table in tables for rows in table.values() for rule in rows} - rules == set()


def test_every_code_that_can_arise_has_a_row():
    for profile in PROFILES:
        source = "".join(path.read_text() for path in (ROOT / "probes/vendors" / profile.name).glob("*.py"))
        assert set(re.findall(r'faults\["([-a-z]+)"\]', source)) <= set(table_of(profile.name))
        events = (each for each in (*PCIE_EVENTS, *profile.health.events) if "number" not in each.pattern)
        assert {code for event in events for code in event.codes} <= set(table_of(profile.name))


@pytest.mark.parametrize("words", [("Nonfatal", "Fatal"), ("Fatal", "Nonfatal")])
@pytest.mark.parametrize("together", [True, False])
def test_the_graver_line_of_one_code_decides(gpus, words, together):
    for word in words:
        log(gpus, nvlink(145, word))
        together or cycle(gpus)
    fault = cycle(gpus, HOUR).state.faults[FIRST]["xid-145"]
    assert (fault.count, fault.line, healthy(gpus, HOUR)) == (2, nvlink(145, "Fatal"), [False, True])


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


def test_a_fault_that_the_first_release_stored_is_judged_by_its_line():
    stored = {
        "xid-154": Fault(1, 5.0, recovery("Node Reboot Required"), True),
        "xid-8": Fault(1, 5.0, "", True),
    }
    active = Ledger(stored, BY_NAME["nvidia"], Config()).active
    assert [(each.code, each.severity) for each in active] == [("xid-154", "fatal"), ("xid-8", "count")]


def test_an_unknown_code_is_reported_with_its_text(gpus):
    log(gpus, "NVRM: Xid (PCI:0000:0f:00): 987, something new")
    (finding,) = cycle(gpus).state.findings
    assert (finding.fault, finding.evidence.endswith("987, something new")) == ("xid-987", True)
