"""What the agent decides on opt-outs, holds and requests for a reload."""

import pytest
from msgspec.structs import replace

from agent.configuration.schema import ReloadOptions
from agent.decide.intents import remember_node, with_hold
from agent.maintenance.reload import cancel
from agent.persistence.memory import RELOAD_STEPS, Hold, Reload
from agent.reporting.documents import labels_json
from tests.support.allocation import KUBELET
from tests.support.host import PROFILES


@pytest.fixture
def cold(host):
    host.add_nic(ready=False)
    host.add_gpu(ready=False)
    host.add_spu(ready=False)
    return host


@pytest.fixture
def warm(host):
    host.add_nic()
    host.add_gpu()
    host.add_spu(node="spu0")
    host.load("nvidia_peermem")
    host.decide()
    return host


def see_node(host, labels=None, annotations=None):
    host.memory = remember_node(host.memory, PROFILES, labels or {}, annotations or {})


def decide(host, config="", **situation):
    return host.decide(config, kubelet=KUBELET, samples={}, **situation)


def loading(decision):
    return {vendor for vendor, actions in decision.actions.items() if actions}


def opted_out(state):
    return {name for name, verdict in state.components.items() if verdict.reason == "opted-out"}


def reloading(host, step, vendor="nvidia"):
    host.memory = replace(host.memory, reload=Reload(vendor, "token", ReloadOptions(), False, step))


@pytest.mark.parametrize(
    ("label", "left"),
    [
        ("accelnode.io/deploy.operands", set()),
        ("accelnode.io/deploy.nvidia", {"mellanox", "moffett"}),
        ("accelnode.io/deploy.nvidia.driver", {"mellanox", "moffett"}),
        ("moffett.ai/spu.deploy.operands", {"mellanox", "nvidia"}),
        ("moffett.ai/spu.deploy.driver", {"mellanox", "nvidia"}),
    ],
)
def test_an_opt_out_stops_loading_until_it_is_true(cold, label, left):
    see_node(cold, {label: "false"})
    assert loading(decide(cold)) == left
    see_node(cold, {label: "true"})
    assert loading(decide(cold)) == {"mellanox", "nvidia", "moffett"}


@pytest.mark.parametrize(
    ("label", "component"),
    [
        ("accelnode.io/deploy.nvidia.peermem", "nvidia.peermem"),
        ("accelnode.io/deploy.nvidia.device-plugin", "nvidia.device-plugin"),
        ("accelnode.io/deploy.nvidia.metrics", "nvidia.metrics"),
        ("moffett.ai/spu.deploy.device-plugin", "moffett.device-plugin"),
        ("moffett.ai/spu.deploy.dcsm-exporter", "moffett.metrics"),
    ],
)
def test_one_component_opts_out_alone(warm, label, component):
    see_node(warm, {label: "False"})
    assert opted_out(decide(warm).state) == {component}


def test_a_vendors_own_labels_can_be_switched_off_for_a_migration(warm):
    see_node(warm, {"moffett.ai/spu.deploy.operands": "false"})
    assert "moffett" not in decide(warm).state.offers
    assert "moffett" in decide(warm, "maintenance: {vendorLabels: false}").state.offers


def test_a_hold_closes_the_library_loads_nothing_and_expires(warm):
    warm.memory = with_hold(warm.memory, "nvidia", Hold("new firmware", until=500.0))
    state = decide(warm, wall=100.0).state
    assert ("nvidia" in state.readable, state.offers["nvidia"].healthy) == (False, 1)

    warm.unload("nvidia_peermem", "nvidia_uvm")
    decision = decide(warm, wall=499.0, now=2000.0)
    assert (loading(decision), decision.wake_at) == (set(), 2001.0)
    assert decision.state.components["nvidia.driver"].message == "nvidia is on hold: new firmware"
    assert loading(decide(warm, wall=510.0, now=2011.0)) == {"nvidia"}


def test_holding_the_rdma_stack_keeps_peer_memory_off_it(warm):
    see_node(warm, annotations={"accelnode.io/hold.mellanox": "OFED upgrade"})
    warm.unload("nvidia_peermem")
    decide(warm)
    decision = decide(warm, now=2000.0)
    assert (loading(decision), decision.state.components["nvidia.peermem"].reason) == (set(), "held")
    see_node(warm, annotations={"accelnode.io/hold.mellanox": "false"})
    assert loading(decide(warm, now=2001.0)) == {"nvidia"}


def test_an_installer_at_work_shows_as_a_hold(warm):
    see_node(warm, {"nvidia.com/gpu.deploy.device-plugin": "paused-for-driver-upgrade"})
    assert [(hold.vendor, hold.by) for hold in decide(warm).state.holds] == [("nvidia", "installer")]


def test_a_host_driver_wins_over_a_driver_image(host):
    config, label = "vendors: {nvidia: {driverImage: 'driver:1'}}", "accelnode.io/nvidia.driver-container"
    host.function("0000:0f:00.0", "10de:20b0", "030200")
    assert labels_json(decide(host, config).state)[label] == "true"
    host.install("nvidia", "nvidia_uvm")
    assert labels_json(decide(host, config).state)[label] == "false"


def test_a_token_is_acted_on_once_even_if_the_state_file_is_lost(warm):
    asked = {"accelnode.io/reload.nvidia": "v2"}
    see_node(warm, annotations=asked)
    assert decide(warm, "maintenance: {remoteReloads: false}").memory.reload is None
    decision = decide(warm)
    assert (decision.memory.reload.token, decision.memory.reload.takes_turn) == ("v2", True)

    warm.memory = replace(warm.memory, reload=None)
    assert decide(warm).memory.reload is None
    warm.memory = replace(warm.memory, tokens={})
    see_node(warm, annotations=asked | decision.state.annotations)
    assert decide(warm).memory.reload is None
    see_node(warm, annotations={"accelnode.io/reload.nvidia": "v3"})
    assert decide(warm).memory.reload.token == "v3"


