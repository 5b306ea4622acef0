"""Compares a node's inventory with the `expect` section of the configuration."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from msgspec.structs import replace

from agent.configuration.expect import Expect, ExpectedCards, ExpectedVendor
from agent.decide.acceptance.inventory import NO_NIC, Inventory, SeenCard, SeenVendor
from agent.decide.offers import is_model
from agent.persistence.memory import Check
from probes.topology import Distance

CODES = "expected-card-missing", "not-as-expected"
_COUNT = "cards"
_OR_EXPECT = "or correct `expect`."


class _Property(NamedTuple):
    test: str
    meets: Callable[[Any, Any], bool]  # takes the observed value, then the expected one
    show: Callable[[Any], str]
    remedy: str
    if_unknown: str


def _has_ports(seen: Sequence[float], expected: Sequence[float]) -> bool:
    return all(
        ours >= theirs for ours, theirs in zip_longest(seen, sorted(expected, reverse=True), fillvalue=0)
    )


_BY_LIBRARY = "the vendor's library has not said; `check --passive` has that from a running agent"
_PROPERTIES = {
    "width": _Property(
        "link-width",
        lambda seen, expected: seen >= expected,
        "x{}".format,
        "Reseat the card, and check its riser and the slot's bifurcation.",
        "sysfs does not show its link",
    ),
    "ports": _Property(
        "ports",
        _has_ports,
        lambda rates: " and ".join(f"{rate:g} Gb/s" for rate in rates) or "no port up",
        "Check the cable, the transceiver and the switch's port.",
        "its driver does not show its ports' rates",
    ),
    "links": _Property(
        "links",
        lambda seen, expected: seen >= expected,
        "{} up".format,
        "Reset the card, and check its bridge or its baseboard.",
        _BY_LIBRARY,
    ),
    "pair": _Property(
        "pair",
        lambda seen, expected: seen != NO_NIC and Distance[seen] <= Distance[expected],
        lambda distance: "no NIC" if distance == NO_NIC else f"a NIC at {distance}",
        "Look for a NIC that is missing, disabled or in the wrong slot: `accelnode topo`.",
        "it is no accelerator",
    ),
    "firmware": _Property("firmware", is_model, str, f"Update its firmware, {_OR_EXPECT}", _BY_LIBRARY),
}
_KERNEL = _Property("kernel", is_model, str, f"Boot that kernel, {_OR_EXPECT}", "its release cannot be read")
_DRIVER = _Property(
    "driver-version", is_model, str, f"Install that driver, {_OR_EXPECT}", "no loaded module has a version"
)
_ROUTE = _Property(
    "gpudirect",
    lambda seen, expected: expected in (seen, "none"),
    str,
    "`accelnode doctor` says what stands in the way.",
    "`accelnode doctor` has no verdict on it now",
)


def compare(expect: Expect, inventory: Inventory) -> Iterator[Check]:
    yield from _judge(_KERNEL, "host", inventory.kernel, expect.kernel)
    for wanted in expect.vendors:
        if wanted.name in inventory.left_alone:
            yield Check(_COUNT, wanted.name, "skipped", evidence="the vendor is disabled or opted out")
        elif inventory.vendors is None:
            yield Check(_COUNT, wanted.name, "unknown", evidence="the PCI bus cannot be read")
        else:
            absent = SeenVendor(wanted.name, None, None, ())
            yield from _vendor(wanted, next((v for v in inventory.vendors if v.name == wanted.name), absent))
    named = {wanted.name for wanted in expect.vendors}
    for seen in (each for each in inventory.vendors or () if named and each.cards and each.name not in named):
        yield Check(_COUNT, seen.name, "skipped", evidence="`expect` does not name this vendor")


def _vendor(wanted: ExpectedVendor, seen: SeenVendor) -> Iterator[Check]:
    places = assign(wanted.cards, seen.cards)
    yield from _counts(wanted, seen.cards, places)
    if not wanted.cards:  # naming a vendor implies at least one card
        wanted_one = ExpectedCards(model="*", count=len(seen.cards) or 1)
        yield from _counts(replace(wanted, cards=(wanted_one,)), seen.cards, {})
    if seen.cards:
        yield from _judge(_DRIVER, wanted.name, seen.driver, wanted.driver)
        yield from _judge(_ROUTE, wanted.name, seen.gpudirect, wanted.gpudirect)
    for card in seen.cards:
        judged = list(_card(wanted.cards[places[card.address]], card)) if card.address in places else []
        if card.in_use:
            yield from judged
        elif card.set_aside or judged:
            why = "excluded or passed through" if card.set_aside else "a switch"
            yield Check(_COUNT, card.address, "skipped", evidence=f"it is only counted, since it is {why}")


def assign(entries: Sequence[ExpectedCards], cards: Sequence[SeenCard]) -> dict[str, int]:
    """Maps each card's address to the index of the entry that it is compared with.

    The best fits are assigned first, and among equal fits the most demanding entry.
    """
    fits = []
    for card in cards:
        for index, entry in enumerate(entries):
            if _is_kind(card, entry):
                found = list(_card(entry, card))
                exact = sum(each.measured == each.expected for each in found)
                demands = exact, sum(entry.ports), entry.width or 0, entry.links or 0
                failed = sum(each.result == "fail" for each in found)
                rank = not card.in_use, failed, [-each for each in demands]
                fits.append((rank, card.address, index))
    places: dict[str, int] = {}
    room = [entry.count for entry in entries]
    for _, address, index in sorted(fits):
        if room[index] and address not in places:
            places[address] = index
            room[index] -= 1
    return places


def _is_kind(card: SeenCard, entry: ExpectedCards) -> bool:
    """Whether the entry's id and model match the card. Until a driver has named the card, its id decides."""
    if entry.device_id and entry.device_id != card.device_id:
        return False
    return (
        not entry.model or bool(entry.device_id and not card.named) or is_model(card.model or "", entry.model)
    )


