"""What each version of HAMi's scheduler makes of the agent's writes to the Node."""

import pytest
from msgspec.structs import replace

from agent.allocation import hami
from agent.cluster import writes
from agent.cluster.api import Api
from agent.cluster.node import Node
from tests.support.allocation import served
from tests.support.hami import HANDSHAKE, REGISTER, VERSIONS, AnnotatingApi, Scheduler, settings_for
from tests.support.host import uuid_of

ADDRESSES = "0000:0f:00.0", "0000:47:00.0"
BOTH = [uuid_of(0), uuid_of(1)]
FILES = hami.limiter_files("/usr/local/vgpu")
OTHER_PLUGIN = {"other_sockets": ("/d/nvidia-gpu.sock",)}
every_version = pytest.mark.parametrize("version", VERSIONS)


class Cluster:
    """A node with two cards that the scheduler has read."""

    def __init__(self, host, server, version):
        self.host, self.server, self.api = host, server, Api(server.kubeconfig)
        self.scheduler = Scheduler(version, self.api, "node")
        self.config = f"allocation: {{mode: hami, hami: {{{settings_for(version)}}}}}"
        for minor, address in enumerate(ADDRESSES):
            host.add_gpu(address, minor)
        self.decide()
        server.allocatable(20)
        self.run(15)
        assert self.scheduler.usable() == BOTH

    def decide(self, config=None, files=FILES, **situation):
        config = config or self.config
        facts = replace(self.host.observe(config), found_files=frozenset(files))
        traits = {address: {"memory": "40960"} for address in ADDRESSES}
        self.state = served(self.host, config, facts=facts, traits=traits, **situation)
        self.write()

    def write(self):
        for plan in (writes.notes, lambda *pair: writes.handshake(*pair, self.scheduler.time())):
            if write := plan(Node.from_json(self.server.node), self.state):
                write.send(self.api)
                assert plan(Node.from_json(self.server.node), self.state) is None

    def run(self, seconds):
        """Runs the scheduler's rounds. The agent sees each of the scheduler's writes at once."""
        for _ in range(seconds // 15):
            self.write()
            self.scheduler.tick()
            self.write()


@pytest.fixture
def cluster(host, tmp_path, version):
    server = AnnotatingApi(tmp_path)
    yield Cluster(host, server, version)
    server.stop()


@every_version
def test_a_displaced_node_gets_no_pod_from_the_next_round_until_it_is_back(cluster):
    cluster.decide(**OTHER_PLUGIN)
    cluster.server.allocatable(2)
    for _ in range(7):
        cluster.run(15)
        assert cluster.scheduler.usable() == []
    cluster.server.allocatable(0)
    cluster.decide(now=2000.0)
    cluster.run(15)
    cluster.decide(now=2015.0)
    cluster.server.allocatable(20)
    cluster.run(15)
    assert cluster.scheduler.usable() == BOTH


@pytest.mark.parametrize("version", VERSIONS[1:])
def test_a_withdrawn_registration_would_stay_in_the_cache_until_the_agent_closes_it(cluster, version):
    cluster.scheduler.annotate({REGISTER: None})
    cluster.server.allocatable(2)
    for _ in range(6):
        cluster.scheduler.tick()
    assert cluster.scheduler.usable() == BOTH
    cluster.decide(**OTHER_PLUGIN)
    cluster.run(15)
    assert cluster.scheduler.usable() == []


@pytest.mark.parametrize("version", ["2.5", "2.7", "2.9", "2.10"])
def test_a_change_is_read_even_if_the_kubelets_count_came_first(cluster):
    cluster.server.allocatable(2)
    cluster.run(15)
    cluster.decide(**OTHER_PLUGIN)
    cluster.run(15)
    assert cluster.scheduler.usable() == []


@pytest.mark.parametrize("version", ["2.7"])
def test_a_change_is_read_even_if_it_crosses_a_handshake_request(cluster):
    cluster.scheduler.annotate({HANDSHAKE: "Reported"})
    seen = Node.from_json(cluster.server.node)
    cluster.scheduler.tick()
    closed = hami.out_of_service(seen.annotations[REGISTER])
    vendors = [replace(each, annotations={REGISTER: closed}) for each in cluster.state.vendors]
    writes.notes(seen, replace(cluster.state, vendors=vendors)).send(cluster.api)
    cluster.scheduler.tick()
    assert cluster.scheduler.usable() == []


@pytest.mark.parametrize("version", ["2.7"])
def test_a_change_is_read_even_if_a_handshake_request_overwrote_its_answer(cluster):
    cluster.decide(**OTHER_PLUGIN)
    cluster.scheduler.annotate({HANDSHAKE: cluster.scheduler.time("Requesting_%Y-%m-%d %H:%M:%S")})
    cluster.run(30)
    assert cluster.scheduler.usable() == []


@pytest.mark.parametrize("version", ["2.7", "2.10"])
@pytest.mark.parametrize(
    "change",
    [
        {"config": "allocation: {mode: device-plugin}"},
        {"config": "allocation: {mode: 'off'}"},
        {"config": "{allocation: {mode: hami}, vendors: {nvidia: {devicePlugin: false}}}"},
        {"files": ()},
    ],
    ids=["another mode", "off", "no device plugin", "no limiter"],
)
def test_however_the_agent_stops_giving_limits_the_scheduler_stops_too(cluster, change):
    cluster.decide(**change)
    cluster.server.allocatable(2)
    cluster.run(15)
    assert cluster.scheduler.usable() == []


@every_version
def test_an_unhealthy_card_is_passed_over(cluster):
    cluster.host.remove("/dev/nvidia1")
    cluster.decide()
    cluster.server.allocatable(10)
    cluster.run(15)
    assert cluster.scheduler.usable() == [uuid_of(0)]


@pytest.mark.parametrize("version", ["2.10"])
def test_the_registration_of_hamis_own_plugin_stands_until_that_has_gone(cluster):
    ours = cluster.scheduler.annotations()[REGISTER]
    cluster.scheduler.annotate({REGISTER: (theirs := ours.replace('"numa":0,', ""))})
    cluster.decide(**OTHER_PLUGIN)
    cluster.decide(now=2000.0)
    assert cluster.scheduler.annotations()[REGISTER] == theirs != ours
    cluster.decide(now=2015.0)
    assert cluster.scheduler.annotations()[REGISTER] == ours


@pytest.mark.parametrize(
    ("version", "questions"), [("2.5", 5), ("2.7", 5), ("2.8", 0), ("2.9", 1), ("2.10", 1)]
)
def test_only_old_schedulers_are_answered_and_none_drops_the_node(cluster, questions):
    for _ in range(8):
        cluster.run(15)
        assert cluster.scheduler.usable() == BOTH
    assert cluster.scheduler.questions == questions


@pytest.mark.parametrize("version", ["2.6"])
@pytest.mark.parametrize(
    ("age", "answered"), [(-3600, True), (-5, False), (0, False), (9, False), (10, True)]
)
def test_a_fresh_handshake_request_waits_unless_the_clocks_disagree(cluster, age, answered):
    cluster.scheduler.now += age
    cluster.write()
    assert cluster.scheduler.annotations()[HANDSHAKE].startswith("Reported") == answered


@pytest.mark.parametrize("version", ["2.7"])
def test_the_handshake_is_not_answered_while_the_nodes_registration_is_out_of_date(cluster):
    node = Node.from_json(cluster.server.node)
    later = "2027-01-01T00:00:00Z"
    assert writes.handshake(node, cluster.state, later)
    cluster.host.remove("/dev/nvidia1")
    cluster.decide()
    assert writes.handshake(node, cluster.state, later) is None
