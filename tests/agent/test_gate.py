"""The wait flags at a shutdown, and with `labels.waitForPeermem`. The lab has the real reboot."""

import json

import pytest
from msgspec.structs import replace

from agent.cluster import writes
from agent.cluster.node import Node
from agent.configuration.schema import ReloadOptions
from agent.persistence.memory import Reload
from agent.reporting.documents import labels_json
from tests.support.failing_api import FailingApi, refusal
from tests.support.fleet import server
from tests.support.host import parse_config
from tests.support.waiting import becomes

MOFED = "network.nvidia.com/operator.mofed.wait"
WAIT_FOR_PEERMEM = "labels: {waitForPeermem: true}\n"
NODE = {"metadata": {"name": "node", "uid": "a", "resourceVersion": "1"}}


def raised(labels):
    return {
        key.removeprefix("accelnode.io/")
        for key, value in labels.items()
        if key.endswith("wait") and value == "true"
    }


def flags(host, *arguments, **options):
    return raised(labels_json(host.decide(*arguments, **options).state))


def test_a_shutdown_raises_the_flags_at_once_and_moves_nothing_else(host):
    server(host).add_mlu()
    config = "vendors: {cambricon: {enabled: false}}"
    before = labels_json(host.decide(config).state)
    after = labels_json(host.decide(config, shutting_down=True).state)
    changed = {key: value for key, value in after.items() if before[key] != value}
    assert raised(changed) == {"wait", "nvidia.wait", "nvidia.peermem.wait", "mellanox.wait", MOFED}
    assert (len(changed), after.keys()) == (5, before.keys())
    assert flags(host, config) == set()  # the shutdown was cancelled


def test_a_host_with_nothing_to_load_has_no_flag_to_raise(host):
    assert flags(host, shutting_down=True) == set()


@pytest.mark.parametrize(("boot", "expected"), [("first", {"wait", "nvidia.wait"}), ("earlier", set())])
def test_the_kubelets_graceful_shutdown_raises_the_flags_unless_it_is_from_an_earlier_boot(
    host, agent, boot, expected
):
    host.add_gpu()
    api = FailingApi(agent.directory, lambda: 0)
    ready = {"type": "Ready", "status": "False", "message": "node is shutting down"}
    api.items["nodes"] = [NODE | {"status": {"conditions": [ready], "nodeInfo": {"bootID": boot}}}]
    # Refuse writes, which the stand-in would answer with a Node that has only the written fields.
    api.fault = lambda request: refusal(403) if request.verb == "write" else None
    try:
        agent.start("--node-name", "node", "--kubeconfig", api.kubeconfig)
        becomes(lambda: json.loads((agent.state_dir / "state.json").read_text())["nodeLabels"], {})
        becomes(lambda: raised(agent.status()["labels"]), expected)
        agent.stop()
    finally:
        api.stop()


@pytest.mark.parametrize(
    ("config", "more"), [("", set()), (WAIT_FOR_PEERMEM, {"wait", MOFED})], ids=["by default", "if asked"]
)
def test_missing_peer_memory_holds_up_the_flags_and_the_taint(host, config, more):
    host.add_nic()
    host.add_mlu()
    config += "cluster: {startupTaint: a.io/b}"
    node = Node.from_json(NODE | {"spec": {"taints": [{"key": "a.io/b"}]}})

    def gate():
        state = host.decide(config).state
        return raised(labels_json(state)), writes.startup_taint(node, state, parse_config(config)) is None

    assert gate() == ({"cambricon.peermem.wait", *more}, bool(more))
    host.load("cambricon_peermem")
    assert gate() == (set(), False)


def test_peer_memory_that_is_not_wanted_is_not_waited_for(host):
    server(host, peermem=False)
    assert flags(host, WAIT_FOR_PEERMEM + "vendors: {nvidia: {peermem: false}}") == set()


def test_a_reload_that_takes_peer_memory_away_raises_the_flag_that_waits_for_it(host):
    server(host).decide(WAIT_FOR_PEERMEM)
    host.memory = replace(host.memory, reload=Reload("nvidia", "a", ReloadOptions(), False, "withdraw"))
    assert flags(host, WAIT_FOR_PEERMEM) == {"wait", "nvidia.wait", "nvidia.peermem.wait", MOFED}
