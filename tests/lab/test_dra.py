"""Claims from the shipped examples, with the real scheduler and kubelet."""

import json

import pytest
import yaml

from tests.lab.control_plane import CHART
from tests.lab.machine import ALLOCATABLE, becomes, soon
from tests.lab.prepare import REPOSITORY
from tests.support.agent import samples

CARDS = 2 + 2 + 2 + 3 + 2
SCRIPT = "for node in /dev/* /dev/*/*; do echo $node; done; env"


@pytest.fixture(scope="module")
def examples(cluster):
    options = "--set=config.allocation.mode=dra", "--show-only=templates/deviceclasses.yaml"
    texts = [cluster.helm("template", "dra", CHART, *options)]
    texts += [path.read_text() for path in REPOSITORY.glob("packaging/examples/dra-*.yaml")]
    texts.append(
        (REPOSITORY / "packaging/examples/dra-pair.yaml")
        .read_text()
        .replace("nvidia", "cambricon")
        .replace("name: pair", "name: mlu-pair")
    )
    items = [each for text in texts for each in yaml.safe_load_all(text) if each and each["kind"] != "Pod"]
    everything = {"apiVersion": "v1", "kind": "List", "items": items}
    cluster.kubectl("create", "-f", "-", stdin=everything)
    yield
    cluster.kubectl("delete", "-f", "-", stdin=everything)
    cluster.kubectl("delete", "resourceclaims", "--all")


def slices(cluster):
    return cluster.get("/apis/resource.k8s.io/v1/resourceslices")["items"]


def offered(cluster):
    return {device["name"] for each in slices(cluster) for device in each["spec"]["devices"]}


def claim(node, pod, template):
    node.create_pod(
        pod, {}, SCRIPT, resourceClaims=[{"name": "devices", "resourceClaimTemplateName": template}]
    )


def given(node, pod):
    words = node.pod_output(pod)
    return [device for device in node.devices() if words & set(device["deviceNodes"])]


def is_pending(node, pod):
    return "cannot allocate all claims" in str(node.pod(pod)["status"].get("conditions"))


@pytest.fixture
def dra_node(node, examples, cluster):
    node.configure(allocation={"mode": "dra"}, maintenance={"force": True})
    becomes(lambda: len(offered(cluster)), CARDS)
    becomes(node.allocatable, dict.fromkeys(ALLOCATABLE, "0"))
    return node


@pytest.mark.parametrize(("template", "vendor"), [("pair", "nvidia"), ("mlu-pair", "cambricon")])
def test_two_pods_each_get_an_accelerator_and_the_nic_on_its_switch(dra_node, template, vendor):
    node, domains = dra_node, set()
    for pod in "ab":
        claim(node, pod, template)
    for pod in "ab":
        cards = {device["vendor"]: device for device in given(node, pod)}
        assert (cards.keys(), len(given(node, pod))) == ({vendor, "mellanox"}, 2)
        (domain,) = {card["address"][:4] for card in cards.values()}  # one switch per PCI domain
        domains.add(domain)
        assert f"NCCL_IB_HCA=={cards['mellanox']['rdmaDevices'][0]}" in node.pod_output(pod)
    assert domains == {"0001", "0002"}


@pytest.mark.slow
def test_a_pod_without_a_claim_gets_the_resources_that_it_names_once_the_kubelet_can(dra_node, cluster):
    node, config = dra_node, "/etc/kubernetes/kubelet.yaml"
    # On 1.34 the Node must not list the device-plugin resources, not even as 0. Deleting the kubelet's
    # checkpoint avoids waiting for it to drop them.
    node.sh("systemctl stop kubelet; rm /var/lib/kubelet/device-plugins/kubelet_internal_checkpoint")
    gone = dict.fromkeys(("capacity", "allocatable"), dict.fromkeys(ALLOCATABLE))
    patch = "--subresource=status", "--type=merge", f"--patch={json.dumps({'status': gone})}"
    cluster.kubectl("patch", "node", "lab", *patch)
    node.sh(f"sed -i.kept 's/, DRAExtendedResource: true//' {config}; systemctl start kubelet")
    try:
        becomes(lambda: (len(offered(cluster)), '"resource"' in json.dumps(slices(cluster))), (CARDS, False))
        node.create_pod("plain", {"nvidia.com/gpu": 1, "hygon.com/dcu": 1}, f"nvidia-smi; {SCRIPT}")
        soon(lambda: is_pending(node, "plain"))
    finally:
        node.sh(f"mv {config}.kept {config}; systemctl restart kubelet")
    assert sorted(device["vendor"] for device in given(node, "plain")) == ["hygon", "nvidia"]
    assert "driver=570.133.20" in node.pod_output("plain")
    # The agent must not mistake this pod for one from device-plugin mode, or for another plugin's.
    becomes(lambda: (node.reason("nvidia.device-plugin"), len(offered(cluster))), ("serving", CARDS))
    assert json.loads(node.sh("accelnode reload nvidia -o json"))["result"] == "done"
    assert node.pods() == []


@pytest.mark.slow
def test_restarts_lose_nothing_and_faults_and_reloads_reach_claims(dra_node, cluster):
    def health():
        statuses = node.pod("model")["status"]["containerStatuses"][0].get("allocatedResourcesStatus", ())
        return [each["health"] for status in statuses for each in status.get("resources", ())]

    node = dra_node
    claim(node, "four", "four-pairs")
    # A 1.34 kubelet shows health only if the pod's name for a claim is also the ResourceClaim's name.
    template = cluster.get("/apis/resource.k8s.io/v1/namespaces/default/resourceclaimtemplates/by-model")
    cluster.create("resource.k8s.io/v1", "ResourceClaim", "gpu", spec=template["spec"]["spec"])
    node.create_pod(
        "model", {}, f"nvidia-smi; {SCRIPT}", resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}]
    )
    (gpu,), before = given(node, "model"), node.life("model")
    assert "driver=570.133.20" in node.pod_output("model")
    assert is_pending(node, "four")
    cluster.kubectl("delete", "pod", "four")
    soon(lambda: any("pod=model" in name for name in samples(node.get("/metrics")) if "power_watts" in name))

    published, writes = slices(cluster), cluster.agent_writes()
    node.sh("systemctl restart accelnode")
    soon(lambda: node.status()["ready"])
    assert (slices(cluster), cluster.agent_writes()) == (published, writes)
    node.sh("systemctl stop kubelet")
    cluster.kubectl("delete", "resourceslices", "--all")  # as a kubelet may when it starts
    node.sh("systemctl start kubelet")
    claim(node, "any", "any")
    assert [device["role"] for device in given(node, "any")] == ["accelerator"]
    assert (len(offered(cluster)), node.life("model")) == (CARDS, before)
    cluster.kubectl("delete", "pod", "any")

    node.sh(f"echo {gpu['address']} > /sys/bus/pci/drivers/nvidia/unbind")
    try:
        becomes(lambda: len(offered(cluster)), CARDS - 1)
        becomes(health, ["Unhealthy"])
    finally:
        node.sh(f"echo {gpu['address']} > /sys/bus/pci/drivers/nvidia/bind")
    becomes(lambda: len(offered(cluster)), CARDS)

    node.configure(maintenance={"force": True})
    becomes(lambda: node.reason("nvidia.device-plugin"), "mode-change")
    becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "0"})
    assert offered(cluster) == set()
    assert json.loads(node.sh("accelnode reload nvidia -o json"))["result"] == "done"
    assert node.pods() == []
    soon(node.is_healthy)
