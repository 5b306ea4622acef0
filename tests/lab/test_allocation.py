"""What a container gets from the real kubelet and containerd, under plain runc."""

import json

import pytest

from agent.allocation import hami
from tests.lab.machine import ALLOCATABLE, becomes, soon
from tests.support.agent import samples

GPU = {"nvidia.com/gpu": 1}


def values(words, key):
    return {word.removeprefix(f"{key}=") for word in words if word.startswith(f"{key}=")}


def gpus(node):
    return {each["address"]: each for each in node.devices() if each["vendor"] == "nvidia"}


def test_nvidia_smi_runs_on_the_injected_library_and_sees_only_its_gpu(node):
    script = "nvidia-smi; ls /usr/lib64"
    by_cdi = node.start_pod("cdi", GPU, script)
    assert "libnvidia-ml.so.570.133.20" in by_cdi
    node.configure(allocation={"delivery": "mounts"}, vendors={"hygon": {"replicas": 2}})
    becomes(node.allocatable, ALLOCATABLE | {"hygon.com/dcu": "4"})  # shows that the edit took effect
    by_mounts = node.start_pod("mounts", GPU, script)
    # No mount names a version, because the kubelet would replay that mount after a driver upgrade.
    assert "libnvidia-ml.so.570.133.20" not in by_mounts

    assert values(by_cdi, "driver") == values(by_mounts, "driver") == {"570.133.20"}
    assert sorted([*values(by_cdi, "gpu"), *values(by_mounts, "gpu")]) == ["/dev/nvidia0", "/dev/nvidia1"]
    node.sh("systemctl daemon-reload")  # revokes device access that a hook granted without runc
    container = node.life("cdi")[0].removeprefix("containerd://")
    again = node.sh(f"ctr -n k8s.io tasks exec --exec-id again {container} nvidia-smi").split()
    assert values(again, "gpu") == values(by_cdi, "gpu")


def test_one_card_with_ten_replicas_runs_several_pods_after_an_edit(node):
    node.start_pod("bystander", {"cambricon.com/mlu": 1})
    before = node.agent_pid(), node.life("bystander")
    node.configure(vendors={"nvidia": {"replicas": 10, "exclude": ["0002:03:00.0"]}})
    becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "10"})
    for name in "abc":
        node.create_pod(name, GPU, "nvidia-smi")
    assert [values(node.pod_output(name), "gpu") for name in "abc"] == [
        set(gpus(node)["0001:03:00.0"]["deviceNodes"])
    ] * 3
    assert (node.agent_pid(), node.life("bystander")) == before


def test_a_pod_opens_the_rdma_device_of_its_pool(node):
    pool = {"resourceName": "rail_2", "rdmaHcaMax": 5, "selectors": {"ifNames": ["ib2f0"]}}
    node.write("/tmp/config.json", json.dumps({"periodicUpdateInterval": 300, "configList": [pool]}))
    node.configure(rdma={"sharedConfig": "/tmp/config.json"})
    becomes(node.allocatable, ALLOCATABLE | {"rdma/rdma_shared_device_a": "0", "rdma/rail_2": "5"})
    opened = node.start_pod(
        "rdma", {"rdma/rail_2": 1}, "for node in /dev/infiniband/*; do : <>$node; echo $node; done"
    )
    (nic,) = (each for each in node.devices() if each["address"] == "0002:04:00.0")
    assert opened == {*nic["deviceNodes"], "/dev/infiniband/rdma_cm", "FINISHED"}


@pytest.fixture
def hami_node(node):
    node.configure(allocation={"mode": "hami"})
    becomes(lambda: node.reason("nvidia.device-plugin"), "limiter-missing")
    node.sh("mkdir /usr/local/vgpu; cp /usr/lib64/libvgpu.so /usr/local/vgpu")
    try:
        node.write("/usr/local/vgpu/ld.so.preload", "/usr/local/vgpu/libvgpu.so\n")
        becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "20"})
        yield node
    finally:
        node.sh("systemctl stop other-plugin || :; rm -r /usr/local/vgpu")


def test_a_hami_pod_gets_its_limits_and_a_second_plugin_comes_and_goes(hami_node, cluster):
    def findings():
        return {each["code"]: each["evidence"] for each in node.status()["findings"]}

    node = hami_node
    registered = soon(lambda: cluster.annotations().get(hami.REGISTER))
    chosen = gpus(node)["0002:03:00.0"]
    assert [(each["id"], each["count"], each["devmem"]) for each in json.loads(registered)][1] == (
        chosen["uuid"],
        10,
        81559,
    )

    # What HAMi's scheduler writes before it binds a pod.
    cluster.annotate("lab", f"{hami.LOCK}=2026-01-01T00:00:00Z,default,limited")
    notes = {hami.NODE: "lab", hami.BIND_TIME: "1", hami.PHASE: "allocating"}
    notes[hami.TO_ALLOCATE] = f"{chosen['uuid']},NVIDIA,3000,30:;"
    node.create_pod("limited", GPU, "nvidia-smi; env", annotations=notes, nodeName="lab")
    seen = node.pod_output("limited")
    assert {"limited=3000m", "CUDA_DEVICE_SM_LIMIT=30"} <= seen
    assert values(seen, "gpu") == set(chosen["deviceNodes"])
    assert node.pod("limited")["metadata"]["annotations"][hami.PHASE] == "success"
    assert hami.LOCK not in cluster.annotations()
    stored = json.loads(node.sh("cat /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"))["Data"]
    uid = node.pod("limited")["metadata"]["uid"]
    (booked,) = (each["DeviceIDs"] for each in stored["PodDeviceEntries"] if each["PodUID"] == uid)
    assert booked == {"-1": [f"{chosen['uuid']}-0"]}  # a share of the chosen card, on no NUMA node

    node.start_other_plugin("nvidia.com/gpu", "/dev/nvidia0", "/dev/nvidia1")
    becomes(lambda: node.reason("nvidia.device-plugin"), "displaced")
    becomes(
        lambda: [card["health"] for card in json.loads(cluster.annotations()[hami.REGISTER])], [False] * 2
    )
    assert "x.sock" in findings()["displaced"]
    (series,) = (name for name in samples(node.get("/metrics")) if "resource_displaced" in name)
    assert "x.sock" in series
    node.start_pod("unlimited", GPU)
    soon(lambda: "default/unlimited," in findings().get("unlimited-pods", ""))
    soon(lambda: any("without HAMi's limits" in event["message"] for event in cluster.events()))

    node.sh("systemctl stop other-plugin")
    cluster.kubectl("delete", "pod", "unlimited")
    becomes(lambda: cluster.annotations().get(hami.REGISTER), registered)
    becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "20"})
