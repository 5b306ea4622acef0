"""A card that loses its driver is withdrawn ahead of the decision, which must then agree."""

import pytest

from agent.decide.holders import withhold
from agent.decide.unbound import newly_unbound
from agent.state import KubeletFacts

KUBELET = KubeletFacts("kubelet.sock", present=True)
LOST = "0000:47:00.0"


def healthy(offers):
    return {name for offer in offers for name, device in offer.devices.items() if device.healthy}


@pytest.mark.parametrize("config", ["", "vendors: {nvidia: {replicas: 3}}"])
def test_the_early_list_is_the_one_that_the_decision_gives(host, config):
    host.add_gpu("0000:0f:00.0", 0)
    lost = host.add_gpu(LOST, 1)
    host.add_nic("0000:e1:00.0", 0)
    before = host.decide(config, kubelet=KUBELET).state
    host.remove(f"{lost}/driver")
    after = host.decide(config, kubelet=KUBELET).state
    cards = newly_unbound(before.facts, after.facts)
    assert cards == {LOST}
    early = healthy(withhold(offer, cards) for offer in before.offers.values())
    assert early == healthy(after.offers.values()) < healthy(before.offers.values())
    assert newly_unbound(after.facts, after.facts) == newly_unbound(after.facts, before.facts) == set()
