"""A container gets the limits that HAMi's scheduler chose for it, or does not start."""

import asyncio
import re
import threading
from types import SimpleNamespace

import pytest

from agent.allocation import hami
from agent.allocation.offer import AssignmentError, Mount, Offer, OfferedDevice
from agent.cluster import hami as allocation
from agent.cluster.api import Api
from agent.concurrency.tasks import Broadcast
from agent.configuration.schema import HamiConfig
from agent.kubelet.endpoint import Endpoint
from agent.kubelet.wire import call
from agent.kubelet.wire import device_plugin as wire
from tests.support.failing_api import Answer, refusal
from tests.support.hami import (
    GPU,
    LOCK,
    PHASE,
    TO_ALLOCATE,
    VERSIONS,
    AnnotatingApi,
    Scheduler,
    UnschedulableError,
    container,
    minor_of,
)
from tests.support.waiting import eventually

SHARES = [
    OfferedDevice(f"GPU-{card}-{index}", True, variables={"uuid": f"GPU-{card}", "address": card})
    for card in "ab"
    for index in range(3)
]
OFFER = Offer(GPU, {share.id: share for share in SHARES}, assigned=True)
MAIN = container("main", 1, 3000)


@pytest.fixture
def version():
    return "2.10"


@pytest.fixture
def server(tmp_path):
    server = AnnotatingApi(tmp_path)
    yield server
    server.stop()


@pytest.fixture
def scheduler(server, version):
    scheduler = Scheduler(version, Api(server.kubeconfig), "node")
    scheduler.cards = [{"id": f"GPU-{card}", "count": 3, "health": True} for card in "ab"]
    return scheduler


@pytest.fixture
def allocator(server, version):
    def equip(_, name):
        return [Mount(name.partition("_")[2], "/counts"), Mount("/preload", hami.PRELOAD)]

    config = HamiConfig(init_container_slots=minor_of(version) >= 9)
    return allocation.HamiAllocator(Api(server.kubeconfig), "node", lambda: config, equip)


@pytest.fixture
def allocate(allocator):
    """A function that allocates. It returns the container served, its memory, and whether it is limited."""

    def allocate(count=1):
        given = asyncio.run(allocator.assign(OFFER, count))
        return given.mounts[0].host_path, given.env["CUDA_DEVICE_MEMORY_LIMIT_0"], len(given.mounts) == 2

    return allocate


@pytest.fixture
def pauses(monkeypatch):
    """Records the allocator's sleeps, which return at once and advance a fake clock."""
    pauses, clock = [], allocation.time.monotonic
    monkeypatch.setattr(
        allocation, "time", SimpleNamespace(sleep=pauses.append, monotonic=lambda: clock() + sum(pauses))
    )
    return pauses


def idle(name):
    return container(name, CUDA_DISABLE_CONTROL="true")


# The slots that each version's real scheduler wrote for a pod with an idle (no GPU) init container, then
# four containers: idle, one card, idle, two cards.
RECORDED = {
    "2.5": "1;;,,0,0:;2;",
    **dict.fromkeys(("2.6", "2.7", "2.8"), ";1;;2;"),
    "2.9": ";;1;;2;",
    "2.10": "1;2;",
}


@pytest.mark.parametrize("version", VERSIONS)
def test_each_container_that_asks_gets_its_own_limits(scheduler, allocate, version):
    free = container("free", 1, 700, CUDA_DISABLE_CONTROL="true")
    notes = scheduler.schedule(
        "pod", idle("proxy"), MAIN, idle("logs"), container("pair", 2, 500), free, init=[idle("setup")]
    )
    shape = re.sub(r"(GPU-[^:]*:)+", lambda slot: str(slot[0].count(":")), notes()[TO_ALLOCATE])
    assert shape == RECORDED[version] + "1;"
    assert allocate() == ("main", "3000m", True)
    assert allocate(2) == ("pair", "500m", True)
    assert notes()[PHASE] == "allocating"
    with pytest.raises(UnschedulableError, match="locked"):
        scheduler.schedule("next", MAIN)
    assert allocate() == ("free", "700m", False)
    assert (notes()[PHASE], LOCK in scheduler.annotations()) == ("success", False)


