"""Chooses which of the free devices a pod should get. It never raises: an error would fail the pod."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import combinations

from agent.allocation.offer import Offer

Affinity = Mapping[str, Mapping[str, int]]
_EXHAUSTIVE = 200  # the most sets to compare one by one; any choice among eight cards has at most 70


def choose(offer: Offer, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
    chosen = list(dict.fromkeys(required))
    free: dict[str, list[str]] = defaultdict(list)  # by card
    doubtful: list[str] = []
    for name in sorted(set(available) - set(chosen), reverse=True):
        device = offer.devices.get(name)
        (free[device.card] if device and device.healthy else doubtful).append(name)
    held = {offer.devices[name].card for name in chosen if name in offer.devices}
    while free and (missing := size - len(chosen)) > 0:
        # Without replicas or parts every card has one id, and this loop runs once.
        if offer.pack or offer.divided:
            candidates = [card for card in free if card in held] or list(free)
            levels = [len(free[card]) for card in candidates]
            # Parts of the same card communicate fastest, so use as few cards as possible.
            enough = [level for level in levels if level >= missing or not offer.divided]
            share = level = min(enough, default=max(levels))
        else:
            candidates = [card for card in free if card not in held] or list(free)
            share, level = 1, max(len(free[card]) for card in candidates)
        tier = sorted(card for card in candidates if len(free[card]) == level)
        for card in best_set(offer.affinity, tier, held, min(math.ceil(missing / share), len(tier))):
            chosen += [free[card].pop() for _ in range(min(share, size - len(chosen)))]
            held.add(card)
            if not free[card]:
                del free[card]
    return chosen + doubtful[: max(size - len(chosen), 0)]


def on_cards(
    offer: Offer, cards: Sequence[str], available: Sequence[str], required: Sequence[str]
) -> list[str]:
    """The required ids, and a free one for each of the cards that those do not cover."""
    covered = {offer.devices[name].card for name in required if name in offer.devices}
    free = {
        offer.devices[name].card: name for name in sorted(available, reverse=True) if name in offer.devices
    }
    return [*required, *(free[card] for card in cards if card in free and card not in covered)]


def best_set(affinity: Affinity, cards: Sequence[str], held: Collection[str], count: int) -> list[str]:
    """The `count` cards best connected to each other and to `held`. Ties leave the best for other pods."""
    if count >= len(cards):
        return list(cards)
    between = [[affinity.get(a, {}).get(b, 0) for b in cards] for a in cards]
    to_held = [sum(affinity.get(card, {}).get(other, 0) for other in held) for card in cards]
    to_all = [sum(row) for row in between]

    def worth(members: Sequence[int]) -> tuple[int, int]:
        inside = with_held = with_all = 0  # loops, because three sums take twice as long
        for a, b in combinations(members, 2):
            inside += between[a][b]
        for a in members:
            with_held += to_held[a]
            with_all += to_all[a]
        # Ties: the affinity left to the other cards is the total, less every pair with a member in it.
        return inside + with_held, inside - with_all

    few = math.comb(len(cards), count) <= _EXHAUSTIVE
    sets = combinations(range(len(cards)), count) if few else _grown(between, to_held, count)
    return [cards[index] for index in max(sets, key=worth)]


def _grown(between: list[list[int]], to_held: list[int], count: int) -> Iterator[Sequence[int]]:
    """Yields one greedy set for each starting card, grown by whichever card adds the most affinity."""
    for seed in range(len(between)):
        members, gains = [seed], dict(enumerate(to_held))
        while len(members) < count:
            del gains[members[-1]]
            gains = {card: gain + between[members[-1]][card] for card, gain in gains.items()}
            members.append(max(gains, key=gains.__getitem__))
        yield members
