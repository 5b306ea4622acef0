"""The chart's objects and its cleanup Job, against the real API server. The Nodes are made up."""

import json
import shutil
import subprocess
import sys

import pytest
import yaml

from agent.cluster.api import ApiError
from tests.lab.control_plane import CHART
from tests.support.waiting import becomes, eventually

NAMESPACE = "--namespace=accelnode"
# No pod of these releases is meant to run.
IDLE = NAMESPACE, "--set=nodeSelector.nowhere=ever,cleanup.enabled=false"
CONFINED = "the accelnode agent on own may change only what belongs to that node"


@pytest.fixture
def add_node(cluster):
    names = []

    def add(name, labels=None, ready="True"):
        names.append(name)
        node = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name, "labels": labels or {}}}
        status = {"conditions": [{"type": "Ready", "status": ready}]}
        cluster.kubectl("create", "-f", "-", stdin=node | {"status": status})

    yield add
    for name in names:
        cluster.kubectl("delete", "pods", NAMESPACE, "--force", f"--field-selector=spec.nodeName={name}")
        cluster.kubectl("delete", "node", name)


def test_the_server_takes_every_example(cluster):
    extras = "--set=runtimeClass.create=true,drivers.mellanox.image=ofed,drivers.nvidia.waitFor=/run/a"
    for example in (CHART / "examples").glob("*.yaml"):
        text = cluster.helm("template", "example", CHART, NAMESPACE, "--values", example, extras)
        # ServiceMonitor needs the Prometheus Operator's CRD, which is not installed.
        items = [each for each in yaml.safe_load_all(text) if each and each["kind"] != "ServiceMonitor"]
        everything = {"apiVersion": "v1", "kind": "List", "items": items}
        output = cluster.kubectl(
            "apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=everything
        )
        assert output.count("(server dry run)") == len(items)


@pytest.fixture
def confined(cluster, add_node):
    """Installs the chart in a mode, and gives an `Api` with the token of an agent's pod on the Node `own`."""

    def api_with(*binding):
        token = cluster.kubectl("create", "token", "confined-accelnode", NAMESPACE, *binding)
        return cluster.api(token.strip())

    def install(mode):
        cluster.helm(
            "install", "confined", CHART, *IDLE, f"--set=crds.install=false,config.allocation.mode={mode}"
        )
        for name in ("own", "other"):
            add_node(name)
            spec = json.dumps({"spec": {"nodeName": name, "serviceAccountName": "confined-accelnode"}})
            cluster.kubectl("run", name, NAMESPACE, "--image=none", f"--overrides={spec}")
        api = api_with("--bound-object-kind=Pod", "--bound-object-name=own")
        eventually(
            lambda: CONFINED in annotate(api, "/api/v1/nodes/other"), 60, 0.2
        )  # a new admission policy takes a moment to apply
        return api, api_with()

    yield install
    cluster.helm("uninstall", "confined", NAMESPACE, "--ignore-not-found")


def answer(api, method, path, body=None):
    try:
        api.request(method, path, None, body, f"application/{'merge-patch+' * (method == 'PATCH')}json")
    except ApiError as error:
        return str(error)
    return "allowed"


def annotate(api, path):
    return answer(api, "PATCH", path, {"metadata": {"annotations": {"example.com/a": "b"}}})


def test_an_agent_may_patch_only_its_own_node_and_its_pods(confined):
    api, unbound = confined("hami")
    for path in ("nodes/{}", "nodes/{}/status", "namespaces/accelnode/pods/{}"):
        assert annotate(api, f"/api/v1/{path}".format("own")) == "allowed"
        assert CONFINED in annotate(api, f"/api/v1/{path}".format("other"))
    assert "names no node" in annotate(unbound, "/api/v1/nodes/own")


