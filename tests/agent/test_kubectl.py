"""`kubectl accelnode`, with a stand-in for kubectl. The lab has the real kubectl."""

import json
import os
import subprocess
import sys
from datetime import datetime, timezone
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

import click
import pytest
import yaml
from click.testing import CliRunner
from msgspec.structs import replace

from agent.cli.kubectl import main, rollout_progress
from agent.cli.kubectl.agents import Agent
from agent.cli.kubectl.client import Kubectl, PluginError
from agent.cli.kubectl.options import without_switch_values
from agent.fleet.leases import TIME
from agent.reporting.documents import status_json
from tests.support.faults import SECOND, cycle, log, xid
from tests.support.fleet import node_of, server
from tests.support.host import FakeHost

ASKED, STATUS = "accelnode.io/reload.nvidia", "accelnode.io/reload-status.nvidia"
HOSTILE = "\x1b]0;title\x07\u202e\n"


def state_of(directory, damage=lambda host: None, **differences):
    host = server(FakeHost(directory), **differences)
    samples = {"mellanox": host.nic_sample, "nvidia": host.nic_sample}
    cycle(host, samples=samples)
    damage(host)
    return cycle(host, samples=samples).state


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    return state_of(tmp_path_factory.mktemp("sound"))


@pytest.fixture
def cluster(monkeypatch):
    """A stand-in for kubectl that records every command and, as a server may, lists two items a page."""
    cluster = SimpleNamespace(
        nodes=[], pods=[], leases=[], commands=[], answer=(0, b"", b""), on_list=lambda: None
    )

    cluster.server = "https://cluster:6443/"

    def listing(url):
        query, items = dict(parse_qsl(url.query)), getattr(cluster, url.path.rpartition("/")[2])
        if items is None:
            return 1, b"", b"Error from server (Forbidden): no"
        if url.path.endswith("nodes") and "continue" not in query:
            cluster.on_list()
        start = int(query.get("continue", 0))
        metadata = {"continue": str(start + 2)} if start + 2 < len(items) else {}
        return 0, json.dumps({"metadata": metadata, "items": items[start : start + 2]}).encode(), b""

    def run(kubectl, *arguments, quiet=False):
        if arguments[0] == "config":
            return subprocess.CompletedProcess(arguments, 0, cluster.server.encode())
        cluster.commands.append([*kubectl.flags, *arguments])
        if arguments[0] == "annotate":
            key, _, value = arguments[-1].partition("=")
            for metadata in (
                each["metadata"] for each in cluster.nodes if each["metadata"]["name"] in arguments
            ):
                metadata["annotations"].update({key: value}) if value else metadata["annotations"].pop(
                    key[:-1]
                )
        is_raw = arguments[1].startswith("--raw=")
        answer = listing(urlsplit(arguments[1].removeprefix("--raw="))) if is_raw else cluster.answer
        return subprocess.CompletedProcess(arguments, *answer)

    monkeypatch.setattr(Kubectl, "run", run)
    monkeypatch.setattr(
        rollout_progress, "time", SimpleNamespace(**vars(rollout_progress.time) | {"sleep": lambda _: None})
    )
    return cluster


def plugin(*arguments):
    """Runs the plugin. Returns its exit status or its error message, and everything that it printed."""
    result = CliRunner().invoke(main.plugin, without_switch_values(list(arguments)), standalone_mode=False)
    if result.exception and not isinstance(result.exception, PluginError):
        raise result.exception
    assert "\x1b" not in result.output
    return str(result.exception) if result.exception else result.return_value, result.output


def rows(output):
    return {line.split()[0]: " ".join(line.split()[1:]) for line in output.splitlines()[1:] if line}


def test_the_plugin_runs_kubectl_and_imports_nothing_that_needs_linux(tmp_path):
    (tmp_path / "kubectl").write_text('#!/bin/sh\necho "refused: $*" >&2; exit 1\n')
    (tmp_path / "kubectl").chmod(0o755)
    script = os.path.join(os.path.dirname(sys.executable), "kubectl-accelnode")
    environment = {"KUBECTL_PATH": str(tmp_path / "kubectl"), "PYTHONPROFILEIMPORTTIME": "1"}
    flags = (
        "--context",
        "a",
        "nodes",
        "-s",
        "b",
        "--as-group=c",
        "--as-group=d",
        "--insecure-skip-tls-verify=true",
    )
    done = subprocess.run([script, *flags], env=environment, capture_output=True, text=True)
    *imports, said, last = done.stderr.splitlines()
    assert (done.returncode, last) == (1, "error: the nodes cannot be listed")
    assert said.startswith(
        "refused: --context=a --server=b --as-group=c --as-group=d --insecure-skip-tls-verify get"
    )
    modules = {line.split()[-1] for line in imports}
    assert not modules & {
        "probes.root",
        "agent.configuration.schema",
        "kubernetes",
        "grpc",
        "pyudev",
        "psutil",
    }


