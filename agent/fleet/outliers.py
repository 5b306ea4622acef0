"""Nodes that differ from the others of their kind: those with the same accelerators and instance type."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from agent.fleet.nodes import Node
from agent.fleet.summary import Cards, Summary
from probes.document import Section

Aspect = Literal["count", "driver", "firmware", "width", "ports", "gpudirect", "kernel"]
Value = tuple[str | int, ...]
Traits = dict[tuple[Aspect, str], Value]  # keyed by aspect, and by the model or vendor that it describes

_ROUTES = ("none", "unknown", "dmabuf", "builtin", "peermem")  # the weakest first
_PHRASES: dict[Aspect, str] = {
    "count": "{value} {subject}",
    "driver": "{subject} driver {value}",
    "firmware": "{subject} firmware {value}",
    "width": "{subject} on PCIe {value}",
    "ports": "{subject} ports at {value}",
    "gpudirect": "{subject} GPUDirect {value}",
    "kernel": "kernel {value}",
}


class Difference(Section, frozen=True):
    what: Aspect
    subject: str
    value: str
    usual: str
    agreeing: int  # nodes that have the usual value
    compared: int

    def __str__(self) -> str:
        has = _PHRASES[self.what].format(subject=self.subject, value=self.value)
        verb = "has" if self.agreeing == 1 else "have"
        return f"{has}; {self.agreeing} of {self.compared} {verb} {self.usual}"


class Outlier(Section, frozen=True):
    name: str
    kind: str
    differences: tuple[Difference, ...]


def find_outliers(nodes: Iterable[Node]) -> list[Outlier]:
    kinds: dict[str, dict[str, Traits]] = defaultdict(dict)
    for node in nodes:
        if node.summary and node.models:
            kind = ", ".join((*sorted(node.models), *filter(None, [node.instance_type])))
            kinds[kind][node.name] = _traits(node.summary)
    found = (outlier for kind, alike in kinds.items() for outlier in _compare(kind, alike))
    return sorted(found, key=lambda outlier: outlier.name)


def _traits(summary: Summary) -> Traits:
    """A node's comparable values. Unknown ones are left out, so that they never count as a difference."""
    traits: Traits = {("kernel", ""): (summary.kernel,)} if summary.kernel else {}
    for vendor in summary.vendors:
        if vendor.driver:
            traits["driver", vendor.name] = (vendor.driver,)
        if any(cards.role == "accelerator" and cards.count for cards in vendor.cards):
            traits["gpudirect", vendor.name] = (vendor.gpudirect or "unknown",)
        for model in dict.fromkeys(cards.model for cards in vendor.cards):
            traits |= _of_model(model, [cards for cards in vendor.cards if cards.model == model])
    return traits


def _of_model(model: str, some: Sequence[Cards]) -> Traits:
    rates: Counter[int] = Counter()
    for cards in some:
        for rate in (rate for rate in cards.ports if rate is not None):
            rates[rate] += cards.count
    traits: Traits = {
        ("count", model): (sum(cards.count for cards in some),),
        ("firmware", model): tuple(sorted({cards.firmware for cards in some if cards.firmware})),
        ("width", model): tuple(sorted({cards.width for cards in some if cards.width})),
        ("ports", model): tuple(number for pair in sorted(rates.items()) for number in pair),
    }
    return {key: value for key, value in traits.items() if value}


def _compare(kind: str, nodes: dict[str, Traits]) -> Iterator[Outlier]:
    differences: dict[str, list[Difference]] = defaultdict(list)
    usual: Traits = {}
    for key in dict.fromkeys(key for traits in nodes.values() for key in traits):
        what, subject = key
        absent = (0,) if what == "count" else None
        values = {name: value for name, traits in nodes.items() if (value := traits.get(key, absent))}
        tally = Counter(values.values())
        # On a tie the higher or newer value counts as usual, so the lower or older one is the outlier.
        common = usual[key] = max(tally, key=lambda value: (tally[value], _merit(key[0], value)))
        for name, value in values.items():
            # A missing card also means missing ports, so do not report those as a second difference.
            explained = (
                what == "ports" and value[::2] == common[::2] and _lacks_cards(nodes[name], usual, subject)
            )
            if value != common and not explained:
                spelt = _spell(what, value), _spell(what, common)
                differences[name].append(Difference(what, subject, *spelt, tally[common], len(values)))
    return (Outlier(name, kind, tuple(some)) for name, some in differences.items())


def _lacks_cards(traits: Traits, usual: Traits, model: str) -> bool:
    return traits["count", model] != usual["count", model]


def _merit(what: Aspect, value: Value) -> tuple[int, ...]:
    if what == "gpudirect":
        return (_ROUTES.index(str(value[0])) if value[0] in _ROUTES else 0,)
    return tuple(int(number) for number in re.findall("[0-9]{1,9}", " ".join(map(str, value))))


def _spell(what: Aspect, value: Value) -> str:
    if what == "ports":
        pairs = zip(value[::2], value[1::2], strict=True)
        return ", ".join(f"{count} x {f'{rate} Gb/s' if rate else 'no link'}" for rate, count in pairs)
    return " and ".join(f"x{each}" if what == "width" else str(each) for each in value)
