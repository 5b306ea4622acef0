"""Finds cards that have lost their driver, so that they can be withdrawn without a full decision."""

from __future__ import annotations

from probes.facts import HostFacts


def newly_unbound(before: HostFacts, now: HostFacts) -> set[str]:
    """The addresses of the accelerators that have lost their driver. The decision withdraws them too."""
    return _accelerators(before, bound=True) & _accelerators(now, bound=False)


def _accelerators(facts: HostFacts, *, bound: bool) -> set[str]:
    cards = (card for vendor in facts.vendors for card in vendor.cards if card.role == "accelerator")
    return {str(card.address) for card in cards if (card.function.driver is not None) == bound}
