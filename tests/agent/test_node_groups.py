"""One file for nodes with different settings."""

import json
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.configuration.selector import Requirement, parse_selector
from agent.configuration.settings import resolve
from probes.document import DocumentError
from tests.soak.api_server import NODE, ApiServer
from tests.support.agent import accelnode, report
from tests.support.host import uuid_of
from tests.support.waiting import becomes

GPU, GROUP = "nvidia.com/gpu", "accelnode.io/node-group"
CONFIG = """\
nodeGroups:
  - name: sliced
    selector: pool=a
    config:
      vendors: {nvidia: {replicas: 3}}
  - name: a100
    selector: {accelnode.io/nvidia.model: NVIDIA-A100-SXM4-40GB, big: true}
    config:
      vendors: {nvidia: {replicas: 2}}
vendors:
  nvidia: {peermem: false}
"""


@pytest.fixture
def read(host, tmp_path):
    def read(text):
        (tmp_path / "config.yaml").write_text(text)
        return resolve({"config": str(tmp_path / "config.yaml"), "host_root": str(host.root)})

    return read


def chosen(settings, **labels):
    return settings.following(settings.by_node.choose(labels, None))


def group(body, selector="a=b"):
    return f"nodeGroups:\n- name: one\n  selector: {selector}\n  config: {body}\n"


def test_the_first_group_that_matches_is_merged_over_the_base(read):
    def nvidia(**labels):
        settings = chosen(read(CONFIG), **labels)
        return (
            settings.choice.group,
            settings.config.vendor("nvidia").replicas,
            settings.config.vendor("nvidia").peermem,
        )

    a100 = {"accelnode.io/nvidia.model": "NVIDIA-A100-SXM4-40GB", "big": "true"}
    assert nvidia(pool="b") == (None, None, False)
    assert nvidia(**a100) == ("a100", 2, False)
    assert nvidia(pool="a", **a100) == ("sliced", 3, False)


@pytest.mark.parametrize(
    ("selector", "matching", "other"),
    [
        ("a=b", {"a": "b"}, {"a": "B"}),
        ("' a == b , c '", {"a": "b", "c": ""}, {"a": "b"}),
        ("a!=b", {}, {"a": "b"}),
        ("'a in (b, c),!d'", {"a": "c"}, {"a": "c", "d": ""}),
        ("a notin (b)", {}, {"a": "b"}),
        ("a>4", {"a": "10"}, {"a": "x"}),
        (
            "nvidia.com/gpu.product=T4",
            {"nvidia.com/gpu.product": "T4-SHARED"},
            {"nvidia.com/gpu.product": "L4"},
        ),
        ("accelnode.io/nvidia.count=8", {"accelnode.io/nvidia.count": "8"}, {}),
        ("a=", {"a": ""}, {}),
        ("{a: 010}", {"a": "010"}, {"a": "8"}),
        (
            "{matchLabels: {a: on}, matchExpressions: [{key: b, operator: notin, values: [c]}]}",
            {"a": "on"},
            {"a": "on", "b": "c"},
        ),
    ],
)
def test_a_selector_means_what_it_does_in_kubernetes(read, selector, matching, other):
    settings = read(group("{}", selector))
    assert [chosen(settings, **labels).choice.group for labels in (matching, other)] == ["one", None]


@given(st.text("ab=!<>(), in/.-_0\t", max_size=16))
def test_any_text_is_a_selector_or_an_error(text):
    with suppress(ValueError):
        terms = parse_selector(text)
        assert all(isinstance(term, Requirement) and term.key in text for term in terms)
        assert bool(terms) == bool(text.strip())


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (group("{listen: ':1'}"), ":4: nodeGroups[0].config.listen: it cannot differ by node"),
        (group("{Monitors: {enabled: false}}"), ":4: nodeGroups[0].config.monitors: it cannot differ"),
        (group("{maintenance: {maxParallel: 2}}"), "config.maintenance.maxParallel: it cannot differ"),
        (group("{vendors: {nvidia: {driverImage: a}}}"), "vendors.nvidia.driverImage: it cannot differ"),
        (group("{labels: {featureFile: /etc/a}}"), "labels.featureFile: it cannot differ"),
        (group("{nodeGroups: []}"), "groups do not nest"),
        (
            group("{vendors: {nvidia: {replica: 2}}}"),
            ":4: nodeGroups[0].config.vendors.nvidia.replica: unknown key",
        ),
        (group("{vendors: {nvida: {}}}"), ":4: nodeGroups[0].config.vendors.nvida: unknown vendor"),
        (group("[a]"), ":4: nodeGroups[0].config: expected `key: value`"),
        (group("{allocation: {mode: hami}}") + "vendors: {nvidia: {replicas: 2}}", "HAMi divides"),
        (group("{}", "a=b=c"), ":3: nodeGroups[0].selector: 'a=b=c' is not a term"),
        (group("{}", "{a: 'b,c=d'}"), ":3: nodeGroups[0].selector: it has a key or a value"),
        (group("{}", "{matchExpressions: [{key: a, operator: In}]}"), "In needs values"),
        (group("{}", ""), "the key 'selector' is required"),
        (group("{}", "{pool: }"), ":3: nodeGroups[0].selector: a key has no value"),
        (group("{}", "{matchLabels: {pool: }}"), "a key has no value"),
        (group("{}", "nvidia.com/gpu.replicas=1"), "can change nvidia.com/gpu.replicas"),
        (group("{}", GROUP), "cannot choose the group"),
        (group("{}", "accelnode.io/health=failed"), "cannot choose the group"),
        (
            group("{vendors: {nvidia: {exclude: ['0f:00.0']}}}", "accelnode.io/nvidia.count=2"),
            "cannot choose",
        ),
        (group("{}") + "- {name: one, selector: c}", ":5: nodeGroups[1].name: another group is named"),
        ("nodeGroups: [{name: a b, selector: c}]", "is not a name that a label can hold"),
        (f"nodeGroups: {json.dumps([{'name': f'g{n}', 'selector': 'a'} for n in range(65)])}", "limit of 64"),
        (group("&a {vendors: *a}"), "more than the limit of"),
    ],
)
def test_a_bad_group_is_refused_with_its_place(read, text, error):
    with pytest.raises(DocumentError) as refusal:
        read(text)
    assert error in str(refusal.value)


