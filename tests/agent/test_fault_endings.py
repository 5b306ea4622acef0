"""A fault ends only on evidence that its cause is gone."""

import pytest

from agent.state import Sample
from modules.verdict import failed, skipped
from probes.readings import Readings
from tests.support.fault_lines import nvlink, recovery
from tests.support.faults import FIRST, HOUR, SECOND, alarms, cycle, healthy, log, sampled, xid


def test_a_gpu_that_awaits_a_reset_is_still_out_an_hour_later(gpus):
    log(gpus, nvlink(149, "Fatal"), recovery("Drain and Reset"), recovery("GPU Reset Required"))
    assert healthy(gpus, HOUR) == [False, True]
    (finding,) = cycle(gpus, HOUR).state.findings
    assert f"accelnode hold nvidia && nvidia-smi --gpu-reset -i {FIRST} &&" in finding.remedy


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
def test_recovery_action_none_clears_only_the_faults_of_the_earlier_action(gpus, lines, back):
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
def test_a_reset_fixes_only_the_faults_that_came_before_it(gpus, still_asked):
    needing = sampled({FIRST: Readings(faults={"reset-required": "NVML says so"})})
    cycle(gpus, samples=needing)
    log(gpus, xid(143), at=1100)
    if still_asked:
        cycle(gpus, 1100.0, samples=needing)
    assert healthy(gpus, 1200.0)[0] is still_asked


def test_observing_only_keeps_a_fatal_fault_in_view(gpus):
    log(gpus, xid(79))
    assert alarms(cycle(gpus, HOUR, "health: {observeOnly: true}").state) == [f"warning xid-79 {FIRST}"]
    assert healthy(gpus, HOUR) == [False, True]


def test_a_library_that_never_asked_for_a_reset_ends_nothing(gpus):
    log(gpus, xid(46))
    assert healthy(gpus, HOUR) == [False, True]


def test_a_fault_configured_as_fatal_is_not_cleared_by_the_driver(gpus):
    log(gpus, recovery("GPU Reset Required"), recovery("None"))
    assert healthy(gpus, HOUR, "health: {severities: {xid-154: fatal}}") == [False, True]


@pytest.mark.parametrize(("reason", "other"), [("calls-failed", "ok"), ("library-hung", "unknown")])
def test_a_health_check_that_fails_to_answer_leaves_health_unknown(gpus, reason, other):
    devices = sampled({FIRST: Readings(checked=False), SECOND: Readings(checked=other == "ok")})[
        "nvidia"
    ].devices
    state = cycle(gpus, samples={"nvidia": Sample(failed(reason, "", ""), devices)}).state
    assert [state.health_of(each) for each in state.vendors[0].devices] == ["unknown", other]
    assert (state.components["nvidia.health"].state, state.condition.reason) == ("waiting", "unknown")
    assert (state.offers["nvidia"].healthy, alarms(state)) == (2, [f"error {reason} None"])
    restarted = cycle(gpus, samples={})
    assert (restarted.state.condition.reason, restarted.changes) == ("unknown", ())
    assert cycle(gpus, samples=sampled({FIRST: Readings(), SECOND: Readings()})).state.condition.done
