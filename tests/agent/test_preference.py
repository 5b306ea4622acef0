from collections import Counter
from itertools import combinations

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.allocation.offer import Offer, OfferedDevice
from agent.kubelet.preference import choose
from agent.state import KubeletFacts, Sample
from modules.verdict import ready
from probes.readings import Readings
from tests.support.host import uuid_of


def offer_of(cards, scores=None, replicas=1, pack=False, unhealthy=()):
    affinity = {card: {} for card in cards}
    for (a, b), score in zip(combinations(cards, 2), scores or (), strict=False):
        affinity[a][b] = affinity[b][a] = score
    names = [card + "'" * copy for card in cards for copy in range(replicas)]
    devices = {
        name: OfferedDevice(name, name[0] not in unhealthy, variables={"address": name[0]}) for name in names
    }
    return Offer("a/b", devices, affinity=affinity, pack=pack)


def total(offer, cards):
    return sum(offer.affinity[a][b] for a, b in combinations(cards, 2))


def request(data, names):
    available = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
    required = data.draw(st.lists(st.sampled_from(available), unique=True))
    return available, required, data.draw(st.integers(len(required), len(available)))


@given(st.lists(st.sampled_from([10, 20, 50, 210]), min_size=28, max_size=28), st.data())
def test_up_to_eight_cards_the_choice_is_the_best_set_and_leaves_the_best_rest(scores, data):
    offer = offer_of("abcdefgh", scores)
    available, required, size = request(data, list(offer.devices))

    def worth(cards):
        return total(offer, cards), total(offer, set(available) - set(cards))

    every = (cards for cards in combinations(available, size) if set(required) <= set(cards))
    assert worth(choose(offer, available, required, size)) == max(map(worth, every))


@given(st.integers(1, 3), st.booleans(), st.data())
def test_the_choice_is_always_valid(replicas, pack, data):
    offer = offer_of("abcdefghijkl", range(66), replicas, pack, unhealthy="c")
    available, required, size = request(data, [*offer.devices, "gone"])
    chosen = choose(offer, available, required, size)
    assert len(set(chosen)) == len(chosen) == size
    assert set(required) <= set(chosen) <= set(available)


def test_among_sixteen_cards_the_best_connected_eight_are_chosen():
    cards = "abcdefghijklmnop"
    offer = offer_of(
        cards, [100 if cards.index(a) % 2 == cards.index(b) % 2 else 10 for a, b in combinations(cards, 2)]
    )
    assert sorted(choose(offer, list(cards[1:]), [], 8)) == list(cards[1::2])


@pytest.mark.parametrize(("pack", "expected"), [(False, {"a": 1, "b": 1, "c": 1}), (True, {"b": 2, "a": 1})])
def test_replicas_are_spread_or_packed(pack, expected):
    offer = offer_of("abc", replicas=100, pack=pack)
    available = [name for name in offer.devices if name[0] != "b" or len(name) <= 2]
    assert Counter(name[0] for name in choose(offer, available, [], 3)) == expected


def preferred(host, vendor, traits, size):
    samples = {
        vendor: Sample(ready("sampling", ""), {card: Readings(traits=each) for card, each in traits.items()})
    }
    host.decide(samples=samples)
    # Decide again without samples: the offer must use the remembered traits.
    offer = host.decide(samples={}, kubelet=KubeletFacts("kubelet.sock", present=True)).state.offers[vendor]
    return sorted(choose(offer, list(offer.devices), [], size))


def test_nvlink_beats_a_switch_which_beats_a_numa_node(host):
    switch = ["0000:00:01.0", "0000:01:00.0"]
    host.add_gpu("0000:03:00.0", 0, above=[*switch, "0000:02:00.0"], numa_node=0)
    host.add_gpu("0000:04:00.0", 1, above=[*switch, "0000:02:01.0"], numa_node=0)
    host.add_gpu("0000:41:00.0", 2, numa_node=0)
    host.add_gpu("0000:81:00.0", 3, numa_node=1)
    assert preferred(host, "nvidia", {}, 1) == [uuid_of(3)]
    assert preferred(host, "nvidia", {}, 2) == [uuid_of(0), uuid_of(1)]
    assert preferred(host, "nvidia", {}, 3) == [uuid_of(0), uuid_of(1), uuid_of(2)]
    bridged = {"0000:41:00.0": {"peers": "0000:81:00.0"}, "0000:81:00.0": {"peers": "0000:41:00.0"}}
    assert preferred(host, "nvidia", bridged, 2) == [uuid_of(2), uuid_of(3)]


def test_the_chips_of_a_moffett_card_stay_together(host):
    boards = {f"0000:3{index}:00.0": {"board": board} for index, board in enumerate("01112")}
    for address in boards:
        host.add_spu(address, node=address[5:7])
    assert preferred(host, "moffett", boards, 3) == list(boards)[1:4]
