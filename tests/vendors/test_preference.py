"""Cards that have no links of their own are preferred by their place on the bus."""

import pytest

from agent.kubelet.preference import choose
from tests.support.allocation import offer_of, served
from tests.support.gaudi import ADDRESSES, add_gaudi
from tests.support.nics import add_efa, add_pensando

ADD = {
    "habana.ai/gaudi": add_gaudi,
    "vpc.amazonaws.com/efa": lambda host, n, **attributes: add_efa(host, ADDRESSES[n], n, **attributes),
    "amd.com/nic": lambda host, n, **attributes: add_pensando(host, ADDRESSES[n], n, **attributes),
}


@pytest.mark.parametrize("resource", ADD)
@pytest.mark.parametrize(("numa_nodes", "pair"), [((0, 1, 0), (0, 2)), ((0, 1, 1), (1, 2))])
def test_two_cards_come_from_one_numa_node(host, resource, numa_nodes, pair):
    for n, numa_node in enumerate(numa_nodes):
        ADD[resource](host, n, numa_node=numa_node)
    offer = offer_of(served(host), resource)
    chosen = choose(offer, list(offer.devices), [], 2)
    assert {offer.devices[each].card for each in chosen} == {ADDRESSES[n] for n in pair}
