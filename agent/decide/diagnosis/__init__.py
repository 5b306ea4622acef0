"""What is wrong, on what evidence, and how to fix it. Only causes get findings, not their effects."""

from __future__ import annotations

from typing import get_args

from msgspec.structs import replace

from agent.decide.acceptance import results
from agent.decide.diagnosis import containers, drivers, opt_in, paths, peermem, ports, resources, settings
from agent.decide.diagnosis.context import Context
from agent.state import Diagnosis, Severity


def diagnose_node(context: Context) -> Diagnosis:
    verdicts, ways = tuple(resources.judge(context)), tuple(paths.judge(context))
    serving = (*resources.diagnose(context, verdicts), *containers.diagnose(context))
    found = (
        *drivers.diagnose(context),
        *serving,
        *peermem.diagnose(context),
        *paths.diagnose(context),
        *ports.diagnose(context),
        *opt_in.diagnose(context),
        *results.findings(context.exercised, context.memory.boot.check_error),
    )
    if context.config.expect.vendors or context.config.expect.kernel:
        from agent.decide.diagnosis import expected  # imported late, as most agents have no `expect`

        found += tuple(expected.diagnose(context, ways, found))
    found += tuple(settings.diagnose(context, {(each.code, each.subject) for each in found}))
    addresses = {str(device.address) for device in context.facts.devices}.union(*context.missing.values())
    named = (replace(each, device=each.subject) if each.subject in addresses else each for each in found)
    findings = sorted(dict.fromkeys(named), key=lambda finding: get_args(Severity).index(finding.severity))
    of_serving = frozenset(each.code for each in serving)
    return Diagnosis(context.topology, verdicts, ways, tuple(findings), of_serving, context.exercised)
