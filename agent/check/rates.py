"""Judges measured rates against `expect`, and against the node's other cards of the same kind."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import median_high

from msgspec import Struct

from agent.configuration.expect import ExpectedCards
from agent.decide.acceptance import results
from agent.decide.acceptance.inventory import FLOORS
from agent.persistence.memory import Check

SHARE_OF_PEERS = 0.7  # catches a PCIe link of half the lanes or one generation less, which halves the rate
_REMEDY = "Look for a narrow or slow PCIe link in `accelnode topo`, for throttling, and for other load."
_PEER_REMEDY = "Look for links between the cards that are down, and for ACS, in `accelnode doctor`."


class Measurement(Struct):
    name: str
    subject: str
    kind: tuple[object, ...]  # measurements of the same name and kind are compared with each other
    rates: dict[str, float]  # bytes a second, by direction
    expected: ExpectedCards | None = None
    about: str = ""


def judge(own: Measurement, every: Sequence[Measurement]) -> Check:
    measured = ", ".join(f"{_show(own, rate)} {way}" for way, rate in own.rates.items())
    floors = list(_floors(own, every))
    missed = [(floor, why) for way, floor, why in floors if own.rates[way] < floor]
    if not floors:
        evidence = "no other card here is like it, and `expect` has no rate for it"
        return Check(
            own.name, own.subject, "unknown", measured, None, _and(own.about, evidence), "", own.rates
        )
    floor, why = max(missed or [(floor, why) for _, floor, why in floors])
    remedy = _PEER_REMEDY if own.name == results.PEER_RATE else _REMEDY
    expected = f"at least {_show(own, floor)}"
    return Check(
        own.name,
        own.subject,
        "fail" if missed else "pass",
        measured,
        expected,
        _and(own.about, why),
        remedy * bool(missed),
        own.rates,
    )


def _floors(own: Measurement, every: Sequence[Measurement]) -> Iterator[tuple[str, float, str]]:
    """Yields each minimum that `own` must reach, as (direction, rate, where the minimum comes from)."""
    key, scale = FLOORS.get(own.name, ("", 1.0))
    stated = getattr(own.expected, key, None)
    peers = [each for each in every if each is not own and (each.name, each.kind) == (own.name, own.kind)]
    for way in own.rates:
        if stated is not None:
            yield way, stated / scale, "the floor is from `expect`"
        if peers:
            usual = median_high(each.rates[way] for each in peers)
            yield way, SHARE_OF_PEERS * usual, f"its peers have {_show(own, usual)} {way}"


def _show(measurement: Measurement, rate: float) -> str:
    """Formats a rate in its customary unit: GB/s for a copy, and Gb/s for RDMA."""
    is_copy = measurement.name in (results.COPY_RATE, results.PEER_RATE)
    value = rate / 1e9 * (1 if is_copy else 8)
    return f"{value:.{1 if value >= 10 else 2}f} {'GB/s' if is_copy else 'Gb/s'}"


def _and(*parts: str) -> str:
    return "; ".join(filter(None, parts))
