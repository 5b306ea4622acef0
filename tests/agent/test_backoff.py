"""Requests to a failing API server. Back-off runs on a fake clock, so no test depends on real timing."""

import asyncio
import json
import math
import time
from contextlib import suppress
from itertools import pairwise
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.allocation.offer import AssignmentError, Claimable, Offer
from agent.cluster import api as api_module
from agent.cluster import cordon, monitors, service, slices, watch, writes
from agent.cluster.api import ApiError
from agent.cluster.backoff import Backoff
from agent.cluster.errors import PausedError, from_response
from agent.cluster.hami import HamiAllocator
from agent.cluster.node import Node
from agent.cluster.pods import Pod, evict, list_pods
from agent.cluster.reload_leases import ReloadLeases
from agent.configuration.schema import Config, MaintenanceConfig
from agent.configuration.settings import ClusterAccess
from agent.state import Change
from modules.verdict import failed
from tests.support.failing_api import Answer, FailingApi, Stream, error_event, refusal
from tests.support.monitors import monitor_service, monitored_pods

NODE = {"metadata": {"name": "node", "uid": "uid", "resourceVersion": "1"}}
POD = Pod.from_json(
    {"metadata": {"namespace": "team", "name": "job", "uid": "u"}, "spec": {"containers": []}}
)
DEVICE = Claimable("gpu", "0000:03:00.0", "accelnode.io/nvidia=0", None, offered=True)
WATCH_FAULTS = {
    "429": refusal(429),
    "403": refusal(403),
    "closed at once": Stream([]),
    "closed after a bookmark": Stream([{"type": "BOOKMARK", "object": NODE}]),
    "410": error_event(410),
    "garbage": Stream([[]]),
}


class Clock:
    """A fake clock whose sleeps return at once. A sleep that would pass `end` never returns."""

    def __init__(self):
        self.now, self.end, self.ended, self.on_sleep = 0.0, math.inf, False, lambda: None

    def __call__(self):
        return self.now

    async def sleep(self, seconds):
        self.on_sleep()
        if self.now + seconds > self.end:
            self.ended = True
            await asyncio.Event().wait()
        self.now += seconds + 1e-9


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def server(tmp_path, clock):
    server = FailingApi(tmp_path, clock)
    server.items["nodes"] = [NODE]
    yield server
    server.stop()


@pytest.fixture
def cluster(server, clock, monkeypatch):
    # On a busy machine, a failing watch could otherwise stay open long enough to count as working.
    monkeypatch.setattr(watch, "_SHORT_WATCH", 3600)
    for module, name in ((service, "_WRITE_SPACING"), (slices, "_SPACING"), (monitors, "_SPACING")):
        monkeypatch.setattr(module, name, 0)
    access = ClusterAccess("node", server.kubeconfig)
    cluster = service.ClusterService(access, Config(), lambda: None, lambda *_: None)
    cluster.api.backoff = Backoff(clock, clock.sleep)
    return cluster


def run(until, *jobs):
    """Runs the jobs until `until()` is true. The time limit only guards against a hang."""

    async def main():
        tasks, give_up = [asyncio.create_task(job) for job in jobs], time.monotonic() + 30
        while not until():
            assert time.monotonic() < give_up
            for task in (await asyncio.wait(tasks, timeout=0.002))[0]:
                task.result()

    asyncio.run(main())


def assert_backs_off(requests, longest=30):
    gaps = [later.at - earlier.at for earlier, later in pairwise(requests)]
    assert len(gaps) >= 5
    assert all(gap >= min(2**number, longest) / 2 for number, gap in enumerate(gaps)), gaps


def slice_service(cluster):
    publisher = slices.SliceService(cluster.api, "node", lambda: Node.from_json(NODE), list, cluster.report)
    publisher.publish([DEVICE])
    return publisher


@pytest.mark.parametrize("fault", WATCH_FAULTS)
@pytest.mark.parametrize("kind", ["nodes", "podusagemonitors"])
def test_a_watch_that_fails_while_lists_work(cluster, server, clock, host, tmp_path, kind, fault):
    output = cluster if kind == "nodes" else monitor_service(cluster.api, host, tmp_path)
    reasons, clock.end = [], 70

    def fail_watches(request):
        if server.sent("watch"):
            reasons.append(output.verdict.reason)
        return WATCH_FAULTS[fault] if request.verb == "watch" else None

    server.fault = fail_watches
    run(lambda: clock.ended, output.watch())
    assert_backs_off(server.sent("watch"))
    assert len(server.sent("read")) == (1 if fault == "429" else len(server.sent("watch")))
    assert set(reasons) == {"api-error"}