def test_nodes_lists_the_unhealthy_first_and_no_row_spoils_another(cluster, sound, tmp_path):
    garbled, newer = (
        {"accelnode.io/summary": text} for text in (HOSTILE, '{"formatVersion": 2, "vendors": 1}')
    )
    now = datetime.now(timezone.utc).strftime(TIME)
    just_ready = {"type": "AcceleratorsReady", "status": "True", "lastTransitionTime": now}
    cluster.nodes = [
        # This node's kubelet has yet to report the devices.
        node_of("a-sound", sound, allocatable={"nvidia.com/gpu": "0"}, conditions=[just_ready]),
        node_of("b-garbled", sound, annotations=garbled),
        node_of("c-newer", sound, annotations=newer),
        node_of("d-away", sound, allocatable={"nvidia.com/gpu": "0"}),
        node_of("e-down", sound, conditions=[{"type": "Ready", "status": "Unknown"}]),
        {"metadata": {"name": "f-first", "labels": {"accelnode.io/wait": "false"}}},
        {"metadata": {"name": "g-bare"}},
        node_of("h-slow", state_of(tmp_path / "slow", rates=(400, 100))),
        node_of("i-faulty", state_of(tmp_path / "faulty", lambda host: log(host, xid(79)))),
    ]
    cluster.nodes[-2]["metadata"]["annotations"]["accelnode.io/summary"] = cluster.nodes[-2]["metadata"][
        "annotations"
    ]["accelnode.io/summary"].replace("mlx5_1", json.dumps(HOSTILE)[1:-1])
    status, output = plugin("nodes", "-l", "pool=a")
    expected = {
        "i-faulty": "failed 2 x NVIDIA A100-SXM4-40GB device-fault: 0000:0f:00.0 has a fatal fault, xid-79",
        "h-slow": "degraded 2 x NVIDIA A100-SXM4-40GB port-slow: 0000:4c:00.0: ?]0;title???/1 runs at 100",
        "b-garbled": "its summary is garbled",
        "c-newer": "its summary has format 2",
        "d-away": "the kubelet has no usable nvidia.com/gpu, so its agent may be down",
        "e-down": "the Node is not Ready",
        "f-first": "unknown - its agent is of an earlier release",
        "a-sound": "ok 2 x NVIDIA A100-SXM4-40GB -",
        "g-bare": "no agent has published",
    }
    found = rows(output.rpartition("\n1 failed")[0])
    assert (status, list(found)) == (0, list(expected))
    assert {name: row for name, row in found.items() if expected[name] not in row} == {}
    assert [("labelSelector=pool%3Da" in each[1], "limit=500" in each[1]) for each in cluster.commands] == [
        (True, True)
    ] * 5
    assert yaml.safe_load(plugin("nodes", "-o", "yaml")[1]) == json.loads(plugin("nodes", "-o", "json")[1])


@pytest.mark.parametrize(
    ("differences", "said"),
    [
        ({"gpus": 1}, ["1 NVIDIA A100-SXM4-40GB; {} 2"]),
        ({"rates": (400,)}, ["1 ConnectX-7; {} 2"]),
        ({"firmware": "28.9.1"}, ["ConnectX-7 firmware 28.9.1; {} 28.43.2026"]),
        ({"rates": (200, 200)}, ["ConnectX-7 ports at 2 x 200 Gb/s; {} 2 x 400 Gb/s"]),
        ({"width": 8}, ["NVIDIA A100-SXM4-40GB on PCIe x8; {} x16"]),
        ({"peermem": False}, ["nvidia GPUDirect none; {} peermem"]),
        (
            {"damage": lambda host: host.remove(f"/sys/bus/pci/devices/{SECOND}"), "gpus": 2},
            ["1 NVIDIA A100-SXM4-40GB; {} 2"],
        ),
    ],
)
def test_an_outlier_is_named_with_how_it_differs_even_beside_one_peer(
    cluster, sound, tmp_path, differences, said
):
    other_kind = {"node.kubernetes.io/instance-type": "small"}
    odd = state_of(tmp_path, **differences)
    for peers, have in ((["a"], "1 of 2 has"), (["a", "z"], "2 of 3 have")):
        cluster.nodes = [node_of("odd", odd), node_of("small", odd, labels=other_kind)]
        cluster.nodes += [node_of(name, sound) for name in peers]
        lines = plugin("outliers")[1].splitlines()[1:-1]
        assert [line.split(maxsplit=1) for line in lines] == [["odd", each.format(have)] for each in said]


