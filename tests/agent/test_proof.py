"""What the agent does while `accelnode check` runs, and with the check's results."""

import asyncio
import subprocess
import sys
from types import SimpleNamespace

import msgspec
import pytest
from msgspec.structs import replace

from agent.cli.control import ask
from agent.cluster import writes
from agent.cluster.node import Node
from agent.cluster.summary import summary_of
from agent.concurrency.tasks import Broadcast, first_of
from agent.configuration.schema import ReloadOptions
from agent.configuration.settings import resolve
from agent.daemon.automatic_check import check_when_due
from agent.decide.health import clear_faults
from agent.persistence.memory import Check, Reload
from agent.reporting.documents import diagnosis_json, labels_json
from agent.state import Holding
from tests.support.agent import accelnode, report
from tests.support.allocation import GPU, KUBELET, usable
from tests.support.checking import record, server, soft_roce
from tests.support.host import parse_config, uuid_of
from tests.support.waiting import becomes

FIRST, SECOND = "0000:03:00.0", "0001:03:00.0"
NIC, POOLS = "0000:04:00.0", ["rdma/p0", "rdma/p1"]
PATH, OTHER_PATH = f"{FIRST} to mlx5_0", f"{SECOND} to mlx5_1"
SERVED = replace(KUBELET, registered=frozenset({GPU, "rdma/rdma_shared_device_a"}))
AUTOMATIC = "check: {automatic: true}\ncluster: {startupTaint: a.io/b}"


@pytest.fixture(autouse=True)
def cards(host):
    server(host)


def first(host, config=""):
    """The first GPU's verdict and its basis, the node's label and its health."""
    state = host.decide(config).state
    path = diagnosis_json(state.diagnosis)["gpudirect"][0]
    return path["verdict"], path["basis"], labels_json(state).get("accelnode.io/gpudirect"), state.health


INFERRED, PROVEN = (("peermem", basis, "peermem", "ok") for basis in ("inferred", "proven"))
REFUSED = "broken", "proven", "none", "degraded"


@pytest.mark.parametrize(
    "change", [lambda host: host.boot("next"), lambda host: host.nvidia_version("570.1")]
)
def test_a_pass_ends_with_its_boot_or_driver_and_a_failure_only_with_a_pass(host, change):
    assert first(host) == INFERRED
    record(host, PATH, "rdma-peermem=pass", "rdma-dmabuf=skipped")
    record(host, OTHER_PATH, "rdma-peermem=pass")
    assert first(host) == PROVEN
    assert summary_of(host.decide().state, parse_config(""), None).vendor("nvidia").proven
    record(host, OTHER_PATH, "rdma-peermem=fail")
    change(host)
    assert first(host) == ("peermem", "inferred", "none", "degraded")
    for inconclusive in (["rdma-peermem=skipped"], ["rdma-peermem=unknown", "rdma-dmabuf=pass"]):
        record(host, OTHER_PATH, *inconclusive)
        assert first(host)[2] == "none"
    record(host, OTHER_PATH, "rdma-peermem=pass")
    assert first(host) == INFERRED


def test_a_refusal_takes_the_label_at_once_and_a_low_rate_never(host):
    slow = Check("rdma-peermem-rate", PATH, "fail", "90 Gb/s", "at least 270 Gb/s", rates={"in": 1.0})
    record(host, PATH, "rdma-peermem=pass", slow)
    assert first(host) == ("peermem", "proven", "peermem", "degraded")
    record(host, PATH, "rdma-peermem=pass", "rdma-dmabuf=fail")
    assert first(host) == REFUSED
    host.memory = clear_faults(host.memory, frozenset([FIRST]), frozenset())
    assert first(host) == INFERRED


def test_a_dead_port_is_a_finding_of_its_own_and_a_bad_card_fails_the_node(host):
    record(host, "mlx5_0", "rdma-control=fail")
    assert first(host) == ("peermem", "inferred", "peermem", "degraded")
    record(host, FIRST, "context=pass", "memory=fail")
    assert first(host) == ("broken", "proven", "none", "failed")
    host.nvidia_gpu(FIRST, 0, "NVIDIA A100-SXM4-40GB", uuid_of(7))  # the card has been replaced
    assert first(host) == ("peermem", "inferred", "peermem", "degraded")


def test_a_failure_stays_through_a_run_that_does_not_repeat_it(host):
    record(host, FIRST, "memory=pass", "peer-copy=fail")
    record(host, FIRST, "memory=pass")
    assert first(host)[2:] == ("peermem", "failed")
    record(host, FIRST, "memory=pass", "peer-copy=pass")
    record(host, SECOND, "context=fail")
    host.boot("next")
    assert first(host) == INFERRED


def test_another_failure_does_not_take_the_place_of_one_that_was_not_retried(host, monkeypatch):
    monkeypatch.setattr("time.time", lambda: 0)
    record(host, FIRST, "context=pass", "memory=fail")
    monkeypatch.setattr("time.time", lambda: 3600)
    record(host, FIRST, "context=fail")
    host.boot("next")
    assert first(host) == ("broken", "proven", "none", "failed")
    state = host.decide().state
    told = [each.evidence for each in state.findings if each.code == "check-failed"]
    assert told == [f"{state.diagnosis.paths[0].message}: "] == ["memory failed at 1970-01-01T00:00:00Z: "]


