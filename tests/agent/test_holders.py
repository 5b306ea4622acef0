"""Tracing another plugin's device ids to cards."""

import pytest

from agent.state import Holding, KubeletFacts
from tests.support.host import uuid_of

FIRST, SECOND = "0000:0f:00.0", "0000:1a:00.0"


@pytest.mark.parametrize(
    ("device_id", "cards"),
    [
        (f"{uuid_of(0)}-7", {FIRST}),
        (f"{uuid_of(1).upper()}::2", {SECOND}),
        (f"gpu_{SECOND.upper()}", {SECOND}),
        (f"{uuid_of(0)},{SECOND}", {FIRST, SECOND}),
        (f"{uuid_of(0)}a", set()),
        (f"0{FIRST}", set()),
        ("", set()),
    ],
)
def test_an_id_names_a_card_only_as_a_whole(host, device_id, cards):
    host.add_gpu(FIRST, 0)
    host.add_gpu(SECOND, 1)
    holding = Holding("nvidia.com/gpu", (device_id,), owner=("team", "job", "main"))
    kubelet = KubeletFacts("kubelet.sock", present=True, holdings=(holding,), containers=(holding, holding))
    state = host.decide(kubelet=kubelet).state
    owners = {
        str(each.device.address): each.owners for v in state.vendors for each in v.devices if each.owners
    }
    assert owners == dict.fromkeys(cards, (holding.owner,))
    withheld = {device.card for device in state.offers["nvidia"].devices.values() if not device.healthy}
    assert withheld == (cards or {FIRST, SECOND})  # an id that cannot be traced could be any card
