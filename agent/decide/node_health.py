"""The node's health in one word, and the findings behind it.

A start, a hold and a reload all take drivers away for a while, which says nothing about the node. So each
vendor keeps its last findings until it has settled. Only a card's fault or absence counts at any time.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from agent.decide.diagnosis.context import Context
from agent.decide.grace import Grace
from agent.decide.silence import NOT_ANSWERING
from agent.fleet.summary import NodeHealth, Trouble, rank, worst
from agent.state import Diagnosis, Finding, VendorState
from modules.reasons import Reason
from modules.verdict import Verdict
from probes.utf8 import cut_to_bytes

_HOST = ""  # the vendor key of findings that concern no vendor
_CERTAIN = ("card-missing", "expected-card-missing", "device-fault")
_PATIENCE = 300.0  # seconds for a driver to come up, as when its firmware starts
_INSTALLER_PATIENCE = 1800.0  # it may have to compile the driver
_INTERRUPTED: tuple[Reason, ...] = ("held", "reloading", "repartitioning", "installer-at-work")
_MOST_TROUBLES = 16  # of one vendor
_SUBJECT_BYTES, _MESSAGE_BYTES = 100, 200

Troubles = dict[str, tuple[Trouble, ...]]  # by vendor; one that has had no verdict yet is absent


def judge_node(
    context: Context, vendors: Sequence[VendorState], diagnosis: Diagnosis, grace: Grace
) -> tuple[NodeHealth | None, tuple[Trouble, ...], Troubles]:
    """Returns the health (None before the first verdict), its findings, and the findings to remember."""
    before = context.memory.boot.troubles
    unsettled = {vendor.name for vendor in vendors if _is_unsettled(context, vendor, grace)}
    if not context.facts.bus_readable:
        unsettled |= {*before, _HOST}
    if unsettled or any(map(_is_registering, vendors)):
        unsettled.add(_HOST)
    certain: list[Trouble] = []
    current: dict[str, list[Trouble]] = {_HOST: [], **{vendor.name: [] for vendor in vendors}}
    for name, trouble in _troubles(context, vendors, diagnosis):
        (certain if trouble.code in _CERTAIN else current[name]).append(trouble)
    for name in (v.name for v in vendors if _is_partly_seen(v) and v.name not in unsettled):
        # Add new findings, but keep the earlier ones: a partial view cannot show that they have ended.
        own = [each for each in current[name] if each.code not in _INTERRUPTED or each.subject == name]
        current[name] = [*before.get(name, ()), *own]
    kept = {name: _worst_first(some) for name, some in current.items() if name not in unsettled}
    kept |= {name: before[name] for name in unsettled if name in before}
    troubles = _worst_first([*certain, *(trouble for name in sorted(kept) for trouble in kept[name])])
    health = worst(trouble.health for trouble in troubles)
    return None if health == "ok" and _HOST not in kept else health, troubles, kept


def _worst_first(troubles: Sequence[Trouble]) -> tuple[Trouble, ...]:
    ordered = sorted(dict.fromkeys(troubles), key=lambda each: (rank(each.health), each.severity != "error"))
    return tuple(ordered[:_MOST_TROUBLES])


def _is_unsettled(context: Context, vendor: VendorState, grace: Grace) -> bool:
    reload, parts = context.memory.reload, vendor.components
    driver = parts.get("driver")
    if reload and reload.vendor == vendor.name and reload.step != "turn":
        return not reload.stranded
    if context.shutting_down:
        return True
    if driver and vendor.name in context.policy.holds:
        # A working driver gets its first verdict even on hold, when its library is closed.
        return vendor.name in context.memory.boot.troubles or not driver.done
    if driver and driver.reason == "installer-at-work":
        return grace.holds(f"{vendor.name} is installed", _INSTALLER_PATIENCE)
    if (driver and driver.state == "failed") or any(part.reason == NOT_ANSWERING for part in parts.values()):
        return False
    coming_up = any(not part.because(*_INTERRUPTED) for part in _waiting(vendor))
    return coming_up and grace.holds(f"{vendor.name} settles", _PATIENCE)


def _is_partly_seen(vendor: VendorState) -> bool:
    """Whether the vendor's library has yet to answer, or its peer memory is gone with the RDMA stack."""
    return any(part.because("starting", *_INTERRUPTED) for part in _waiting(vendor))


def _waiting(vendor: VendorState) -> Iterator[Verdict]:
    for name in ("driver", "peermem", "fabric", "health", "metrics"):
        if (part := vendor.components.get(name)) and part.state == "waiting" and part.reason != "unknown":
            yield part


def _is_registering(vendor: VendorState) -> bool:
    return any(verdict.reason == "registering" for verdict in vendor.resources.values())


def _troubles(
    context: Context, vendors: Sequence[VendorState], diagnosis: Diagnosis
) -> Iterator[tuple[str, Trouble]]:
    """Yields each warning or error as a `Trouble`, with the name of its vendor."""
    alarms = [finding for finding in diagnosis.findings if finding.severity != "info"]
    owners = _owners(context, vendors) if alarms else {}
    broken = {vendor.name: _broken_driver(context, vendor) for vendor in vendors}
    told = set()
    for finding in alarms:
        name = owners.get(finding.device or finding.subject, _HOST)
        driver = broken.get(name)
        if driver and driver.reason == finding.code:
            told.add(name)
            yield name, _trouble("failed", finding)
        else:
            yield name, _trouble(effect_of(finding, diagnosis), finding)
    for name, driver in broken.items():
        if driver and name not in told:
            yield name, _trouble("failed", Finding(driver.reason, "error", name, driver.message, ""))


def _owners(context: Context, vendors: Sequence[VendorState]) -> Mapping[str, str]:
    """The vendor of each subject that a finding may have."""
    owners = {vendor.name: vendor.name for vendor in vendors}
    owners |= {module.name: vendor.name for vendor in context.facts.vendors for module in vendor.all_modules}
    return owners | {str(device.address): device.vendor for device in context.facts.devices}


def _broken_driver(context: Context, vendor: VendorState) -> Verdict | None:
    """The failed verdict of the driver, its fabric or a stranded reload. A switched GPU needs its fabric."""
    reload = context.memory.reload
    names = ["driver", "fabric"] + ["reload"] * bool(reload and reload.stranded)
    parts = (part for name, part in vendor.components.items() if name in names)
    return next((part for part in parts if part.state == "failed"), None)


def effect_of(finding: Finding, diagnosis: Diagnosis) -> NodeHealth:
    if finding.severity == "info":
        return "ok"
    if finding.code in _CERTAIN or (finding.code, finding.subject) == ("check-failed", finding.device):
        return "failed"
    if finding.fault or finding.code in ("rdma-port-down", "check-slow"):
        return "degraded"
    return "degraded" if finding.severity == "error" and finding.code not in diagnosis.of_serving else "ok"


def _trouble(health: NodeHealth, finding: Finding) -> Trouble:
    message = cut_to_bytes(finding.headline, _MESSAGE_BYTES)
    subject = cut_to_bytes(finding.subject, _SUBJECT_BYTES)
    return Trouble(health, finding.severity, finding.code, subject, message)