@pytest.mark.parametrize("version", ["2.9", "2.10"])
def test_an_init_container_gets_its_limits_first(scheduler, allocate):
    scheduler.schedule("pod", MAIN, init=[idle("setup"), container("warm", 1, 200)])
    assert [allocate(), allocate()] == [("warm", "200m", True), ("main", "3000m", True)]


@pytest.mark.parametrize("version", ["2.8"])
def test_an_init_container_does_not_take_the_slot_of_another(scheduler, allocate):
    notes = scheduler.schedule("pod", MAIN, init=[container("warm", 1)])
    with pytest.raises(AssignmentError, match=r"the init container warm asks for nvidia\.com/gpu"):
        allocate()
    assert (notes()[PHASE], LOCK in scheduler.annotations()) == ("failed", False)


def test_a_container_that_the_scheduler_overlooked_fails_the_pod(scheduler, allocate):
    scheduler.minor = 8
    scheduler.schedule("pod", MAIN, init=[container("warm", 1)])
    with pytest.raises(AssignmentError, match=r"2 of the pod's containers ask .* chose cards for 1"):
        allocate()


@pytest.mark.parametrize(
    ("slots", "complaint"),
    [
        ("GPU-a,NVIDIA,0,10:;", "0 MiB of a card"),
        ("GPU-a,NVIDIA,1,1:;GPU-a,NVIDIA,1,1:;", "chose cards for 2"),
        ("GPU-a,NVIDIA,1,1:GPU-b,NVIDIA,1,1:;", "the kubelet asks for 1 GPUs"),
        ("GPU-c,NVIDIA,1,1:;", "not a healthy GPU of this node"),
        ("nonsense;", "is not a list of uuid,type,MiB,cores"),
    ],
)
def test_a_choice_that_cannot_be_enforced_fails_the_pod(server, scheduler, allocate, slots, complaint):
    notes = scheduler.schedule("pod", MAIN)
    server.pods["pod"]["metadata"]["annotations"][TO_ALLOCATE] = slots
    with pytest.raises(AssignmentError, match=complaint):
        allocate()
    assert (notes()[PHASE], LOCK in scheduler.annotations()) == ("failed", False)


def test_the_locks_pod_is_read_by_name(server, scheduler, allocate):
    scheduler.schedule("pod", MAIN)
    server.requests.clear()
    allocate()
    assert [(each.verb, each.resource) for each in server.requests] == [
        *(("read", "node"), ("read", "pod")),
        *(("write", "pod"), ("write", "node")),
    ]


def test_a_role_that_may_only_list_pods_still_works(server, scheduler, allocate):
    scheduler.schedule("earlier", idle("main"), init=[container("warm", 1)])
    scheduler.schedule("pod", MAIN)
    server.fault = lambda request: request[:2] == ("read", "pod") and refusal(403)
    assert allocate() == ("main", "3000m", True)


def test_a_pod_that_another_plugin_served_lends_its_limits_to_no_other(server, scheduler, allocate):
    scheduler.schedule("pulling", MAIN)
    server.pods["pulling"]["status"]["startTime"] = "2026-01-01T00:00:00Z"
    with pytest.raises(AssignmentError, match="did HAMi's scheduler place it"):
        allocate()


def test_pods_without_a_lock_are_served_only_if_a_mix_up_changes_no_limit(scheduler, allocate):
    for name in ("one", "two"):
        scheduler.schedule(name, idle("main"), init=[container("warm", 1, 200)])
    assert allocate() == ("warm", "200m", True)
    scheduler.schedule("three", idle("main"), init=[container("warm", 1, 9000)])
    with pytest.raises(AssignmentError, match="default/three, default/two await different limits"):
        allocate()