def test_config_check_checks_every_group_and_names_a_mistake_of_the_base_once(host, tmp_path):
    def check(text):
        (tmp_path / "a.yaml").write_text(text)
        return accelnode("config", "check", tmp_path / "a.yaml", "--host-root", host.root)

    assert check(CONFIG).stdout.endswith("Node groups: sliced, a100.\n")
    more = "-\n- {name: two, selector: 'a=b,c', config: {vendors: {hygon: {cdiHooks: true}}}}\n"
    done = check(group("{}") + more + "health: {severities: {xid79: count}}")
    places = [line.split(": ")[1:3] for line in done.stderr.replace(str(tmp_path), "").splitlines()]
    assert (done.returncode, places) == (
        2,
        [
            ["/a.yaml:7", "health.severities.xid79"],
            ["/a.yaml:6", "nodeGroups[2].config.vendors.hygon.cdiHooks"],
            ["/a.yaml:6", "nodeGroups[2].selector"],
        ],
    )


def test_with_no_cluster_the_base_applies(host, agent, kubelet):
    host.add_gpu()
    agent.start(
        "--device-plugin-dir", kubelet.directory, config=group("{vendors: {nvidia: {replicas: 2}}}", "{}")
    )
    becomes(lambda: kubelet.health(GPU), {uuid_of(0): "Healthy"})
    assert agent.status()["nodeGroup"] is None


def test_an_agent_offers_nothing_until_it_has_read_its_node_and_then_remembers_its_group(
    host, agent, kubelet
):
    def start():
        access = "--node-name", NODE, "--kubeconfig", agent.directory / "kubeconfig"
        agent.start("--device-plugin-dir", kubelet.directory, *access, config=CONFIG)

    def offered():
        return len(kubelet.health(GPU) or ()), agent.status()["nodeGroup"]

    host.add_gpu()
    api = ApiServer()
    try:
        (agent.directory / "kubeconfig").write_text(json.dumps(api.kubeconfig))
        api.apply("kubectl", {"metadata": {"labels": {"big": "true"}}})
        api.down = True
        start()
        assert (agent.reason("nvidia.driver"), agent.reason("nvidia.device-plugin")) == (
            "verified",
            "node-unread",
        )
        api.down = False
        # The group selects on a label that the agent publishes, and that the Node does not have yet.
        becomes(offered, (2, "a100"))
        assert {len(each) for each in kubelet.plugins[GPU].lists} == {2}

        api.apply("kubectl", {"metadata": {"labels": {"pool": "a"}}})
        becomes(offered, (3, "sliced"))
        becomes(lambda: api.node["metadata"]["labels"].get(GROUP), "sliced")
        agent.stop()
        labels = report("labels", *agent.common)
        assert (labels[GROUP], labels["nvidia.com/gpu.replicas"]) == ("sliced", "3")
        accelnode("snapshot", agent.directory / "a.tar", *agent.common)

        api.down = True
        del kubelet.plugins[GPU]
        start()
        becomes(offered, (3, "sliced"))
        agent.config.write_text(CONFIG.replace("replicas: 3", "replicas: 5"))
        becomes(offered, (5, "sliced"))
        agent.stop()
    finally:
        api.shutdown()
        api.server_close()
    saved = report("labels", "--host-root", agent.directory / "a.tar", "--config", "")
    assert (saved[GROUP], saved["nvidia.com/gpu.replicas"]) == ("sliced", "3")
