"""Claims against the real API server. The test plays the scheduler and the kubelet."""

import json
import shutil

import pytest

from agent.allocation.offer import DRA_DRIVER
from agent.kubelet.dra import dra
from agent.kubelet.wire import grpc
from tests.support.waiting import becomes, eventually

GPU = "nvidia-0000-0f-00-0"


@pytest.fixture
def start(world, cluster, kubelet):
    def start():
        options = "--kubelet-dir", kubelet.root, "--cdi-dir", world.agent.directory / "cdi"
        world.start("allocation: {mode: dra}", *options)

    (kubelet.root / "plugins_registry").mkdir()
    world.create()
    yield start
    world.agent.stop()
    cluster.kubectl("delete", "pods", "--all", "--force")
    cluster.kubectl("delete", "resourceclaims,resourceslices", "--all")


def allocate(world, cluster, name):
    """A pod, and a claim of the same name that has the GPU. Returns the claim and the pod's UID."""
    spec = {"nodeName": world.name, "containers": [{"name": "main", "image": "none"}]}
    eventually(lambda: cluster.create("v1", "Pod", name, spec=spec))
    pod = cluster.get(f"/api/v1/namespaces/default/pods/{name}")["metadata"]["uid"]
    requests = [{"name": "gpu", "exactly": {"deviceClassName": "nvidia.accelnode.io"}}]
    cluster.create("resource.k8s.io/v1", "ResourceClaim", name, spec={"devices": {"requests": requests}})
    results = [{"request": "gpu", "driver": DRA_DRIVER, "pool": world.name, "device": GPU}]
    status = {
        "allocation": {"devices": {"results": results}},
        "reservedFor": [{"resource": "pods", "name": name, "uid": pod}],
    }
    patch = "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}"
    claim = json.loads(cluster.kubectl("patch", "resourceclaim", name, *patch, "--output=json"))
    return {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}, pod


def prepare(kubelet, claim):
    """The names of the devices, or the error."""
    with grpc.insecure_channel(f"unix:{kubelet.root}/plugins_registry/accelnode-dra.sock") as channel:
        stub = channel.unary_unary("/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/NodePrepareResources")
        answer = stub(dra.Claims(claims=[claim]).SerializeToString(), timeout=60, wait_for_ready=True)
    result = dra.PrepareResponse.FromString(answer).claims[0].result
    return result.error or [device.name for device in result.devices]


def test_a_prepared_claim_needs_no_api_server_after_a_reboot(start, world, cluster, host, kubelet):
    (claim, _), specs = allocate(world, cluster, "early"), world.agent.directory / "cdi"
    start()
    becomes(lambda: prepare(kubelet, claim), [GPU])
    before = {path.name: path.read_text() for path in specs.iterdir()}
    assert claim["uid"] in before["accelnode.io-claim.json"]

    world.agent.stop()
    shutil.rmtree(specs)  # CDI specs are under /run, which a reboot empties
    host.boot("second")
    cluster.stop_api_server()
    try:
        start()
        becomes(lambda: prepare(kubelet, claim), [GPU])
        assert {path.name: path.read_text() for path in specs.iterdir()} == before
    finally:
        cluster.start_api_server()


def test_a_pod_deleted_by_force_keeps_its_card_until_it_has_ended(start, world, cluster, host, kubelet):
    first, pod = allocate(world, cluster, "first")
    start()
    becomes(lambda: prepare(kubelet, first), [GPU])
    host.write("/sys/fs/cgroup/cgroup.controllers")
    host.write(f"/sys/fs/cgroup/kubepods/pod{pod}/cgroup.procs")
    cluster.kubectl("delete", "pod/first", "resourceclaim/first", "--force")

    second, _ = allocate(world, cluster, "second")
    assert prepare(kubelet, second) == f"{GPU} is still held by the claim default/first"
    host.remove(f"/sys/fs/cgroup/kubepods/pod{pod}")
    assert prepare(kubelet, second) == [GPU]


# A sitecustomize.py. While the file `stall` is beside it, writing a state with an unusable card blocks.
SLOW_DISK = """
import pathlib, sys, time
if "run" in sys.orig_argv:
    from agent.daemon.outputs import FileOutputs
    write, stall = FileOutputs.write, pathlib.Path(__file__).with_name("stall")
    def write_late(files, state, *rest):
        while stall.exists() and any(each.trouble for each in state.claimable.values()):
            time.sleep(0.05)
        write(files, state, *rest)
    FileOutputs.write = write_late
"""


def test_a_withdrawn_card_is_refused_while_the_disk_lags(start, world, cluster, host, kubelet, monkeypatch):
    def is_published():
        return GPU in cluster.kubectl("get", "resourceslices", "--output=json")

    (world.agent.directory / "sitecustomize.py").write_text(SLOW_DISK)
    monkeypatch.setenv("PYTHONPATH", str(world.agent.directory))
    claim, _ = allocate(world, cluster, "late")
    start()
    becomes(is_published, True, 60)
    (stall := world.agent.directory / "stall").touch()
    try:
        host.remove("/dev/nvidia0")
        becomes(is_published, False, 60)
        assert prepare(kubelet, claim).startswith(f"{GPU} is not usable: ")
    finally:
        stall.unlink()