def test_a_node_that_has_lost_every_gpu_is_still_compared_with_its_peers(cluster, sound, tmp_path):
    def lose_both(host):
        for address in ("0000:0f:00.0", SECOND):
            host.remove(f"/sys/bus/pci/devices/{address}")

    cluster.nodes = [node_of("odd", state_of(tmp_path, lose_both)), node_of("a", sound)]
    assert rows(plugin("outliers")[1])["odd"] == "0 NVIDIA A100-SXM4-40GB; 1 of 2 has 2"


def pod(name="agent", state=None, **spec):
    spec = {"hostPID": True, "containers": [{"name": "accelnode", "args": ["run"]}], **spec}
    status = {"containerStatuses": [{"name": "accelnode", "state": state or {"running": {}}}]}
    return {"metadata": {"name": name, "namespace": "accelnode"}, "spec": spec, "status": status}


def test_a_command_runs_in_the_nodes_agent_and_is_drawn_here(cluster, sound):
    cluster.nodes, cluster.pods = [node_of("a", sound)], [pod("impostor", hostPID=False), pod()]
    errors = f"warning: {HOSTILE}command terminated with exit code 1\n".encode()
    cluster.answer = 1, json.dumps(status_json(sound, {}, {}) | {"nodeGroup": HOSTILE}).encode(), errors
    status, output = plugin("status", "node/a")
    assert (status, output.splitlines()[:2]) == (1, ["warning: ?]0;title??", "Node group: ?]0;title???"])
    assert "/namespaces/accelnode/pods?fieldSelector=spec.nodeName%3Da" in cluster.commands[1][1]

    cluster.answer = 0, b"nvidia is on hold.\n", b""
    assert plugin("hold", "a", "nvidia", "--reason", "$(reboot); a") == (0, "nvidia is on hold.\n")
    assert cluster.commands[-1][3:] == [
        "agent",
        "--",
        "accelnode",
        "hold",
        "--reason=$(reboot); a",
        "--",
        "nvidia",
    ]


@pytest.mark.parametrize(
    ("changes", "error"),
    [
        ({"nodes": []}, "the cluster has no Node named a"),
        ({"pods": []}, "a has no agent's pod in the namespace accelnode. Under systemd"),
        ({"pods": None}, "the agent of a cannot be found, as the pods cannot be listed"),
        (
            {"pods": [pod(state={"waiting": {"reason": "CrashLoopBackOff"}})]},
            "accelnode/agent is CrashLoopBackOff",
        ),
        (
            {"answer": (1, b"", b'cannot create resource "pods/exec"')},
            "cannot be reached: cannot create resource",
        ),
        ({"answer": (0, b"[", b"")}, "the agent of a gave no report"),
        ({"answer": (0, b'{"resources": 1}', b"")}, "the report of a cannot be drawn"),
    ],
)
def test_an_agent_that_cannot_be_asked_gets_a_plain_line(cluster, sound, changes, error):
    vars(cluster).update({"nodes": [node_of("a", sound)], "pods": [pod()]} | changes)
    assert error in plugin("doctor", "a")[0]


def reloading(sound, **statuses):
    return [
        node_of(name, sound, annotations={ASKED: "t", STATUS: said} if said else {})
        for name, said in statuses.items()
    ]


def lease(holder, failure=None, renewed=None):
    notes = {"accelnode.io/failed": failure} if failure else {}
    spec = {"holderIdentity": holder, "leaseDurationSeconds": 300}
    spec["renewTime"] = (renewed or datetime.now(timezone.utc)).strftime(TIME)
    return {"metadata": {"name": "slot", "namespace": "ns", "annotations": notes}, "spec": spec}


@pytest.mark.parametrize(
    ("status", "leases", "stop"),
    [
        ("t: install: running apt-get", [lease("b")], None),
        ("t: failed: it broke", [lease("b", "it broke")], "b failed (it broke). That stops the rollout."),
        ("t: failed: it broke", None, "b failed (it broke). That stops the rollout."),
        ("t: failed: it broke", [], None),  # the node's Lease has been deleted
        ("t: evict", [lease("b", renewed=datetime(2020, 1, 1))], "b has let its Lease expire."),
        ("t: evict", [lease("b", "it broke")], None),  # the node is trying again
        # The node has not answered the new request yet.
        ("s: failed: it broke", [lease("b", "it broke")], "b failed (it broke)."),
    ],
)
def test_status_says_which_node_has_stopped_a_rollout(cluster, sound, status, leases, stop):
    cluster.nodes, cluster.leases = (
        reloading(sound, a="t: done: fine", b=status, c="t: turn: waiting", d=None),
        leases,
    )
    code, output = plugin("rollout", "status")
    assert (code, "stops the rollout" in output) == (
        int(bool(stop) or status.startswith("t: failed")),
        bool(stop),
    )
    assert (stop or "") in output
    assert ("`kubectl -n ns delete lease slot`" in output) == bool(stop and leases)
    assert ("warning: " in output, "\nd " in output) == (leases is None, False)


