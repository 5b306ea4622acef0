"""HAMi's node protocol against the real API server. The scheduler and the kubelet are stand-ins."""

import msgspec
import pytest

from agent.allocation import hami
from agent.cluster.api import MERGE
from agent.fleet.keys import SUMMARY
from agent.kubelet.wire import grpc
from agent.snapshot.context import CONTEXT, Context
from agent.state import Sample
from modules.verdict import ready
from probes.readings import Readings
from tests.support.hami import GPU, HANDSHAKE, LOCK, PHASE, REGISTER, Scheduler, container, settings_for
from tests.support.host import uuid_of
from tests.support.waiting import becomes, eventually

CARDS = "0000:0f:00.0", "0000:47:00.0"


@pytest.fixture
def version():
    return "2.10"


@pytest.fixture
def scheduler(world, cluster, host, kubelet, version):
    """A HAMi scheduler that has read the two cards that a running agent registered."""
    host.add_gpu(CARDS[1], 1)
    sample = Sample(ready("sampling", "recorded"), dict.fromkeys(CARDS, Readings({}, {"memory": "40960"})))
    host.write(CONTEXT, msgspec.json.encode(Context(samples={"nvidia": sample})).decode())
    for path in hami.limiter_files("/usr/local/vgpu"):
        host.write(path, "content")
    world.create()
    config = f"allocation: {{mode: hami, hami: {{{settings_for(version)}}}}}"
    world.start(config, "--device-plugin-dir", kubelet.directory)
    becomes(lambda: list((kubelet.health(GPU) or {}).values()), ["Healthy"] * 20)
    eventually(lambda: cluster.get("/api/v1/namespaces/default/serviceaccounts/default"))
    scheduler = Scheduler(version, cluster.api(cluster.tokens["admin"]), world.name)
    eventually(lambda: REGISTER in scheduler.annotations())
    report_allocatable(scheduler, 20)
    scheduler.tick()
    assert scheduler.usable() == [uuid_of(0), uuid_of(1)]
    yield scheduler
    cluster.kubectl("delete", "pods", "--all", "--force")


def report_allocatable(scheduler, count):
    body = {"status": {"capacity": {GPU: str(count)}, "allocatable": {GPU: str(count)}}}
    scheduler.api.request("PATCH", f"/api/v1/nodes/{scheduler.node}/status", None, body, MERGE)


def allocate(kubelet, count=1):
    """HAMi's annotations choose the cards and the kubelet's ids do not, so always pass the first card's."""
    answer = kubelet.plugins[GPU].allocate(*(f"{uuid_of(0)}-{index}" for index in range(count)))
    assert hami.PRELOAD in [mount.container_path for mount in answer.mounts]
    cards = sorted(spec.host_path for spec in answer.devices if spec.host_path[-1].isdigit())
    return cards, {pair.key: pair.value for pair in answer.env if "LIMIT" in pair.key}


@pytest.mark.parametrize("version", ["2.6", "2.7", "2.9", "2.10"])
def test_a_displaced_node_is_refused(scheduler, kubelet):
    registered = scheduler.annotations()[REGISTER]
    kubelet.other_plugin("nvidia-gpu.sock")
    eventually(lambda: scheduler.annotations()[REGISTER] != registered)
    scheduler.tick()  # before the kubelet reports the other plugin's count
    assert scheduler.usable() == []


@pytest.mark.parametrize("version", ["2.7"])
def test_an_old_scheduler_is_answered(scheduler):
    eventually(lambda: scheduler.annotations()[HANDSHAKE].startswith("Reported"))


def test_the_registration_of_hamis_own_plugin_is_left_alone(world, cluster, scheduler, kubelet):
    kubelet.other_plugin("nvidia-gpu.sock")
    eventually(lambda: '"health":false' in scheduler.annotations()[REGISTER])
    scheduler.annotate({REGISTER: (theirs := f'[{{"id":"{uuid_of(0)}","count":10,"health":true}}]')})
    version = cluster.node(world.name)["metadata"]["resourceVersion"]
    scheduler.annotate({SUMMARY: None})  # makes the agent write its annotations again
    eventually(lambda: SUMMARY in scheduler.annotations())
    history = cluster.history(world.name, version)
    assert {each["metadata"]["annotations"][REGISTER] for each in history} == {theirs}


def test_each_container_gets_its_slot_and_the_last_lifts_the_lock(scheduler, kubelet):
    proxy = container("proxy", CUDA_DISABLE_CONTROL="true")
    notes = scheduler.schedule("pod", proxy, container("first", 1, 3000, 30), container("second", 2, 20))

    assert allocate(kubelet) == (
        ["/dev/nvidia1"],
        {"CUDA_DEVICE_MEMORY_LIMIT_0": "3000m", "CUDA_DEVICE_SM_LIMIT": "30"},
    )
    assert (notes()[PHASE], LOCK in scheduler.annotations()) == ("allocating", True)
    cards, limits = allocate(kubelet, 2)
    assert (cards, limits["CUDA_DEVICE_MEMORY_LIMIT_1"]) == (["/dev/nvidia0", "/dev/nvidia1"], "20m")
    assert notes()[PHASE] == "success"
    eventually(lambda: LOCK not in scheduler.annotations())


def test_no_container_starts_without_limits(host, scheduler, kubelet):
    with pytest.raises(grpc.RpcError, match="did HAMi's scheduler place it"):
        allocate(kubelet)
    notes = scheduler.schedule("unlimited", container("main", 1))
    (host.root / "usr/local/vgpu/libvgpu.so").write_bytes(b"")
    with pytest.raises(grpc.RpcError, match=r"without limits: /usr/local/vgpu/libvgpu\.so"):
        allocate(kubelet)
    eventually(lambda: LOCK not in scheduler.annotations())
    assert notes()[PHASE] == "failed"
