"""The chart's DeviceClasses with the real API server and scheduler. The test plays the kubelet."""

import json
import signal

import pytest
import yaml

from agent.local.store import Store
from agent.persistence.memory import Card, Memory
from tests.lab.control_plane import CHART, ControlPlane
from tests.lab.prepare import REPOSITORY
from tests.lab.test_claim_protocol import prepare
from tests.support.host import uuid_of
from tests.support.instances import create_instance, destroy_instance
from tests.support.waiting import becomes, eventually

API = "/apis/resource.k8s.io/v1"
GPU, SMALL = "nvidia.com/gpu", "nvidia.com/mig-1g.5gb"
LONG = f"{'sub.' * 15}example.com/t4"
CONFIG = {
    "allocation": {"mode": "dra"},
    "vendors": {"nvidia": {"migStrategy": "mixed", "resourceByModel": {"*T4": LONG}}},
}


def classes(cluster, *options):
    values = {"config": CONFIG, "dra": {"extendedResources": {"names": [SMALL]}}}
    (file := cluster.directory / "values.json").write_text(json.dumps(values))
    options += f"--values={file}", "--show-only=templates/deviceclasses.yaml"
    items = list(filter(None, yaml.safe_load_all(cluster.helm("template", "classes", CHART, *options))))
    return {"apiVersion": "v1", "kind": "List", "items": items}


def published(cluster):
    slices = cluster.get(f"{API}/resourceslices")["items"]
    devices = (device for each in slices for device in each["spec"]["devices"])
    return {each["attributes"]["uuid"]["string"]: each for each in devices if "uuid" in each["attributes"]}


def set_status(cluster, name, **status):
    patch = "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': status})}"
    cluster.kubectl("patch", "node", name, *patch)


@pytest.fixture
def mig_node(world, cluster, host, kubelet):
    """Three GPUs: one with two MIG instances (NVML has named a third, now gone), a whole one, and a T4."""
    host.add_gpu("0000:47:00.0", 1)
    host.add_gpu("0000:48:00.0", 2, model="Tesla T4")
    listed = [create_instance(host, *each) for each in ((1, "3g.20gb"), (2, "1g.5gb"), (3, "1g.5gb"))]
    destroy_instance(host, 3)
    traits = {"partitions": " ".join(listed), "partition.3g.20gb.memory": "20096"}
    world.agent.state_dir.mkdir(exist_ok=True)
    card = Card("nvidia", uuid_of(0), uuid_of(0), traits=traits)
    Store(world.agent.state_dir).save(Memory(cards={"0000:0f:00.0": card}))
    host.write("/proc/70/comm", "kubelet")
    host.write("/proc/70/cmdline", "kubelet\0--feature-gates=DRAExtendedResource=true")
    (kubelet.root / "plugins_registry").mkdir()
    world.create()
    set_status(cluster, world.name, allocatable={"pods": "20"}, nodeInfo={"kubeletVersion": "v1.34.3"})
    cluster.kubectl("create", "-f", "-", stdin=(everything := classes(cluster)))
    options = "--kubelet-dir", kubelet.root, "--cdi-dir", world.agent.directory / "cdi"
    world.restart = lambda: (world.agent.stop(), world.start(json.dumps(CONFIG), *options))
    world.start(json.dumps(CONFIG), *options)
    becomes(lambda: published(cluster).keys(), {"MIG-1", "MIG-2", uuid_of(1), uuid_of(2)}, 60, 0.2)
    yield world
    world.agent.stop()
    cluster.kubectl("delete", "pods", "--all", "--force")
    cluster.kubectl("delete", "resourceclaims,resourceclaimtemplates,resourceslices", "--all")
    cluster.kubectl("delete", "-f", "-", stdin=everything)


def create_pod(cluster, node, name, limits=None, template=None):
    container = {"name": "main", "image": "none", "resources": {"limits": limits or {}}}
    selector = {"key": "metadata.name", "operator": "In", "values": [node.name]}
    required = {"nodeSelectorTerms": [{"matchFields": [selector]}]}
    spec = {
        "containers": [container],
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": required}},
        "resourceClaims": [{"name": "own", "resourceClaimTemplateName": template}] if template else [],
    }
    eventually(lambda: cluster.create("v1", "Pod", name, spec=spec))


def claim_of(cluster, pod):
    """Waits for the pod to be bound. Returns its claim and the UUIDs of the claim's devices."""

    def bound():
        found = cluster.get(f"/api/v1/namespaces/default/pods/{pod}")
        assert "nodeName" in found["spec"], found["status"]
        return found["status"]

    status = eventually(bound, 60, 0.2)
    name = (status.get("extendedResourceClaimStatus") or status["resourceClaimStatuses"][0])[
        "resourceClaimName"
    ]
    claim = cluster.get(f"{API}/namespaces/default/resourceclaims/{name}")
    names = {result["device"] for result in claim["status"]["allocation"]["devices"]["results"]}
    uuids = [uuid for uuid, device in published(cluster).items() if device["name"] in names]
    return {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}, uuids