def test_a_route_that_a_hang_kept_from_its_test_stays_failed(host):
    record(host, PATH, "rdma-peermem=pass", "rdma-dmabuf=fail")
    record(host, PATH, "rdma-peermem=fail", "rdma-dmabuf=skipped")
    record(host, PATH, "rdma-peermem=pass", "rdma-dmabuf=unknown")
    assert first(host) == REFUSED
    # A skip in a run without failures means that the route no longer applies.
    record(host, PATH, "rdma-peermem=pass", "rdma-dmabuf=skipped")
    assert first(host) == PROVEN


def test_a_hung_rate_check_is_cleared_by_a_measured_rate_even_without_a_verdict(host):
    record(host, FIRST, "memory=pass", "copy-rate=fail")
    assert first(host)[3] != "ok"
    record(host, FIRST, "memory=pass", Check("copy-rate", FIRST, "unknown", rates={"in": 50e9}))
    assert first(host) == INFERRED


def test_a_new_card_has_its_own_results_and_none_of_the_old_ones(host):
    record(host, FIRST, "memory=pass", "peer-copy=fail")
    host.nvidia_gpu(FIRST, 0, "NVIDIA A100-SXM4-40GB", uuid_of(7))
    record(host, FIRST, "memory=pass")
    assert host.decide().state.diagnosis.exercised[FIRST].checks == (Check("memory", FIRST, "pass"),)


def test_a_pass_settles_an_unknown_verdict_and_hides_no_later_fault(host):
    host.write("/proc/sys/kernel/arch", "aarch64")
    assert first(host)[:3] == ("unknown", "inferred", None)
    for path in (PATH, OTHER_PATH):
        record(host, path, "rdma-peermem=pass")
    assert first(host) == PROVEN
    host.unload("nvidia_peermem")
    assert first(host)[:2] == ("broken", "inferred")


def test_another_rdma_device_counts_only_if_the_configuration_names_it(host):
    soft_roce(host)
    record(host, f"{FIRST} to rxe0", "rdma-peermem=fail", config=(config := "check: {rdmaDevice: rxe0}"))
    assert (first(host, config), first(host)) == (REFUSED, INFERRED)


@pytest.mark.parametrize("mode", ["device-plugin", "dra"])
def test_a_card_under_test_is_kept_from_pods_and_nothing_else_moves(host, mode):
    def decide(*cards, now=1000.0):
        config = f"allocation: {{mode: {mode}, delivery: cdi}}"
        return host.decide(config, now, kubelet=SERVED, cdi_directory="/run/cdi", under_test=frozenset(cards))

    def offered(state):
        return len(usable(state).get(GPU, ())) + sum(
            c.offered for c in state.claimable.values() if ":03:" in c.address
        )

    before, during, later = decide().state, decide(FIRST, SECOND), decide(FIRST, SECOND, now=9000.0).state
    assert [offered(state) for state in (before, during.state, decide(FIRST).state)] == [2, 0, 1]
    assert (during.changes, later.labels, later.condition) == ((), before.labels, before.condition)


def test_a_nic_under_test_is_kept_from_claims_and_from_its_own_pools(host):
    pools = [f"{{resourceName: rdma/p{n}, selectors: {{rdmaDevices: [mlx5_{n}]}}}}" for n in range(2)]
    config, kubelet = f"rdma: {{pools: [{', '.join(pools)}]}}", replace(SERVED, registered=frozenset(POOLS))

    def open_pools(kubelet):
        state = host.decide(config, kubelet=kubelet, under_test=frozenset([NIC])).state
        return [name for name in POOLS if usable(state)[name]]

    labels = host.decide(config, kubelet=kubelet).state.labels
    assert open_pools(kubelet) == ["rdma/p1"]
    assert host.decide(config, 9000.0, kubelet=kubelet, under_test=frozenset([NIC])).state.labels == labels
    held = Holding("rdma/p0", ("0",), ("/dev/infiniband/uverbs0",))
    assert open_pools(replace(kubelet, holdings=(held,))) == POOLS

    config = "allocation: {mode: dra, delivery: cdi}"
    state = host.decide(config, kubelet=SERVED, cdi_directory="/run/cdi", under_test=frozenset([NIC])).state
    assert [each.address for each in state.claimable.values() if not each.offered] == [NIC]


def test_a_card_that_a_pod_has_is_not_taken_off_offer(host):
    kubelet = replace(SERVED, holdings=(Holding(GPU, (uuid_of(0),)),))
    state = host.decide(kubelet=kubelet, under_test=frozenset((FIRST, SECOND))).state
    assert (usable(state)[GPU], state.diagnosis.resources[1].step) == ([uuid_of(0)], "under-test")


