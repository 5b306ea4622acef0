"""HAMi's node protocol against the real API server. The test plays the scheduler and the kubelet."""

import json

import msgspec
import pytest

from agent import hami
from agent.kubelet.wire import grpc
from agent.snapshot.context import CONTEXT, Context
from agent.state import Sample
from modules.verdict import ready
from probes.readings import Readings
from tests.support.host import uuid_of
from tests.support.waiting import becomes, eventually

GPU = "nvidia.com/gpu"
CARDS = "0000:0f:00.0", "0000:47:00.0"


@pytest.fixture
def plugin(world, cluster, host, kubelet):
    host.add_gpu(CARDS[1], 1)
    sample = Sample(ready("sampling", "recorded"), dict.fromkeys(CARDS, Readings({}, {"memory": "40960"})))
    host.write(CONTEXT, msgspec.json.encode(Context(samples={"nvidia": sample})).decode())
    for path in hami.limiter_files("/usr/local/vgpu"):
        host.write(path, "content")
    world.create()
    world.start("allocation: {mode: hami}", "--device-plugin-dir", kubelet.directory)
    becomes(lambda: list((kubelet.health(GPU) or {}).values()), ["Healthy"] * 20)
    yield kubelet.plugins[GPU]
    cluster.kubectl("delete", "pods", "--all", "--force")


def bind(world, cluster, name, slots, containers=("main",), at=1):
    """Returns a reader of the pod's annotations."""
    notes = {
        hami.NODE: world.name,
        hami.BIND_TIME: str(at),
        hami.PHASE: "allocating",
        hami.TO_ALLOCATE: slots,
    }
    spec = {"nodeName": world.name, "containers": [{"name": each, "image": "none"} for each in containers]}
    eventually(lambda: cluster.create("v1", "Pod", name, annotations=notes, spec=spec))
    cluster.annotate(world.name, f"{hami.LOCK}=2026-01-01T00:00:00Z,default,{name}")
    return lambda: cluster.get(f"/api/v1/namespaces/default/pods/{name}")["metadata"]["annotations"]


def allocate(plugin, count=1):
    """The kubelet's ids mean nothing: these are all of the first card."""
    answer = plugin.allocate(*(f"{uuid_of(0)}-{index}" for index in range(count)))
    cards = sorted(spec.host_path for spec in answer.devices if spec.host_path[-1].isdigit())
    return cards, {pair.key: pair.value for pair in answer.env if "LIMIT" in pair.key}


def test_the_registration_and_the_old_handshake(world, cluster, plugin):
    registered = json.loads(eventually(lambda: cluster.annotations(world.name).get(hami.REGISTER)))
    assert [(each["id"], each["devmem"]) for each in registered] == [(uuid_of(0), 40960), (uuid_of(1), 40960)]
    cluster.annotate(world.name, f"{hami.HANDSHAKE}=Requesting_2026-01-01 00:00:00")
    eventually(lambda: cluster.annotations(world.name)[hami.HANDSHAKE].startswith("Reported"))


def test_each_container_gets_its_slot_and_the_last_lifts_the_lock(world, cluster, plugin):
    earlier = bind(world, cluster, "earlier", f"{uuid_of(0)},NVIDIA,1,1:;", at=0)
    slots = f"{uuid_of(1)},NVIDIA,3000,30:;;{uuid_of(0)},NVIDIA,10,5:{uuid_of(1)},NVIDIA,20,5:;"
    notes = bind(world, cluster, "locked", slots, ("first", "sidecar", "second"))

    assert allocate(plugin) == (
        ["/dev/nvidia1"],
        {"CUDA_DEVICE_MEMORY_LIMIT_0": "3000m", "CUDA_DEVICE_SM_LIMIT": "30"},
    )
    assert (notes()[hami.PHASE], hami.LOCK in cluster.annotations(world.name)) == ("allocating", True)
    cards, limits = allocate(plugin, 2)
    assert (cards, limits["CUDA_DEVICE_MEMORY_LIMIT_1"]) == (["/dev/nvidia0", "/dev/nvidia1"], "20m")
    assert (notes()[hami.PHASE], hami.LOCK in cluster.annotations(world.name)) == ("success", False)
    assert earlier()[hami.PHASE] == "allocating"


def test_no_container_starts_without_limits(world, cluster, host, plugin):
    with pytest.raises(grpc.RpcError, match="did HAMi's scheduler place it"):
        allocate(plugin)
    for name, slots, complaint in (
        ("garbled", "nonsense;", "is not a list of uuid,type,MiB,cores"),
        ("elsewhere", "GPU-other,NVIDIA,1,1:;", "not a healthy GPU of this node"),
        ("unlimited", f"{uuid_of(0)},NVIDIA,1,1:;", "without limits: /usr/local/vgpu/libvgpu.so"),
    ):
        notes = bind(world, cluster, name, slots)
        if name == "unlimited":
            (host.root / "usr/local/vgpu/libvgpu.so").write_bytes(b"")
        with pytest.raises(grpc.RpcError, match=complaint):
            allocate(plugin)
        assert (notes()[hami.PHASE], hami.LOCK in cluster.annotations(world.name)) == ("failed", False)