def waits(cluster, pod, why="cannot allocate all claims"):
    def conditions():
        status = cluster.get(f"/api/v1/namespaces/default/pods/{pod}")["status"]
        assert why in str(status.get("conditions")), status
        return True

    return eventually(conditions, 60, 0.2)


def test_a_pod_gets_what_the_device_plugin_would_give_it(mig_node, cluster, kubelet):
    for pod, resource, uuid in (("a", GPU, uuid_of(1)), ("b", SMALL, "MIG-2"), ("c", LONG, uuid_of(2))):
        create_pod(cluster, mig_node, pod, {resource: 1})
        claim, given = claim_of(cluster, pod)
        assert (given, prepare(kubelet, claim)) == ([uuid], [published(cluster)[uuid]["name"]])
    create_pod(cluster, mig_node, "d", {GPU: 1})  # only a MIG instance is still free
    assert waits(cluster, "d")


def test_a_kubelet_without_the_gate_gets_no_pod_that_it_would_start_without_devices(mig_node, cluster, host):
    host.write("/proc/70/cmdline", "kubelet")
    mig_node.restart()
    becomes(lambda: {"resource" in each["attributes"] for each in published(cluster).values()}, {False}, 60)
    create_pod(cluster, mig_node, "a", {GPU: 1})
    assert waits(cluster, "a")
    set_status(cluster, mig_node.name, nodeInfo={"kubeletVersion": "v1.36.0"})
    mig_node.restart()
    assert claim_of(cluster, "a")[1] == [uuid_of(1)]


def test_on_1_34_a_node_must_not_list_the_resource_even_as_0(mig_node, cluster):
    set_status(cluster, mig_node.name, allocatable={GPU: "0"}, capacity={GPU: "0"})
    create_pod(cluster, mig_node, "a", {GPU: 1})
    assert waits(cluster, "a", f"Insufficient {GPU}")
    set_status(cluster, mig_node.name, allocatable={GPU: None}, capacity={GPU: None})
    assert claim_of(cluster, "a")[1] == [uuid_of(1)]


def test_a_node_with_a_device_plugin_is_scheduled_as_before(mig_node, cluster):
    set_status(cluster, mig_node.name, allocatable={"hygon.com/dcu": "1"})
    for pod in "ab":
        create_pod(cluster, mig_node, pod, {"hygon.com/dcu": 1})
    assert waits(cluster, "b", "Insufficient hygon.com/dcu")
    assert cluster.get("/api/v1/namespaces/default/pods/a")["spec"]["nodeName"] == mig_node.name
    assert cluster.get(f"{API}/resourceclaims")["items"] == []


def test_slices_follow_the_layout_and_a_claim_of_the_last_one_keeps_its_card(
    mig_node, cluster, host, kubelet
):
    template, _ = yaml.safe_load_all((REPOSITORY / "packaging/examples/dra-mig.yaml").read_text())
    cluster.kubectl("create", "-f", "-", stdin=template)
    create_pod(cluster, mig_node, "a", template="mig")
    claim, given = claim_of(cluster, "a")
    before = published(cluster)
    assert (given, prepare(kubelet, claim)) == (["MIG-1"], [before["MIG-1"]["name"]])
    assert before["MIG-1"]["capacity"] == {"memory": {"value": "20096Mi"}}

    destroy_instance(host, 1)
    create_instance(host, 3, "1g.5gb")
    mig_node.agent.process.send_signal(signal.SIGHUP)
    becomes(lambda: published(cluster).keys(), {uuid_of(1), uuid_of(2)}, 60, 0.2)
    assert "partitioned differently" in prepare(kubelet, claim)

    # No kubelet tells the agent to unprepare the claim.
    cluster.kubectl("delete", "pod/a", f"resourceclaim/{claim['name']}", "--force")
    mig_node.restart()
    becomes(lambda: published(cluster).keys(), {"MIG-2", "MIG-3", uuid_of(1), uuid_of(2)}, 60, 0.2)
    assert published(cluster)["MIG-2"] == before["MIG-2"]


def test_a_resource_that_another_drivers_class_has_is_left_to_it(cluster):
    def names():
        rendered = classes(cluster, "--dry-run=server", "--set=crds.install=false")["items"]
        return {each["spec"].get("extendedResourceName") for each in rendered}

    before = names()
    cluster.create("resource.k8s.io/v1", "DeviceClass", "gpu.nvidia.com", spec={"extendedResourceName": GPU})
    try:
        assert before - names() == {GPU}
    finally:
        cluster.kubectl("delete", "deviceclass", "gpu.nvidia.com")


class Ungated(ControlPlane):
    gates = ""
    address = service_address = "10.97.0.1"


def test_a_cluster_without_the_gate_takes_the_classes_and_drops_the_name(loopback, tmp_path):
    with Ungated.beside(tmp_path) as plane:
        plane.kubectl("create", "-f", "-", stdin=(everything := classes(plane)))
        stored = plane.get(f"{API}/deviceclasses")["items"]
    assert any("extendedResourceName" in each["spec"] for each in everything["items"])
    assert [each["spec"].keys() for each in stored] == [{"selectors"}] * len(everything["items"])