def _counts(wanted: ExpectedVendor, cards: Sequence[SeenCard], places: dict[str, int]) -> Iterator[Check]:
    """Yields one count check for each model, however many entries describe that model."""
    kinds = {_kind(entry): entry for entry in wanted.cards}
    members: dict[str, list[SeenCard]] = {kind: [] for kind in kinds}
    for card in cards if kinds else ():
        fitting = (kind for kind, entry in kinds.items() if _is_kind(card, entry))
        own = _kind(wanted.cards[places[card.address]]) if card.address in places else next(fitting, None)
        members.setdefault(own or card.model or f"device {card.device_id}", []).append(card)
    absent = sum(entry.count for entry in wanted.cards) - len(cards)
    for kind, some in members.items():
        count = sum(entry.count for entry in wanted.cards if _kind(entry) == kind)
        found = ", ".join(card.address for card in some)
        remedy, shortfall = "", max(min(count - len(some), absent), 0)
        if shortfall:
            remedy = "Power the node off and on. If a card stays away from `lspci`, reseat or replace it."
        elif len(some) != count:
            remedy = f"Replace or take out the cards that do not belong here, {_OR_EXPECT}"
        yield Check(
            _COUNT,
            wanted.name,
            "fail" if remedy else "pass",
            f"{len(some)} x {kind}",
            f"{count} x {kind}",
            f"on the bus: {found}" if found else "no card on the bus has this model and id",
            remedy,
            shortfall=shortfall,
        )


def _kind(entry: ExpectedCards) -> str:
    return entry.model or f"device {entry.device_id}"


def _card(entry: ExpectedCards, card: SeenCard) -> Iterator[Check]:
    for key, rule in _PROPERTIES.items():
        yield from _judge(rule, card.address, getattr(card, key), getattr(entry, key))


def _judge(rule: _Property, subject: str, seen: object, expected: object) -> Iterator[Check]:
    if expected in (None, ()):
        return
    if seen is None:
        yield Check(rule.test, subject, "unknown", None, rule.show(expected), rule.if_unknown)
    elif rule.meets(seen, expected):
        yield Check(rule.test, subject, "pass", rule.show(seen), rule.show(expected))
    else:
        evidence = f"it has {rule.show(seen)}, and `expect` has {rule.show(expected)}"
        yield Check(rule.test, subject, "fail", rule.show(seen), rule.show(expected), evidence, rule.remedy)