def test_a_reload_raises_its_flags_and_withdraws_its_devices_without_grace(warm):
    reloading(warm, "withdraw")
    state = decide(warm).state
    raised = {key for key, value in labels_json(state).items() if key.endswith("wait") and value == "true"}
    assert raised == {"accelnode.io/wait", "accelnode.io/nvidia.wait", "accelnode.io/nvidia.peermem.wait"}
    assert (state.offers["nvidia"].healthy, state.offers["moffett"].healthy) == (0, 1)


@pytest.mark.parametrize("step", RELOAD_STEPS)
def test_cancelling_takes_the_shortest_way_back_into_service(warm, step):
    reloading(warm, step)
    ways = dict.fromkeys(("turn", "withdraw", "cordon", "evict"), "uncordon") | {"stop": "load"}
    assert cancel(warm.memory).reload.step == ways.get(step, step)


def test_cancelling_a_drain_that_followed_an_unload_puts_the_driver_back(warm):
    journal = Reload("nvidia", "token", ReloadOptions(), False, "evict", modules=("nvidia_uvm", "nvidia"))
    assert cancel(replace(warm.memory, reload=journal)).reload.step == "load"


def test_a_stranded_node_says_so_after_a_reboot(warm):
    journal = Reload(
        "nvidia", "token", ReloadOptions(), False, "load", failure="load: unsigned", stranded=True
    )
    warm.memory = replace(warm.memory, reload=journal)
    warm.boot("second")
    assert decide(warm).state.annotations["accelnode.io/reload-status.nvidia"] == (
        "token: failed: load: unsigned. The node stays out of service until the driver works"
    )


def test_a_hold_needs_no_reason(cold):
    cold.memory = with_hold(cold.memory, "all", Hold(""))
    assert loading(decide(cold)) == set()


def unused(state):
    return {each.subject: each.evidence for each in state.findings if each.code == "request-unused"}


@pytest.mark.parametrize("key", ["hold.NVIDIA", "Hold.nvidia", "hold.ALL", "HOLD"])
def test_a_hold_is_in_force_in_any_letter_case(cold, key):
    see_node(cold, annotations={f"accelnode.io/{key}": "new\x1b[2J firmware"})
    decision = decide(cold)
    assert ("nvidia" in loading(decision), unused(decision.state)) == (False, {})
    assert [hold.reason for hold in decision.state.holds] == ["new\ufffd1b[2J firmware"]


def test_a_hold_that_was_stored_in_capitals_is_in_force(cold):
    cold.memory = replace(cold.memory, node_annotations={"accelnode.io/hold.NVIDIA": "firmware"})
    assert loading(decide(cold)) == {"mellanox", "moffett"}


def test_an_opt_out_is_in_force_in_any_letter_case_and_beats_its_other_spelling(cold):
    see_node(
        cold, {"accelnode.io/deploy.NVIDIA.Driver": "false", "accelnode.io/deploy.nvidia.driver": "true"}
    )
    assert loading(decide(cold)) == {"mellanox", "moffett"}


@pytest.mark.parametrize(
    ("kind", "name", "value", "said"),
    [
        ("annotations", "hold.nvida", "firmware", "did you mean 'hold.nvidia'?"),
        ("annotations", "hold-nvidia", "firmware", "did you mean 'hold.nvidia'?"),
        ("annotations", "hodl.nvidia", "firmware", "did you mean 'hold.nvidia'?"),
        ("annotations", "hold.nvidia.driver", "firmware", "did you mean 'hold.nvidia'?"),
        ("annotations", "reload.nvida", "v2", "did you mean 'reload.nvidia'?"),
        ("annotations", "reload.NVIDIA", "v2", "did you mean 'reload.nvidia'?"),
        ("annotations", "reload", "v2", "no request has this name"),
        ("annotations", "reload.nvidia", " ", "needs a token"),
        ("annotations", "deploy.nvidia", "false", "only among the Node's labels"),
        ("labels", "hold.nvidia", "true", "only among the Node's annotations"),
        ("labels", "deploy.nvida", "false", "did you mean 'deploy.nvidia'?"),
        ("labels", "deploy.nvidia.deviceplugin", "false", "did you mean 'deploy.nvidia.device-plugin'?"),
        ("labels", "deploy.nvidia", "no", "neither false nor true"),
    ],
)
def test_a_request_that_cannot_be_followed_is_a_finding_and_no_hold(cold, kind, name, value, said):
    see_node(cold, **{kind: {f"accelnode.io/{name}": value}})
    decision = decide(cold)
    assert said in unused(decision.state)[f"accelnode.io/{name}"]
    assert (decision.state.holds, decision.memory.reload, len(loading(decision))) == ((), None, 3)
    see_node(cold)
    assert unused(decide(cold).state) == {}


def test_our_own_keys_and_those_for_an_absent_vendor_are_no_finding(warm):
    labels = labels_json(decide(warm).state) | {"accelnode.io/deploy.hygon.driver": "false"}
    names = ("hold.hygon", "reload.cambricon", "reload-status.nvidia", "cordoned")
    see_node(warm, labels, {f"accelnode.io/{name}": "text" for name in names})
    assert unused(decide(warm).state) == {}


def test_a_token_that_was_stored_unescaped_is_not_acted_on_again(warm):
    asked = {"accelnode.io/reload.nvidia": "v2\x1b"}
    warm.memory = replace(warm.memory, tokens=asked)
    see_node(warm, annotations=asked)
    assert decide(warm).memory.reload is None
