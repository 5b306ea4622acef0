"""The series whose value is a fault's number: which faults it shows, and the labels that describe one."""

from __future__ import annotations

from collections.abc import Mapping

from agent.metrics.readings import Measured
from agent.persistence.memory import Fault
from probes.fault_table import Action, rule_for
from probes.vendors.exporter import Exporter

# For a row of the fault table that has no `meaning`.
_BY_ACTION: Mapping[Action, str] = {
    "forget": "harmless",
    "ignore": "harmless to the card",
    "restart-app": "an application has failed and needs a restart",
    "below-par": "the card works below par",
    "warn": "a warning about the card",
    "wait": "a fault that may pass",
    "report": "a fault to report to the maker",
    "reset": "the card needs a reset",
    "needs-reset": "the card needs a reset",
    "reboot": "the node needs a reboot",
    "inspect": "the hardware needs an inspection",
}


def faults_of(device: Measured, exporter: Exporter, faults: Mapping[str, Fault]) -> Mapping[str, Fault]:
    """The card's faults, less the application-level ones that the log attributes to another instance."""
    instance, pattern = device.instance, exporter.instance_in_log
    if instance is None or pattern is None:
        return faults

    def is_elsewhere(code: str, line: str) -> bool:
        named = pattern.search(line)
        if named is None or int(named[1]) == instance.number:
            return False
        return rule_for(device.vendor.name, code, line).severity == "count"

    return {code: fault for code, fault in faults.items() if not is_elsewhere(code, fault.line)}


def fault_labels(vendor: str, name: str, number: int, faults: Mapping[str, Fault]) -> dict[str, str]:
    message = "no error"
    if fault := faults.get(code := f"{name}-{number}"):
        rule = rule_for(vendor, code, fault.line)
        message = rule.meaning or _BY_ACTION[rule.action]
    return {"err_code": str(number), "err_msg": message}
