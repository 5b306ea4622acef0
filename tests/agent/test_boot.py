"""When the agent delays its readiness, so that systemd holds the kubelet back until pods' devices exist."""

import pytest
from msgspec.structs import replace

from agent.decide.boot import pods_await_devices
from agent.state import Holding
from tests.support.allocation import GPU, KUBELET, served
from tests.support.host import uuid_of

MLU, CARD = "cambricon.com/mlu", "0000:4f:00.0"


@pytest.mark.parametrize(
    ("holding", "loaded", "kubelet_runs", "expected"),
    [
        (Holding(MLU, (CARD,)), False, False, True),
        (Holding(MLU, (CARD,)), True, False, False),
        (Holding(MLU, (CARD,)), False, True, False),
        (Holding(MLU, ("a card that has gone",)), True, False, False),
        (Holding(GPU, (uuid_of(0),)), False, False, False),
    ],
)
def test_only_a_pods_own_device_is_waited_for(host, holding, loaded, kubelet_runs, expected):
    host.add_gpu()
    host.add_mlu(CARD, ready=loaded)
    seen = {"present": kubelet_runs, "holdings": (holding,)}
    assert pods_await_devices(served(host, **seen), replace(KUBELET, **seen)) is expected
