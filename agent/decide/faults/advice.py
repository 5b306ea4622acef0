"""What a fault is called in a report, and what fixes it."""

from __future__ import annotations

from collections.abc import Sequence

from agent.configuration.schema import Config
from agent.decide.faults.ledger import Active
from agent.state import Finding
from modules.verdict import Verdict
from probes.facts import Device
from probes.fault_table import RESETS
from probes.profile import Profile
from probes.readings import NOT_LISTED

_MORE_LINES = 3
_RESET = "Drain the node and reboot it. After any other reset, run `accelnode clear-fault {address}`."
_COOLING = "Check the fans, the heat sink and the inlet temperature."
_POWER = "Check the power supplies and their cables, and read the BMC's log: `ipmitool sel list`."
_CABLE = "Reseat or replace the cable or the transceiver, and check the switch's port."
_RESEAT = "Reseat the card or riser, and check the slot's speed and bifurcation in the firmware setup."
# Keyed by fault code or by action. A profile's own remedies take precedence.
_REMEDIES = {
    "reset": _RESET,
    "reset-switch": _RESET,
    "reboot": "Drain the node and reboot it. If it comes again, have the card checked.",
    "inspect": "Drain the node, and have the card checked. Then reboot.",
    "warn": "Nothing was withdrawn for it. health.severities can change that.",
    "below-par": "It still works. Reboot when the node is idle; if this stays, have the card checked.",
    "thermal-slowdown": _COOLING,
    "power-brake": _POWER,
    "hardware-slowdown": f"{_COOLING} {_POWER}",
    "link-degraded": _RESEAT,
    "port-slow": _CABLE,
    "port-errors": _CABLE,
    "port-flapping": _CABLE,
}
# The action for a fault whose severity has been overridden.
_ACTIONS = {"fatal": "reset", "transient": "wait", "observe": "warn"}


def _remedy(device: Device, each: Active, profile: Profile, config: Config, *, stuck: bool = False) -> str:
    """The remedy for a fault. A `stuck` card cannot be opened, so it will not recover without a reset."""
    as_tabled = each.severity == each.rule.severity and not stuck
    action = "reset" if stuck else each.rule.action if as_tabled else _ACTIONS[each.severity]
    if action in RESETS:
        action = "reset-switch" if device.role == "switch" else "reset"
    known = _REMEDIES | profile.health.remedies
    text = known.get(each.code) or known.get(action, "")
    if each.severity == "transient" and not stuck:
        text = f"It returns after {config.health.quiet_seconds:g} quiet seconds and a passing check. {text}"
    return text.format(address=device.address).strip()


def withdrawal(device: Device, serious: Sequence[Active], profile: Profile, config: Config) -> Verdict:
    """The verdict on a card that its `serious` faults withdraw, worded after the most severe."""
    worst = serious[0]
    unlisted = [each.fault.line for each in serious if each.code == NOT_LISTED and each.fault.ongoing]
    stuck = bool(unlisted) and worst.severity != "fatal"
    if stuck:
        worst = next((each for each in serious if each.code != NOT_LISTED), worst)
    what = "cannot be opened" if stuck else f"has a {worst.severity} fault"
    meaning = f": {worst.rule.meaning}" if worst.rule.meaning else ""
    # Listing the other fatal faults makes each new one change the verdict, and so cause an Event.
    others = [each for each in serious[1:] if each.severity == "fatal"]
    also = f" (also {', '.join(each.code for each in others)})" if others else ""
    return Verdict(
        "failed",
        "device-fault",
        f"{device.address} {what}, {worst.code}{meaning}{also}",
        _remedy(device, worst, profile, config, stuck=stuck),
        tuple(
            dict.fromkeys((worst.fault.line, *unlisted, *(each.fault.line for each in others[:_MORE_LINES])))
        ),
    )


def warning(device: Device, each: Active, profile: Profile, config: Config) -> Finding:
    address, remedy = str(device.address), _remedy(device, each, profile, config)
    if each.rule.action == "below-par":
        return Finding(each.code, "warning", address, each.fault.line, remedy, address, each.code)
    evidence = f"{each.code}: {each.fault.line}"
    return Finding("fault-observed", "warning", address, evidence, remedy, address, each.code)