def test_an_event_of_many_chunks_arrives_while_the_watch_stays_open(cluster, server):
    changed = {"metadata": NODE["metadata"] | {"resourceVersion": "2", "annotations": {"a": "x" * 200_000}}}
    stream = Stream([{"type": "MODIFIED", "object": changed}], stays_open=True)
    server.fault = lambda request: stream if request.verb == "watch" else None
    run(lambda: cluster.node and cluster.node.version == "2", cluster.watch())
    assert cluster.node.annotations == changed["metadata"]["annotations"]


def test_the_output_is_ready_again_once_a_watch_stays_open(cluster, server, monkeypatch):
    def refuse_one_watch(request):
        if request.verb == "watch" and not server.sent("watch"):
            return refusal(403)
        return None

    monkeypatch.setattr(watch, "_SHORT_WATCH", 0)
    server.fault = refuse_one_watch
    run(lambda: len(server.sent("watch")) == 2 and cluster.verdict.reason == "publishing", cluster.watch())


@pytest.mark.parametrize("ending", [Stream([]), error_event(410)])
def test_the_end_of_a_watch_that_lasted_is_no_failure(cluster, server, clock, monkeypatch, ending):
    monkeypatch.setattr(watch, "_STEADY_WATCH", 0)
    monkeypatch.setattr(watch.random, "uniform", lambda *_: 0)
    server.fault = lambda request: ending if request.verb == "watch" else None
    run(lambda: len(server.sent("watch")) >= 3, cluster.watch())
    assert (clock.now, cluster.verdict.reason) == (0, "publishing")


def test_node_writes_that_fail_back_off_however_often_the_node_is_listed(cluster, server, clock, host):
    state, second = host.decide().state, iter(range(1, 999))

    async def pass_time():
        while clock.now < 70:
            cluster._relisted(NODE)
            cluster.publish(state, [])
            while not all(map(cluster.api.backoff.delay, ("writing our labels", "writing the condition"))):
                await asyncio.wait([asyncio.Future()], timeout=0.001)
            clock.now = next(second)

    server.fault = lambda request: refusal(500) if request.verb == "write" else None
    run(lambda: clock.now >= 70, cluster.write(), pass_time())
    assert_backs_off([request for request in server.requests if request.resource == "status"])
    assert len(server.requests) <= 3 * 9  # the labels, the summary and the conditions
    assert cluster.verdict.reason == "api-error"


def test_slice_writes_back_off(cluster, server, clock):
    server.fault, clock.end = lambda request: refusal(500) if request.verb == "write" else None, 70
    publisher = slice_service(cluster)
    run(lambda: clock.ended, publisher.run())
    assert_backs_off(server.sent("write"))
    assert publisher.trouble.reason == "api-error"


def test_a_slice_is_written_once_while_its_watch_is_refused(cluster, server, clock):
    server.fault, clock.end = lambda request: refusal(429) if request.verb == "watch" else None, 70
    publisher, published = slice_service(cluster), []

    def publish_again():
        if clock.ended:
            publisher.publish([DEVICE])
            published.extend(cluster.verdict.message for _ in server.sent("write"))
        return len(published) > 10

    async def after_the_first_refusal():
        while not clock.ended:  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        node.append(Node.from_json(NODE))

    node = [None]
    publisher._node = lambda: node[-1]
    run(publish_again, publisher.run(), after_the_first_refusal())
    assert len(server.sent("write")) == 1
    assert published[-1] == "watching ResourceSlices: refused (HTTP 429)"


@pytest.fixture
def recording(cluster, server, host, tmp_path):
    server.items["podusagemonitors"], server.items["pods"] = monitored_pods(host, 6)
    return monitor_service(cluster.api, host, tmp_path / "usage")


def jobs_of(recording):
    return recording.watch(), recording.record(), recording.report()


def test_statuses_that_cannot_be_written_back_off_together(recording, server, clock, tmp_path):
    server.fault, clock.end = lambda request: refusal(500) if request.verb == "write" else None, 70
    run(lambda: clock.ended, *jobs_of(recording))
    assert_backs_off(server.sent("write"))
    assert recording.verdict.reason == "api-error"
    lines = [json.loads(path.read_text()) for path in (tmp_path / "usage/team").iterdir()]
    assert [line["containers"][0]["memoryBytes"] for line in lines] == [700] * 6


