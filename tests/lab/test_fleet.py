"""`kubectl accelnode` and node groups, with real kubectl and several agents on the real API server."""

import json
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.lab.machine import ALLOCATABLE, becomes, soon
from tests.support.agent import Agent
from tests.support.faults import log, xid
from tests.support.fleet import server
from tests.support.host import FakeHost

MINE = "--selector=fleet=test"
SERVERS = {
    "gpu-a": {},
    "gpu-b": {},
    "gpu-faulty": {},
    "gpu-short": {"gpus": 1},
    "gpu-slow": {"rates": (400, 100), "firmware": "28.39.1002"},
}


@pytest.fixture(scope="module")
def fleet(cluster):
    """Five agents on snapshots, and three more Nodes: garbled summary, first release, and no agent."""
    ours = {
        "accelnode.io/wait": "false",
        "accelnode.io/nvidia.model": "A100",
        "accelnode.io/nvidia.count": "2",
    }
    others = {
        "garbled": (
            ours | {"accelnode.io/health": "ok"},
            {"accelnode.io/summary": '{"formatVersion": \x1b[2J'},
        ),
        "first-release": (ours, {}),
        "bare": ({}, {}),
    }
    with ExitStack() as stack:
        stack.callback(cluster.kubectl, "delete", "nodes", MINE)
        for name, (labels, annotations) in (dict.fromkeys(SERVERS, ({}, {})) | others).items():
            metadata = {"name": name, "labels": labels | {"fleet": "test"}, "annotations": annotations}
            status = {"conditions": [{"type": "Ready", "status": "True"}]}
            node = {"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status}
            cluster.kubectl("create", "-f", "-", stdin=node)
        for name, differences in SERVERS.items():
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            host = server(FakeHost(directory / "host"), **differences)
            log(host, *[xid(79)] * (name == "gpu-faulty"))
            (directory / "kubeconfig").write_text(cluster.kubeconfig("accelnode"))
            agent = Agent(host, directory)
            stack.callback(agent.stop)
            agent.start("--node-name", name, "--kubeconfig", directory / "kubeconfig")
        for name in SERVERS:
            soon(lambda name=name: "accelnode.io/health" in cluster.labels(name) and cluster.condition(name))
        yield


def rows(done):
    assert done.returncode == 0, done.stderr
    return [line.split(maxsplit=2) for line in done.stdout.splitlines()[1:]]


def test_the_plugin_lists_an_unhealthy_node_first(fleet, cluster):
    listed = rows(done := cluster.plugin("nodes", MINE))
    assert [row[:2] for row in listed] == [
        *(
            ["gpu-faulty", "failed"],
            ["gpu-slow", "degraded"],
            ["first-release", "unknown"],
            ["garbled", "ok"],
        ),
        *(["gpu-a", "ok"], ["gpu-b", "ok"], ["gpu-short", "ok"], ["bare", "unknown"]),
    ]
    reasons = "0000:0f:00.0 has a fatal fault, xid-79", "runs at 100 Gb/s", "earlier release", "is garbled"
    assert [reason in row[2] for reason, row in zip(reasons, listed, strict=False)] == [True] * 4
    assert "\x1b" not in done.stdout
    as_json, as_yaml = (cluster.plugin("nodes", MINE, "-o", form).stdout for form in ("json", "yaml"))
    assert json.loads(as_json) == yaml.safe_load(as_yaml)
    faults = {name: cluster.condition(name, "AcceleratorFault")["status"] for name in SERVERS}
    assert faults == dict.fromkeys(SERVERS, "False") | {"gpu-faulty": "True"}


def test_an_outlier_is_named(fleet, cluster):
    assert [" ".join(row) for row in rows(cluster.plugin("outliers", MINE))[:4]] == [
        "gpu-faulty nvidia GPUDirect none; 4 of 5 have peermem",
        "gpu-short 1 NVIDIA A100-SXM4-40GB; 4 of 5 have 2",
        "gpu-slow ConnectX-7 firmware 28.39.1002; 4 of 5 have 28.43.2026",
        "gpu-slow ConnectX-7 ports at 1 x 100 Gb/s, 1 x 400 Gb/s; 4 of 5 have 2 x 400 Gb/s",
    ]
    left_out = json.loads(cluster.plugin("outliers", MINE, "-o", "json").stdout)["notCompared"]
    assert [each["name"] for each in left_out] == ["first-release", "garbled"]


def test_the_fleet_views_need_only_to_list_nodes_and_a_missing_permission_is_a_plain_line(fleet, cluster):
    refused = cluster.plugin("--as", "viewer", "nodes")
    assert (refused.returncode, refused.stderr.splitlines()[-1]) == (1, "error: the nodes cannot be listed")
    assert 'User "viewer" cannot list resource "nodes"' in refused.stderr
    cluster.kubectl("create", "clusterrole", "viewer", "--verb=list", "--resource=nodes")
    cluster.kubectl("create", "clusterrolebinding", "viewer", "--clusterrole=viewer", "--user=viewer")
    try:
        becomes(lambda: cluster.plugin("nodes", "--as=viewer").returncode, 0)
        for view in (["outliers"], ["rollout", "status"]):
            assert cluster.plugin(*view, "--as=viewer", "--context=lab").returncode == 0
        refused = cluster.plugin("doctor", "gpu-a", "--as=viewer")
        assert (refused.returncode, "the pods cannot be listed" in refused.stderr) == (1, True)
    finally:
        cluster.kubectl("delete", "clusterrole,clusterrolebinding", "viewer")
    assert "gpu-a has no agent's pod" in cluster.plugin("doctor", "gpu-a").stderr


def test_a_node_group_changes_a_nodes_replicas_under_a_running_pod(node, cluster):
    shared = {"name": "shared", "selector": "pool=shared", "config": {"vendors": {"nvidia": {"replicas": 4}}}}
    node.configure(nodeGroups=[shared])
    node.start_pod("steady", {"nvidia.com/gpu": 1}, "exec 3</dev/nvidiactl")
    steady, agent = node.life("steady"), node.agent_pid()
    cluster.kubectl("label", "node", "lab", "pool=shared")
    try:
        # The pod holds a whole card, so that card's replicas are withheld until the pod ends.
        becomes(node.allocatable, ALLOCATABLE | {"nvidia.com/gpu": "4"})
        assert cluster.node()["status"]["capacity"]["nvidia.com/gpu"] == "8"
        assert (cluster.labels()["accelnode.io/node-group"], node.status()["nodeGroup"]) == (
            "shared",
            "shared",
        )
    finally:
        cluster.kubectl("label", "node", "lab", "pool-")
    becomes(node.allocatable, ALLOCATABLE)
    assert "accelnode.io/node-group" not in cluster.labels()
    assert (node.life("steady"), node.agent_pid()) == (steady, agent)
