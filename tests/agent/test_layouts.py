"""Which MIG layout is requested, and what is offered meanwhile.

tests/lab/test_layouts.py runs whole changes of layout.
"""

from msgspec.structs import replace

from agent.decide.boot import pods_await_devices
from agent.persistence.memory import NodeChoice
from agent.state import OWN_FAMILY, Holding, Sample
from modules.verdict import ready
from probes.readings import Readings
from tests.support.agent import accelnode
from tests.support.allocation import GPU, KUBELET, findings, usable
from tests.support.host import uuid_of
from tests.support.instances import write_capability

CARD = "0000:0f:00.0"
STATE = "nvidia.com/mig.config.state"
OFF = "vendors: {nvidia: {migStrategy: mixed}}"
ON = "vendors: {nvidia: {migStrategy: mixed, migLayouts: {enabled: true, default: from-config}}}"
BY_LABEL = NodeChoice(layouts={"nvidia": "from-label"})


def state_of(host, config=ON, **situation):
    return host.decide(config, **{"kubelet": KUBELET, **situation}).state


def add_instance(host):
    write_capability(host, "gi1", 12)
    write_capability(host, "gi1/ci0", 13)


def test_the_label_wins_over_a_command_and_that_over_the_configuration(host):
    def asked(config=ON, **situation):
        layout = state_of(host, config, **situation).vendors[0].layout
        return layout and (layout.name, layout.by)

    host.add_gpu()
    assert asked() == ("from-config", "config")
    host.memory = host.memory.with_kept_layout("nvidia", commanded="from-command")
    assert asked() == ("from-command", "command")
    assert asked(choice=BY_LABEL) == ("from-label", "label")
    assert asked(choice=replace(BY_LABEL, managed_layouts=("nvidia",))) is None
    assert asked(OFF, choice=BY_LABEL) is None


def test_without_the_opt_in_there_is_no_mig_component_and_no_state_label(host):
    host.add_gpu()
    state = state_of(host, OFF, choice=BY_LABEL)
    assert ("nvidia.mig" in state.components, STATE in state.labels[OWN_FAMILY]) == (False, False)
    assert usable(state) == {GPU: [uuid_of(0)]}


def test_a_card_that_was_on_offer_stays_so_while_the_layout_is_checked_but_not_after_a_reboot(host):
    host.add_gpu()
    state_of(host, OFF)
    host.memory = host.memory.with_kept_layout("nvidia", answers=True)
    state = state_of(host)
    assert (usable(state), state.labels[OWN_FAMILY][STATE]) == ({GPU: [uuid_of(0)]}, "pending")

    host.boot("second")
    absent = replace(KUBELET, present=False, holdings=(Holding("nvidia.com/mig-1g.5gb", ("MIG-a",)),))
    assert pods_await_devices(state_of(host, kubelet=absent), absent)
    state = state_of(host)
    assert usable(state) == {GPU: []}
    assert state.components["nvidia.device-plugin"].message == "waiting for the layout: checking from-config"
    assert (state.labels[OWN_FAMILY]["accelnode.io/nvidia.wait"], state.condition.done) == ("false", False)


def test_a_node_that_has_not_been_read_gets_no_offer_and_no_state_label(host):
    host.add_gpu()
    state = state_of(host, choice=NodeChoice(known=False))
    assert STATE not in state.labels[OWN_FAMILY]
    assert usable(state_of(host, choice=BY_LABEL)) == {GPU: []}


def test_after_the_mig_manager_no_instance_is_offered_by_an_old_id(host):
    def samples(listing):
        return {"nvidia": Sample(ready("sampling", ""), {CARD: Readings(traits={"partitions": listing})})}

    def label(value):
        host.memory = replace(host.memory, node_labels={"nvidia.com/gpu.deploy.device-plugin": value})

    host.add_gpu()
    add_instance(host)
    before = state_of(host, OFF, samples=samples("gi1/ci0,3g.20gb,MIG-old"))
    assert usable(before) == {"nvidia.com/mig-3g.20gb": ["MIG-old"]}

    label("paused-for-mig-change")
    paused = state_of(host, OFF, samples={})
    assert (paused.readable, [hold.by for hold in paused.holds]) == ({}, ["installer"])
    label("true")
    assert not any(usable(state_of(host, OFF, samples={})).values())
    after = state_of(host, OFF, samples=samples("gi1/ci0,4g.20gb,MIG-new"))
    assert usable(after) == {"nvidia.com/mig-4g.20gb": ["MIG-new"]}


def test_a_card_that_waits_keeps_no_other_from_pods_and_a_strategy_that_hides_instances_is_told(host):
    host.add_gpu()
    host.add_gpu("0000:47:00.0", 1)
    listed = {CARD: Readings(traits={"partitions": "gi1/ci0,3g.20gb,MIG-a"})}
    situation = {"samples": {"nvidia": Sample(ready("sampling", ""), listed)}}
    situation["kubelet"] = replace(KUBELET, registered=frozenset([GPU]))
    add_instance(host)
    binding = state_of(host).facts.vendors[0].cards[0].function.binding
    host.memory = host.memory.with_layout_status("nvidia", released={CARD: binding})
    state = state_of(host, ON.replace("mixed", "single"), **situation)
    assert (usable(state), "mig-offered-whole" in findings(state)) == ({GPU: ["MIG-a"]}, False)
    assert (
        CARD
        in findings(state_of(host, ON.replace("mixed", "none"), **situation))["mig-offered-whole"].evidence
    )


def test_without_readings_the_labels_stay_those_of_the_card(host):
    host.add_gpu()
    add_instance(host)
    state = state_of(host, "{vendors: {nvidia: {migStrategy: single}}, metrics: {enabled: false}}")
    assert state.labels["gpuFeatureDiscovery"]["nvidia.com/gpu.product"] == "NVIDIA-A100-SXM4-40GB"


def test_config_check_reads_the_layouts(host, tmp_path):
    (layouts := tmp_path / "mig.yaml").write_text("version: v2\n")
    (config := tmp_path / "config.yaml").write_text(ON.replace("default: from-config", f"file: {layouts}"))
    done = accelnode("config", "check", config, "--host-root", host.root)
    assert (
        done.returncode,
        f"{layouts}:1: version: unknown value 'v2'" in " ".join(done.stderr.split()),
    ) == (2, True)