def test_one_refused_status_blocks_no_other(recording, server, clock):
    server.fault, clock.end = lambda request: refusal(403) if "/job-0/" in request.path else None, 10
    run(lambda: clock.ended, *jobs_of(recording))
    assert len({request.path for request in server.sent("write")}) == 6


def test_monitors_past_the_limit_are_refused_in_their_status(recording, server, tmp_path, monkeypatch):
    monkeypatch.setattr(monitors, "MAX_MONITORS", 4)
    server.items["podusagemonitors"][5]["status"] = {"podUID": server.items["pods"][5]["metadata"]["uid"]}
    run(lambda: len(server.sent("write")) == 6, *jobs_of(recording))
    reasons = {
        request.path.split("/")[-2]: request.body["status"]["reason"] for request in server.sent("write")
    }
    assert [name for name, reason in reasons.items() if reason == "TooManyMonitors"] == ["job-3", "job-4"]
    assert {path.stem for path in (tmp_path / "usage/team").iterdir()} == {"job-0", "job-1", "job-2", "job-5"}


def test_late_usage_log_lines_keep_their_cadence(recording, server, clock, tmp_path, monkeypatch):
    monkeypatch.setattr(monitors, "time", SimpleNamespace(monotonic=clock))
    recording._monitors.listed([server.items["podusagemonitors"][0] | {"spec": {"speed": 10}}])
    recording._pods.listed(server.items["pods"])
    recording._match_jobs()
    for clock.now in range(0, 100, 3):
        asyncio.run(recording._record_due())
    assert len((tmp_path / "usage/team/job-0.jsonl").read_text().splitlines()) == 10


POLLS = {
    "Lease": lambda api: ReloadLeases(api, "node", MaintenanceConfig()).take(),
    "renewal": lambda api: ReloadLeases(api, "node", MaintenanceConfig()).renew(),
    "release": lambda api: ReloadLeases(api, "node", MaintenanceConfig()).give_up(),
    "pods": lambda api: list_pods(api, "node"),
    "eviction": lambda api: evict(api, POD),
    "Node": lambda api: Node.fetch(api, "node"),
    "cordon": lambda api: cordon.cordon(Node.from_json(NODE), "why").send(api),
}


@pytest.mark.parametrize("call", POLLS)
def test_a_reload_that_polls_each_second_backs_off(cluster, server, clock, call):
    server.fault = lambda _: refusal(500)
    for clock.now in range(70):
        try:
            said = POLLS[call](cluster.api)
        except ApiError as error:
            said = str(error)
        assert said == "refused (HTTP 500)"
    assert_backs_off(server.requests)


@pytest.mark.parametrize("answer", [refusal(429, "120"), error_event(429, retryAfterSeconds=120)])
def test_one_retry_after_pauses_all_background_work(cluster, recording, server, clock, host, answer):
    server.fault, clock.end = lambda _: answer, 0
    with pytest.raises(ApiError, match="429"):
        list(cluster.api.watch("/api/v1/nodes", {}, 30))
    server.fault = lambda _: None
    for name in POLLS.keys() - {"renewal"}:
        with suppress(PausedError):
            POLLS[name](cluster.api)
    cluster._relisted(NODE)
    cluster.publish(host.decide().state, [])
    sleepers = []
    clock.on_sleep = lambda: sleepers.append(None)
    jobs = cluster.watch(), cluster.write(), slice_service(cluster).run(), *jobs_of(recording)
    run(lambda: len(sleepers) == 4, *jobs)  # three watches and the slices' writer
    assert len(server.requests) == 1
    assert (cluster.verdict.reason, recording.verdict.reason) == ("api-error", "api-error")
    assert 120 <= cluster.api.backoff.delay("anything") <= 150
    clock.now = 150
    assert Node.fetch(cluster.api, "node").name == "node"


def test_the_kubelet_does_not_wait_for_a_pause(cluster, server):
    cluster.api.backoff.note_retry_after(ApiError("busy", 429, 120))
    with pytest.raises(AssignmentError, match="no pod on this node awaits"):
        asyncio.run(HamiAllocator(cluster.api, "node", list, list).assign(Offer("a/b", {}), 1))
    assert len(server.requests) == 2


@pytest.mark.parametrize("seconds", [30, 300])
def test_a_pause_does_not_let_a_held_lease_lapse(cluster, server, clock, seconds):
    leases = ReloadLeases(cluster.api, "node", MaintenanceConfig(lease_seconds=seconds))
    server.items["leases"] = [{"metadata": {"name": "turn"}, "spec": {"holderIdentity": "node"}}]
    server.fault = lambda _: refusal(429, "300")
    with pytest.raises(ApiError, match="429"):
        leases.renew()
    server.fault, clock.now = lambda _: None, seconds / 3
    leases.renew()
    assert server.requests[-1].body["spec"]["leaseDurationSeconds"] == seconds
    assert cluster.api.backoff.paused()