def test_start_asks_only_the_nodes_that_need_it(cluster, sound):
    cluster.nodes = reloading(
        sound, current=None, failed="t: failed: no", running="t: evict", waiting="t: turn: no"
    )
    cluster.nodes.append(node_of("deaf", sound, "maintenance: {remoteReloads: false}"))

    def asked(*options):
        cluster.commands.clear()
        assert "warning: deaf is left out" in plugin("rollout", "start", "nvidia", *options)[1]
        return [name for each in cluster.commands if each[0] == "annotate" for name in each[3:-1]]

    assert asked("--dry-run") == []
    said = plugin("rollout", "start", "nvidia", "current", "--dry-run")[1]
    assert "Would ask 1 of 1 node to reload nvidia; 0 with an installCommand." in said
    assert asked("--version=550.54.15", "--no-wait") == ["failed"]
    assert asked("--version=580.82.07", "--no-wait") == ["current"]


def test_a_node_that_failed_and_has_rebooted_is_not_done_and_is_asked_again(cluster, sound):
    cluster.nodes = [node_of("a", replace(sound, tokens={ASKED: "t"}), annotations={ASKED: "t"})]
    cluster.leases = [lease("a", "it broke")]
    assert rows(plugin("rollout", "status")[1])["1"] == "ended."
    assert plugin("rollout", "start", "nvidia", "--version=550.54.15", "--no-wait")[0] == 0
    assert cluster.nodes[0]["metadata"]["annotations"][ASKED] != "t"


def test_a_server_below_a_path_is_not_asked_by_raw_requests(cluster, sound):
    cluster.server = "https://rancher/k8s/clusters/c-abc"
    cluster.answer = 0, json.dumps({"items": [node_of("a", sound)], "metadata": {}}).encode(), b""
    assert rows(plugin("nodes", "-l", "a=b")[1])["a"].startswith("ok")
    assert [each[:4] for each in cluster.commands] == [["get", "nodes", "--all-namespaces", "--selector=a=b"]]


def test_a_node_that_ends_with_another_version_calls_the_rest_off(cluster, sound):
    def advance():
        notes = cluster.nodes[0]["metadata"]["annotations"]
        if ASKED in notes:
            notes[STATUS] = f"{notes[ASKED]}: {next(steps)}"

    steps = iter(("evict: waiting for a pod", "evict: waiting for a pod", "install", "done: fine"))
    cluster.nodes, cluster.on_list = reloading(sound, a=None, b=None), advance
    error, output = plugin("rollout", "start", "nvidia", "--version=580.82.07")
    assert error.startswith("a runs 550.54.15 and not 580.82.07, so the others are called off")
    assert [line[9:] for line in output.splitlines()[1:]] == [
        "0/2 a: evict: waiting for a pod",
        "0/2 a: install",
        "1/2 a: done: fine",
    ]
    assert ASKED not in cluster.nodes[1]["metadata"]["annotations"]


def test_check_runs_on_the_chosen_nodes_and_one_that_cannot_be_asked_spoils_no_other(
    cluster, sound, monkeypatch
):
    cluster.nodes, cluster.pods = [node_of(name, sound) for name in "abcd"], [pod()]
    row = {"name": "memory", "subject": "0000:0f:00.0", "evidence": HOSTILE, "remedy": "Reset it."}
    answers = {
        "a": (0, {"checks": [row | {"result": "pass"}]}),
        "b": (1, {"checks": [row | {"result": "fail", "measured": "wrong data", "expected": "intact"}]}),
        "c": (1, {"checks": [row | {"result": "skipped"}]}),
        "d": (0, {"checks": 7}),
    }
    monkeypatch.setattr(Agent, "report", lambda agent, *_: answers[agent.node])
    status, output = plugin("check", "--all", "--parallel=2")
    table = rows(output[output.index("NODE ") :].partition("\n\n")[0])
    assert (status, [*table]) == (1, ["b", "c", "d", "a"])
    assert (table["a"], table["c"]) == ("pass 1 passed -", "unknown 1 skipped no card could be tested")
    assert "b memory: 0000:0f:00.0\n  Measured: wrong data\n  Expected: intact" in output
    assert plugin("check", "a")[0] == 0
    with pytest.raises(click.UsageError):
        plugin("check")


def test_the_wide_list_tells_proven_from_inferred(cluster, sound):
    paths = tuple(replace(path, tested_at=1.0) for path in sound.diagnosis.paths)
    cluster.nodes = [
        node_of("a", sound),
        node_of("b", replace(sound, diagnosis=replace(sound.diagnosis, paths=paths))),
    ]
    listed = rows(plugin("nodes", "-o", "wide")[1])
    assert ("peermem, inferred" in listed["a"], "peermem, proven" in listed["b"]) == (True, True)