@pytest.mark.parametrize("answer", [refusal(429, "1"), refusal(503), Answer(200, b"{")], ids=str)
def test_every_request_is_tried_again(server, scheduler, allocate, pauses, answer):
    notes, refused = scheduler.schedule("pod", MAIN), set()

    def once(request):
        first = request[:2] not in refused
        refused.add(request[:2])
        return first and answer

    server.fault = once
    assert allocate() == ("main", "3000m", True)
    server.fault = lambda _: None
    eventually(lambda: LOCK not in scheduler.annotations())
    assert (notes()[PHASE], len(pauses)) == ("success", 4)


def test_a_write_whose_answer_is_lost_takes_only_one_slot(server, scheduler, allocate, pauses):
    scheduler.schedule("pod", MAIN, container("other", 1, 500))
    server.fault = lambda r: r.verb == "write" and not pauses and server.sound_answer(r) and refusal(504)
    assert [allocate(), allocate()] == [("main", "3000m", True), ("other", "500m", True)]
    assert len(pauses) == 1


@pytest.mark.parametrize(("answer", "waited"), [(refusal(429, "60"), [4.0] * 4), (refusal(403), [])])
def test_trying_ends_at_the_deadline_or_at_a_refusal(server, allocate, pauses, answer, waited):
    server.fault = lambda _: answer
    with pytest.raises(AssignmentError, match=f"HTTP {answer.code}"):
        allocate()
    assert pauses == waited


def test_a_slow_unlock_neither_fails_the_pod_nor_lifts_a_later_lock(server, scheduler, allocate, monkeypatch):
    monkeypatch.setattr(allocation, "_UNLOCK_WAIT", 0.01)
    scheduler.schedule("pod", MAIN)
    go_on = threading.Event()
    server.fault = lambda request: request[:2] == ("write", "node") and not go_on.wait(30)
    assert allocate() == ("main", "3000m", True)
    server.node["metadata"]["annotations"][LOCK] = later = "2026-01-02T00:00:00Z,default,pod"
    server.allocatable(20)
    server.requests.clear()
    go_on.set()
    eventually(lambda: server.sent("read"))
    assert scheduler.annotations()[LOCK] == later


def test_the_lock_is_lifted_from_a_node_that_changed_meanwhile(server, scheduler, allocate):
    scheduler.schedule("pod", MAIN)
    server.fault = lambda request: request[:2] == ("write", "pod") and server.allocatable(20)
    allocate()
    assert LOCK not in scheduler.annotations()


@pytest.fixture
def prefer(allocator, tmp_path):
    async def prefer(**choice):
        endpoint = Endpoint(tmp_path / "s", OFFER, Broadcast(), lambda *_: None, None, allocator.foresee)
        await endpoint.start()
        try:
            request = wire.PreferenceRequest(containers=[{"available": list(OFFER.devices)} | choice])
            route = "/v1beta1.DevicePlugin/GetPreferredAllocation"
            reply = await call(endpoint.server.socket, route, request, wire.PreferenceResponse, 30)
            return sorted(reply.containers[0].ids)
        finally:
            await endpoint.server.stop()

    return lambda **choice: asyncio.run(prefer(**choice))


def test_the_kubelet_books_a_share_of_each_chosen_card(scheduler, prefer, allocate):
    scheduler.schedule("pod", MAIN, container("pair", 2))
    assert prefer(size=1) == ["GPU-b-0"]
    assert prefer(size=1, available=["GPU-a-0", "GPU-b-2"]) == ["GPU-b-2"]
    assert prefer(size=1, available=["GPU-a-1"]) == ["GPU-a-1"]
    assert allocate() == ("main", "3000m", True)
    assert prefer(size=2) == ["GPU-a-0", "GPU-b-0"]
    assert prefer(size=2, required=["GPU-b-2"]) == ["GPU-a-0", "GPU-b-2"]
    assert prefer(size=1) == ["GPU-b-0"]


@pytest.mark.parametrize("fault", [None, refusal(429, "1")])
def test_a_preference_never_fails(server, prefer, pauses, fault):
    server.fault = lambda _: fault
    assert prefer(size=1) == ["GPU-a-0"]