def test_a_short_pause_is_waited_out(cluster, server, clock, monkeypatch):
    def sleep(seconds):
        clock.now += seconds + 1e-9

    monkeypatch.setattr(api_module, "time", SimpleNamespace(monotonic=clock, sleep=sleep))
    cluster.api.backoff.note_retry_after(ApiError("busy", 429, 2))
    assert list_pods(cluster.api, "node") == []
    assert 2 <= server.requests[0].at < 2.6


@pytest.mark.parametrize(("retry_after", "requests"), [(None, 3), ("10", 1)])
def test_a_disruption_budget_pauses_only_its_own_eviction(cluster, server, retry_after, requests):
    server.fault = lambda _: refusal(429, retry_after, causes=[{"reason": "DisruptionBudget"}])
    assert [evict(cluster.api, POD) for _ in range(3)] == ["refused (HTTP 429)"] * 3
    assert (len(server.requests), cluster.api.backoff.paused()) == (requests, None)


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("7", 7),
        ("9" * 5000, 300),
        ("Sun, 06 Nov 1994 08:50:22 GMT", 45),
        ("Sun Nov  6 08:50:22 1994", 45),
        ("Sun, 06 Nov 1994 08:00:00 GMT", 0),
        ("Fri, 31 Dec 9999 23:59:59 GMT", 300),
        *((bad, 0) for bad in ("", "-1", "nan", "soon", "Sun, 99 Nov 1994 08:50:22 GMT")),
    ],
    ids=lambda value: str(value)[:20],
)
def test_retry_after_is_seconds_or_a_date_and_is_bounded(value, seconds):
    headers = {"Retry-After": value, "Date": "Sun, 06 Nov 1994 08:49:37 GMT"}
    assert from_response(503, headers, b"<html>").retry_after == seconds


_KEYS = st.sampled_from(["message", "details", "causes", "reason", "retryAfterSeconds"])
_JSON = st.recursive(
    st.none() | st.integers() | st.text(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(_KEYS, inner),
    max_leaves=5,
)


@settings(max_examples=30)
@given(st.text(), _JSON)
def test_any_refusal_is_one_line_with_a_bounded_wait(header, body):
    error = from_response(429, {"Retry-After": header}, json.dumps(body).encode())
    assert 0 <= error.retry_after <= 300
    assert str(error).splitlines() == [str(error)]


def test_the_servers_message_is_escaped_and_cut_in_the_log(cluster, server, clock, caplog):
    server.fault, clock.end = lambda _: refusal(403, message="no\n\x1b[2J\ud800" + "x" * 9999), 0
    run(lambda: clock.ended, cluster.watch())
    assert caplog.messages == [f"watching the Node: no \ufffd1b[2J?{'x' * 1016} (HTTP 403)"]


def test_messages_are_cut_in_bytes(cluster, server):
    node, verdict = Node.from_json(NODE), failed("a", "卡" * 2000, "")
    condition = writes.condition(node, SimpleNamespace(condition=verdict, repair=None), "now").body["status"][
        "conditions"
    ][0]
    assert condition["message"] == "卡" * 341
    assert writes.event(node, Change("a.b", verdict, None), "now").body["message"] == "a.b: " + "卡" * 339
    server.items["leases"] = [{"metadata": {"name": "turn"}, "spec": {"holderIdentity": "node"}}]
    ReloadLeases(cluster.api, "node", MaintenanceConfig()).renew(verdict.message)
    assert server.requests[-1].body["metadata"]["annotations"] == {"accelnode.io/failed": "卡" * 341}


@pytest.mark.parametrize(
    ("body", "cause"),
    [(b" " * (2 << 20), "larger than the limit of 1 MiB"), (b"[" * 500_000 + b"\n", "recursion")],
    ids=["large", "deep"],
)
def test_an_answer_past_the_limits_is_an_ordinary_error(cluster, server, monkeypatch, body, cause):
    monkeypatch.setattr(api_module, "_ANSWER_BYTES", 1 << 20)
    server.fault, server.handle_error = lambda _: Answer(200, body), lambda *_: None
    with pytest.raises(ApiError, match=cause):
        cluster.api.request("GET", "/api")
    with pytest.raises(ApiError, match=cause):
        list(cluster.api.watch("/api", {}, 30))