def test_an_agent_may_write_only_its_own_nodes_slices(confined, cluster):
    def resource_slice(name, **where):
        pool = {"name": name, "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": "test.example.com", "pool": pool, **where}
        kind = {"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice"}
        return kind | {"metadata": {"name": name}, "spec": spec}

    api, _ = confined("dra")
    path = "/apis/resource.k8s.io/v1/resourceslices"
    assert answer(api, "POST", path, resource_slice("own", nodeName="own")) == "allowed"
    assert answer(api, "PUT", f"{path}/own", cluster.get(f"{path}/own")) == "allowed"
    assert answer(api, "DELETE", f"{path}/own") == "allowed"
    assert CONFINED in answer(api, "POST", path, resource_slice("all", allNodes=True))
    assert CONFINED in answer(api, "POST", path, resource_slice("other", nodeName="other"))
    cluster.kubectl("create", "-f", "-", stdin=resource_slice("other", nodeName="other"))
    try:
        assert CONFINED in answer(api, "PUT", f"{path}/other", cluster.get(f"{path}/other"))
        assert CONFINED in answer(api, "DELETE", f"{path}/other")
    finally:
        cluster.kubectl("delete", "resourceslice", "other")


def test_an_upgrade_upgrades_the_crd_and_uninstalling_can_keep_it(cluster, tmp_path):
    # Move the CRD to another API group, because other tests use the real CRD.
    chart = shutil.copytree(CHART, tmp_path / "chart")
    source, name = chart / "files/podusagemonitor.yaml", "podusagemonitors.example.com"
    newer = source.read_text().replace("accelnode.io", "example.com").replace("[pm]", "[]")
    source.write_text(newer.replace("maximum: 86400", "maximum: 60"))
    try:
        cluster.helm("install", "crd", chart, *IDLE)
        source.write_text(newer)
        cluster.helm("upgrade", "crd", chart, *IDLE, "--set=crds.keep=true")
        cluster.helm("uninstall", "crd", NAMESPACE)
        assert "maximum: 86400" in cluster.kubectl("get", "crd", name, "--output=yaml")
    finally:
        cluster.helm("uninstall", "crd", NAMESPACE, "--ignore-not-found")
        cluster.kubectl("delete", "crd", name, "--ignore-not-found")


def test_cleanup_names_the_nodes_that_it_could_not_clean(cluster, add_node, tmp_path):
    def pods():
        found = cluster.get("/api/v1/namespaces/accelnode/pods?labelSelector=accelnode.io/sweep")["items"]
        return {pod["spec"]["nodeName"]: pod["metadata"]["name"] for pod in found}

    for name in ("clean", "failing", "down"):
        add_node(name, {"accelnode.io/wait": "false", "pool": "a"}, ready=str(name != "down"))
    add_node("untouched", {"pool": "a"})
    add_node("elsewhere", {"accelnode.io/wait": "false", "pool": "b"})
    spec = {"containers": [{"name": "cleanup", "image": "none"}], "restartPolicy": "Never"}
    template = tmp_path / "pod.json"
    template.write_text(json.dumps({"name": "cleanup", "namespace": "accelnode", "labels": {}, "spec": spec}))
    options = "--kubeconfig", cluster.directory / "admin.conf", "--selector=pool=a"
    command = [sys.executable, "-m", "agent", "cleanup-nodes", template, *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            becomes(lambda: set(pods()), {"clean", "failing"}, 60, 0.2)
            evicted = {"phase": "Failed", "message": "The node was low on memory."}
            for node, status in ("clean", {"phase": "Succeeded"}), ("failing", evicted):
                patch = "--subresource=status", "--patch", json.dumps({"status": status})
                cluster.kubectl("patch", "pod", pods()[node], NAMESPACE, *patch)
            output = job.communicate(timeout=60)[0]
        finally:
            job.kill()
    assert output.splitlines()[:3] == [
        "down was not cleaned: it is not Ready",
        "failing was not cleaned: The node was low on memory.",
        "Cleaned 1 of 3 nodes.",
    ]
    assert (job.returncode, pods()) == (1, {})