def test_by_opt_in_the_taint_and_the_cards_wait_for_a_check_after_a_boot_and_a_reload(host):
    allocatable = {GPU: "2", "rdma/rdma_shared_device_a": "63"}
    metadata = {"name": "n", "uid": "u", "resourceVersion": "1"}
    tainted = {"spec": {"taints": [{"key": "a.io/b"}]}, "status": {"allocatable": allocatable}}
    node = Node.from_json({"metadata": metadata, **tainted})

    def gate(config=AUTOMATIC):
        state = host.decide(config, kubelet=SERVED).state
        stays = writes.startup_taint(node, state, parse_config(config)) is None
        return state.checks_due, len(usable(state)[GPU]), stays

    def checked():
        host.memory = host.memory.with_boot(checked={"nvidia": "550.54.15"})

    assert (gate(AUTOMATIC.replace("true", "false")), gate()) == (
        ((), 2, False),
        due := (("nvidia",), 0, True),
    )
    checked()
    assert gate() == ((), 2, False)
    record(host, PATH, "rdma-peermem=fail")
    assert gate() == ((), 2, True)
    host.boot("next")
    assert gate() == due
    for vendor in ("nvidia", "mellanox"):
        checked()
        host.memory = replace(host.memory, reload=Reload(vendor, "t", ReloadOptions(), False, step="load"))
        host.decide(AUTOMATIC)
        host.memory = replace(host.memory, reload=None)
        assert gate() == due
    stranded = Reload("mellanox", "t", ReloadOptions(), False, step="load", failure="no", stranded=True)
    host.memory = replace(host.memory, reload=stranded)
    assert gate()[:2] == ((), 2)


@pytest.mark.parametrize(
    ("script", "runs", "accepted"), [("echo {}; exit 1", 1, True), ("echo broken >&2; exit 1", 3, False)]
)
def test_an_automatic_check_without_a_result_is_repeated_and_accepts_nothing(
    host, tmp_path, monkeypatch, script, runs, accepted
):
    (tmp_path / "python").write_text(f"#!/bin/sh\necho >> $0.runs; {script}\n")
    (tmp_path / "python").chmod(0o755)
    agent = SimpleNamespace(settings=SimpleNamespace(options={}), cycles=Broadcast())

    async def commit(change):
        host.memory = change(host.memory)
        agent.state, agent.memory = host.decide(AUTOMATIC).state, host.memory
        agent.cycles.notify()

    async def scenario():
        agent.commit = commit
        await commit(lambda memory: memory)
        monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
        await first_of(
            check_when_due(agent, tmp_path), agent.cycles.until(lambda: not agent.state.checks_due)
        )

    monkeypatch.setattr("agent.daemon.automatic_check._PAUSE", 0)
    asyncio.run(asyncio.wait_for(scenario(), 60))
    assert ((tmp_path / "python.runs").read_text().count("\n"), agent.state.is_accepted) == (runs, accepted)


HOLDER = """
import sys, time, pathlib
from agent.local.under_test import only_check
with only_check(pathlib.Path(sys.argv[1])) as keep_from_pods:
    keep_from_pods(sys.argv[2:])
    print(flush=True)
    time.sleep(999)
"""


def test_the_agent_withholds_through_a_restart_until_the_check_is_killed(host, agent, kubelet, tmp_path):
    def start():
        agent.start("--device-plugin-dir", kubelet.directory)

    settings = resolve({"host_root": str(host.root), "run_dir": str(agent.run_dir)})
    kubelet.pods = {"job": {GPU: [uuid_of(1)]}}
    start()
    healthy = dict.fromkeys(map(uuid_of, range(2)), "Healthy")
    becomes(lambda: kubelet.health(GPU), healthy)
    command = [sys.executable, "-c", HOLDER, agent.run_dir, FIRST, SECOND]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as check:
        try:
            check.stdout.readline()
            assert ask(settings, "POST", "/withhold") == {SECOND: "it is given to team/job"}
            assert agent.metrics()[f"accelnode_device_under_test{{address={FIRST},vendor=nvidia}}"] == 1
            agent.stop()
            del kubelet.plugins[GPU]
            start()
            becomes(lambda: kubelet.health(GPU), healthy | {uuid_of(0): "Unhealthy"})
            assert kubelet.plugins[GPU].lists[0][0].health == "Unhealthy"
        finally:
            check.kill()
    becomes(lambda: kubelet.health(GPU), healthy)

    rate = Check("rdma-peermem-rate", PATH, "pass", rates={"in": 47e9})
    fresh = record(host, PATH, "rdma-peermem=pass", rate)
    ask(settings, "POST", "/check-results", results=msgspec.json.encode(fresh))
    page = agent.metrics()
    assert [page[f"accelnode_gpudirect_proven{{address={at},vendor=nvidia}}"] for at in (FIRST, SECOND)] == [
        1,
        0,
    ]
    assert page[f"accelnode_check_bytes_per_second{{direction=in,name={rate.name},subject={PATH}}}"] == 47e9
    accelnode("snapshot", tmp_path / "host.tar", *agent.common)
    paths = report("doctor", "--host-root", tmp_path / "host.tar")["gpudirect"]
    assert [each["basis"] for each in paths] == ["proven", "inferred"]
