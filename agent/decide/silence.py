"""What follows when a card, a driver or another part of a scan does not answer."""

from __future__ import annotations

from collections.abc import Iterator, Sequence, Set

from msgspec.structs import replace

from agent.decide.labels import is_wait_flag, vendor_of
from agent.persistence.memory import Memory
from agent.state import OWN_FAMILY, Finding, Labels, Severity, VendorState
from modules.reasons import Reason
from modules.verdict import Verdict, waiting
from probes.facts import ESSENTIAL_PARTS, Device, HostFacts, VendorFacts
from probes.profile import Profile
from probes.slow_reads import Silence

NOT_ANSWERING: Reason = "not-answering"
# Seconds before a silent card is withdrawn, as new pods would hang in its driver. A driver probe or a busy
# lock ends sooner.
_PATIENCE = 5.0
_REMEDY = "It is offered again once it answers. It may be in a reset or unbind: read dmesg for hung tasks."
_FAILURE_REMEDY = "It is read again every few seconds. Run as root, and read dmesg for the cause."


def _is_overdue(silence: Silence) -> bool:
    return not silence.answered or silence.seconds >= _PATIENCE


def _describe(subject: object, silence: Silence) -> str:
    how = f"fails ({silence.failure})" if silence.failure else "blocks"
    return f"{subject} does not answer" + (f": reading {silence.file} {how}" if silence.file else "")


def _remedy(silence: Silence, if_blocked: str = _REMEDY) -> str:
    return _FAILURE_REMEDY if silence.failure else if_blocked


def silent_card(facts: HostFacts, device: Device, verdict: Verdict) -> Verdict:
    """Replaces `verdict` with `not-answering` if reads of a bound card are overdue.

    A problem found in older facts is kept. If the card was never read, only its driver binding is trusted.
    """
    silence = facts.silent_cards.get(str(device.address))
    if silence is None or not _is_overdue(silence) or not device.managed or not device.function.driver:
        return verdict
    if silence.answered and verdict.state != "ready":
        return verdict
    return waiting("not-answering", _describe(device.address, silence), _remedy(silence))


def silent_driver(vendor: VendorFacts) -> Verdict | None:
    if vendor.silence is None or vendor.silence.answered:
        return None
    message = _describe(f"the {vendor.name} driver", vendor.silence)
    return waiting("not-answering", message, _remedy(vendor.silence))


def is_current(facts: HostFacts, vendor: VendorFacts) -> bool:
    """Whether the vendor's facts are fresh. If not, nothing is loaded and no module removal is counted."""
    if vendor.silence or not facts.silent_parts.keys().isdisjoint(ESSENTIAL_PARTS):
        return False
    # A card without a driver may be reserved for a virtual machine by the very file that does not answer.
    unread = {address for address, silence in facts.silent_cards.items() if not silence.answered}
    doubtful = [not card.function.driver and str(card.address) in unread for card in vendor.cards]
    return not doubtful or not all(doubtful)


def is_unread(facts: HostFacts, vendor: VendorFacts) -> bool:
    """Whether nothing has been read of the vendor's driver yet, so that its published outputs must stay."""
    silences = vendor.silence, *map(facts.silent_parts.get, ESSENTIAL_PARTS)
    return any(silence and not silence.answered for silence in silences)


def unidentified_cards(facts: HostFacts, memory: Memory) -> dict[str, list[str]]:
    """By vendor: cards seen in this boot that are still on the bus, but whose PCI ids cannot be read."""
    found: dict[str, list[str]] = {}
    for address in sorted(memory.boot.seen.intersection(facts.unreadable, memory.cards)):
        found.setdefault(memory.cards[address].vendor, []).append(address)
    return found


def with_unread_labels(
    wanted: Labels, facts: HostFacts, memory: Memory, profiles: Sequence[Profile], vendors: Set[str]
) -> dict[str, dict[str, str]]:
    """Keeps the published labels of the unread `vendors`, and the host's labels while a read is missing.

    A wait flag that is in `wanted` still takes its new value.
    """
    labels = {family: dict(keys) for family, keys in wanted.items()}
    silences = *facts.silent_cards.values(), *facts.silent_parts.values()
    if not vendors and all(silence.answered for silence in silences):
        return labels
    for family, keys in memory.boot.labels.items():
        for key, value in keys.items():
            vendor, lost = vendor_of(key, profiles), key not in wanted.get(family, ())
            theirs = vendor in vendors or (vendors and vendor is None and family == OWN_FAMILY)
            if (theirs and not is_wait_flag(key)) or (lost and vendor in (None, *vendors)):
                labels.setdefault(family, {})[key] = value
    return labels


def judge_silence(facts: HostFacts, state: VendorState, unidentified: Sequence[str]) -> VendorState:
    """Makes health unknown for cards that do not answer, and makes `health` wait for them or their driver."""
    silent = [each for each in state.devices if each.verdict.reason == NOT_ANSWERING]
    parts = {name: facts.silent_parts.get(name) for name in ESSENTIAL_PARTS}
    parts |= {f"the {v.name} driver": v.silence for v in facts.vendors if v.name == state.name}
    messages = [
        *(each.verdict.message for each in silent),
        *(f"{address} cannot be read" for address in unidentified),
        *(_describe(name, silence) for name, silence in parts.items() if silence and _is_overdue(silence)),
    ]
    health = state.components.get("health")
    if not messages or (state.devices and health is None):
        return state
    if health is None or health.done:
        health = waiting("not-answering", "; ".join(dict.fromkeys(messages)), _REMEDY)
    devices = (
        replace(each, healthy=None) if each in silent and each.healthy else each for each in state.devices
    )
    return replace(state, devices=tuple(devices), components={**state.components, "health": health})


def findings(facts: HostFacts) -> Iterator[Finding]:
    for address, silence in facts.silent_cards.items():
        severity: Severity = "error" if _is_overdue(silence) else "warning"
        yield Finding("card-not-answering", severity, address, _describe(address, silence), _remedy(silence))
    drivers = {vendor.name: vendor.silence for vendor in facts.vendors if vendor.silence}
    for name, silence in {**facts.silent_parts, **drivers}.items():
        yield Finding(
            "scan-not-answering",
            "error" if not silence.answered and name in (*ESSENTIAL_PARTS, *drivers) else "warning",
            name,
            _describe(name, silence) + ("; its last answer is in use" if silence.answered else ""),
            _remedy(
                silence, "Read dmesg for hung tasks, and look for a network mount that has stopped answering."
            ),
        )
