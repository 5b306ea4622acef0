"""Scores the connection between each pair of a vendor's cards, ready for GetPreferredAllocation."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import combinations

from agent.persistence.memory import Card
from probes.topology import Distance, Place, Topology, distance

# Weights: any direct link beats any PCIe path, and being on the same board beats both.
_PCIE = {Distance.PIX: 50, Distance.PXB: 40, Distance.PHB: 30, Distance.NODE: 20, Distance.SYS: 10}
_LINK = 100
_BOARD = 10_000


def links_between(one: str, other: str, cards: Mapping[str, Card]) -> int:
    """The number of direct links that both cards report. Links to a switch do not count."""

    def seen_by(own: str, peer: str) -> int:
        ours, theirs = (cards[address].traits if address in cards else {} for address in (own, peer))
        return sum(each in (peer, theirs.get("uuid")) for each in ours.get("peers", "").split())

    return min(seen_by(one, other), seen_by(other, one))


def affinity_of(vendor: str, topology: Topology, cards: Mapping[str, Card]) -> dict[str, dict[str, int]]:
    def traits(place: Place) -> Mapping[str, str]:
        return cards.get(str(place.device.address), Card(vendor)).traits

    affinity: dict[str, dict[str, int]] = {}
    places = [place for place in (*topology.accelerators, *topology.nics) if place.device.vendor == vendor]
    for a, b in combinations(places, 2):
        one_board = "board" in traits(a) and traits(a)["board"] == traits(b).get("board")
        links = links_between(str(a.device.address), str(b.device.address), cards)
        score = _PCIE[distance(a, b)] + _LINK * links + _BOARD * one_board
        for one, other in ((a, b), (b, a)):
            affinity.setdefault(str(one.device.address), {})[str(other.device.address)] = score
    return affinity
