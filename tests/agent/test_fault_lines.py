"""An ordinary, truncated or merged kernel log line neither creates a false fault nor hides a real one."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.configuration.schema import Config
from agent.decide.faults.ledger import Ledger
from tests.support.fault_lines import BY_NAME, LINES, incidents, mlx5, nvlink, port
from tests.support.faults import FIRST, SECOND, alarms, cycle, log, xid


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
        # A process can imitate a fault line through its 15-character name and the name of its file.
        f"traps: {FIRST}: [7] trap invalid opcode in a change power state from a inaccessible[400000+1000]",
        f"a {FIRST}: invoked oom-killer: cpuset=a change power state from a inaccessible {xid(79)}",
    ],
)
def test_everyday_lines_are_no_fault(line):
    assert incidents(line) == []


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
    assert alarms(cycle(gpus).state) == [f"error xid-149 {SECOND}"]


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
