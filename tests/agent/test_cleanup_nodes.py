"""`cleanup-nodes`, against an API server that pages, refuses and loses answers."""

import pytest

from agent.cli.cleanup_nodes import cleanup_nodes as command
from agent.cluster import cleanup_pods
from agent.cluster.api import ApiError
from probes.document import DocumentError

TEMPLATE = cleanup_pods.PodTemplate("cleanup", "ns", {}, {})
SUCCEEDED = {"phase": "Succeeded"}


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


class Server:
    """Lists one item a page. `errors` maps an HTTP method to the errors that its requests get, in order."""

    def __init__(self, statuses, **errors):
        self.statuses, self.errors, self.pods, self.created = statuses, errors, {}, 0
        self.sent = []

    def request(self, method, path, query=None, body=None):
        self.sent.append((method, cleanup_pods.time.now))
        error = self.errors[method].pop(0) if self.errors.get(method) else None
        if error and error.status:
            raise error
        answer = getattr(self, method.lower())(path, query, body)
        if error:  # no HTTP status: the request was carried out, but its response was lost
            raise error
        return answer

    def get(self, path, query, _):
        ready = {"conditions": [{"type": "Ready", "status": "True"}]}
        labels = {"accelnode.io/wait": "false"}
        nodes = [{"metadata": {"name": name, "labels": labels}, "status": ready} for name in self.statuses]
        items, at = nodes if path.endswith("nodes") else [*self.pods.values()], int(query.get("continue", 0))
        return {"items": items[at : at + 1], "metadata": {"continue": str(at + 1) if items[at + 1 :] else ""}}

    def post(self, _, __, pod):
        if pod["metadata"]["name"] in self.pods:
            raise ApiError("already exists", 409)
        self.pods[pod["metadata"]["name"]] = pod | {"status": self.statuses[pod["spec"]["nodeName"]]}
        self.created += 1

    def delete(self, path, *_):
        if not self.pods.pop(path.rpartition("/")[2], None):
            raise ApiError("not found", 404)


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(cleanup_pods, "time", Clock())


def run(server):
    result = cleanup_pods.run_everywhere(server, TEMPLATE, "", 30)
    assert server.pods == {}
    return result


def container(phase, **state):
    return {"phase": phase, "containerStatuses": [{"state": state}]}


def test_each_node_gets_its_own_verdict():
    server = Server(
        {
            "a": SUCCEEDED,
            "b": container("Failed", terminated={"message": "waiting\nerror: another agent runs\n"}),
            "c": container("Pending", waiting={"reason": "ErrImagePull"}),
            "d": container("Running", running={}),
        }
    )
    assert run(server) == (
        ["a"],
        {
            "b": "error: another agent runs",
            "c": "not finished after 30 s: ErrImagePull",
            "d": "not finished after 30 s: its pod is Running",
        },
    )


def test_a_late_role_and_lost_answers_cost_no_node_and_make_no_second_pod():
    forbidden, silence = ApiError("forbidden", 403), ApiError("no answer")
    server = Server(
        {"a": SUCCEEDED, "b": SUCCEEDED}, GET=[forbidden, None, None, silence], POST=[silence, forbidden]
    )
    assert (run(server), server.created) == ((["a", "b"], {}), 2)


def test_a_pod_that_is_refused_is_reported_in_the_servers_words():
    assert run(Server({"a": {}}, POST=[ApiError("invalid", 422)])) == ([], {"a": "invalid"})
    refusals = [ApiError("violates PodSecurity", 403)] * 99
    assert run(Server({"a": {}}, POST=refusals))[1] == {"a": "not finished after 30 s: violates PodSecurity"}


def test_a_server_that_refuses_every_pod_is_not_asked_for_each_node_each_second():
    server = Server({f"node-{n}": SUCCEEDED for n in range(50)}, POST=[ApiError("broken", 500)] * 9999)
    assert set(run(server)[1].values()) == {"not finished after 30 s: broken"}
    assert sum(method == "POST" for method, _ in server.sent) <= 6


def test_one_node_whose_pod_is_refused_stops_no_other():
    class Picky(Server):
        def post(self, path, query, pod):
            if pod["spec"]["nodeName"] == "a":
                raise ApiError("not there", 403)
            super().post(path, query, pod)

    assert run(Picky(dict.fromkeys("abc", SUCCEEDED)))[0] == ["b", "c"]


@pytest.mark.parametrize(("method", "before"), [("GET", 0), ("GET", 2), ("POST", 1), ("DELETE", 0)])
def test_nothing_is_sent_within_a_retry_after(method, before):
    server = Server(dict.fromkeys("ab", SUCCEEDED), **{method: [None] * before + [ApiError("busy", 429, 7)]})
    assert run(server) == (["a", "b"], {})
    refused = [index for index, (each, _) in enumerate(server.sent) if each == method][before]
    assert server.sent[refused + 1][1] - server.sent[refused][1] >= 7


def test_terminal_escapes_in_a_termination_message_are_made_safe():
    server = Server({"a": container("Failed", terminated={"message": "\x1b[2Jgone"})})
    assert run(server)[1] == {"a": "\ufffd1b[2Jgone"}


def test_a_failure_to_list_nodes_is_an_error_and_not_an_empty_list():
    with pytest.raises(ApiError, match="forbidden"):
        run(Server({"a": SUCCEEDED}, GET=[ApiError("forbidden", 403)] * 99))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"name": "a"}', "missing required field `namespace`"),
        ("name: a", "not a pod template"),
        ('{"spec": ' + '{"a": ' * 40_000, "not a pod template"),
        (" " * 300_000, "larger than the limit"),
    ],
    ids=["incomplete", "yaml", "deep", "large"],
)
def test_a_bad_template_is_refused(text, cause, tmp_path):
    (tmp_path / "pod.json").write_text(text)
    with pytest.raises(DocumentError, match=f"pod.json: .*{cause}"):
        command.main([str(tmp_path / "pod.json")], standalone_mode=False)
