"""What is wrong, on what evidence, and how to fix it. A cause gives one finding, and its effects none."""

from __future__ import annotations

from typing import get_args

from msgspec.structs import replace

from agent.decide.acceptance import results
from agent.decide.diagnosis import containers, drivers, opt_in, paths, peermem, ports, resources, settings
from agent.decide.diagnosis.case import Case
from agent.state import Diagnosis, Severity


def diagnose(case: Case) -> Diagnosis:
    verdicts, ways = tuple(resources.verdicts(case)), tuple(paths.verdicts(case))
    serving = (*resources.findings(case, verdicts), *containers.findings(case))
    found = (
        *drivers.findings(case),
        *serving,
        *peermem.findings(case),
        *paths.findings(case),
        *ports.findings(case),
        *opt_in.findings(case),
        *results.findings(case.exercised, case.memory.boot.check_error),
    )
    if case.config.expect.vendors or case.config.expect.kernel:
        from agent.decide.diagnosis import expected  # an agent without `expect` does not pay for it

        found += tuple(expected.findings(case, ways, found))
    found += tuple(settings.findings(case, {(each.code, each.subject) for each in found}))
    addresses = {str(device.address) for device in case.facts.devices}.union(*case.missing.values())
    named = (replace(each, device=each.subject) if each.subject in addresses else each for each in found)
    findings = sorted(dict.fromkeys(named), key=lambda finding: get_args(Severity).index(finding.severity))
    of_serving = frozenset(each.code for each in serving)
    return Diagnosis(case.topology, verdicts, ways, tuple(findings), of_serving, case.exercised)
