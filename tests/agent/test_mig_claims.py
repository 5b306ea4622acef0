"""What the agent decides on MIG instances and extended resources in `dra` mode."""

import asyncio
import re
import time
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.allocation.offer import DRA_DRIVER
from agent.cluster.backoff import Backoff
from agent.configuration.schema import Config
from agent.daemon.kubelet_gate import KubeletGate
from agent.decide.claims import claims_on, objection
from agent.decide.extended import GATE, GATES, kubelet_serves, with_resources
from agent.decide.partitions import Partition
from agent.local.cdi import spec_json
from agent.persistence.memory import Claim
from agent.state import Holding
from probes.kubelet_gates import kubelet_gates
from probes.root import HostRoot
from tests.support.allocation import GPU, served
from tests.support.faults import FIRST, SECOND
from tests.support.host import parse_config, uuid_of
from tests.support.instances import create_instance, destroy_instance

CARD, OTHER = "nvidia-0000-0f-00-0", uuid_of(1)


def config(keys=""):
    return f"allocation: {{mode: dra}}\nvendors: {{nvidia: {{{keys}}}}}"


def state_with(host, *listed, keys="", **kubelet):
    return served(host, config(keys), traits={FIRST: {"partitions": " ".join(listed)}}, **kubelet)


def offered(state):
    return {each.attributes.get("uuid"): each for each in state.claimable.values() if each.offered}


def hold(host, *names):
    claims = {name: Claim("team", f"job-{n}", {name: ("gpu",)}, ("pod",)) for n, name in enumerate(names)}
    host.memory = replace(host.memory, claims=claims)
    return claims[names[0]]


def test_a_card_in_mig_mode_is_offered_as_its_instances(gpus):
    listed = create_instance(gpus, 1, "3g.20gb"), create_instance(gpus, 2, "1g.5gb+me")
    state_with(gpus, *listed)
    gpus.memory.cards[FIRST].traits.update({"memory": "40960", "partition.3g.20gb.memory": "20096"})
    devices = offered(state := served(gpus, config()))
    assert devices.keys() == {"MIG-1", "MIG-2", OTHER}
    assert (devices["MIG-1"].mebibytes, devices["MIG-2"].mebibytes) == (20096, None)
    assert devices["MIG-2"].name == f"{CARD}-1g-5gb-me-26314a44"
    assert devices["MIG-2"].attributes.items() >= {
        ("profile", "1g.5gb+me"),
        ("parentUUID", uuid_of(0)),
        ("resource.kubernetes.io/pciBusID", FIRST),
    }
    assert ["gpudirect" in devices[uuid].attributes for uuid in ("MIG-2", OTHER)] == [False, True]
    spec = spec_json(state.specs["nvidia"])
    (edits,) = (d for d in spec["devices"] if f"{spec['kind']}={d['name']}" == devices["MIG-2"].cdi_name)
    assert [node["path"] for node in edits["containerEdits"]["deviceNodes"]] == [
        *("/dev/nvidia0", "/dev/nvidia-caps/nvidia-cap20", "/dev/nvidia-caps/nvidia-cap21")
    ]


def test_a_card_is_not_whole_for_lack_of_instances_or_of_their_names_or_nodes(gpus):
    assert offered(state := state_with(gpus)).keys() == {OTHER}
    assert "MIG mode" in state.claimable[CARD].trouble
    listed = create_instance(gpus, 1, "3g.20gb")
    # The kernel lists the instance before NVML does.
    assert offered(state_with(gpus, "whole")).keys() == {OTHER}
    gpus.remove("/dev/nvidia-caps/nvidia-cap11")
    assert offered(state_with(gpus, listed)).keys() == {OTHER}


def test_a_name_stays_with_its_instance(gpus):
    first, second = create_instance(gpus, 1, "3g.20gb"), create_instance(gpus, 2, "3g.20gb")
    before = offered(state_with(gpus, first, second))
    destroy_instance(gpus, 1)
    assert offered(state_with(gpus, second))["MIG-2"] == before["MIG-2"]
    # The driver gives the same UUID to another profile in the same place.
    after = offered(state_with(gpus, create_instance(gpus, 1, "1c.3g.20gb"), second))["MIG-1"]
    assert after.name != before["MIG-1"].name
    assert after.cdi_name != before["MIG-1"].cdi_name


@given(st.from_regex(r"(?a)[a-z0-9][-\w.+]{0,30}", fullmatch=True), st.text(min_size=1))
def test_any_profile_gives_a_key_that_the_api_server_and_cdi_take(shape, uuid):
    assert re.fullmatch(r"[a-z0-9][-a-z0-9]*[a-z0-9]", Partition(uuid, shape, ()).key)


def test_a_claim_of_an_earlier_layout_keeps_the_card_from_new_claims_and_disturbs_no_other(gpus):
    listed = [create_instance(gpus, number, "1g.5gb") for number in (1, 2, 3)]
    before = offered(state_with(gpus, *listed))
    lost = hold(gpus, before["MIG-1"].name, before["MIG-2"].name)
    destroy_instance(gpus, 1)
    holding = Holding(DRA_DRIVER, tuple(lost.devices), owner=("team", "pod", "main"))
    state = state_with(gpus, *listed, containers=(holding,))
    assert offered(state).keys() == {"MIG-2", OTHER}
    assert "team/job-0 still holds" in state.claimable[before["MIG-3"].name].trouble
    for claim in (lost, replace(lost, observes=True)):
        assert "partitioned differently" in objection(claim, {}, state.claimable, known=True)
    assert [len(claims_on("nvidia", [card], gpus.memory)) for card in (FIRST, SECOND)] == [2, 0]
    assert [len(each.owners) for each in state.vendors[0].devices] == [1, 0]
    hold(gpus, before["MIG-2"].name)
    assert offered(state_with(gpus, *listed)).keys() == {"MIG-2", "MIG-3", OTHER}


def test_a_card_is_not_given_out_whole_and_in_parts(gpus):
    hold(gpus, CARD)
    state = state_with(gpus, listed := create_instance(gpus, 1, "7g.40gb"))
    assert offered(state).keys() == {OTHER}
    gpus.memory = replace(gpus.memory, claims={})
    hold(gpus, offered(state_with(gpus, listed))["MIG-1"].name)
    destroy_instance(gpus, 1)
    assert offered(state_with(gpus, "whole")).keys() == {OTHER}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", {OTHER: GPU}),
        ("migStrategy: mixed", {"MIG-1": "nvidia.com/mig-1g.5gb.me", OTHER: GPU}),
        ("migStrategy: single", {}),
        (f"migStrategy: single, exclude: ['{SECOND}']", {"MIG-1": GPU}),
        ("resourceName: x.io/gpu, replicas: 2, renameShared: true", {OTHER: "x.io/gpu"}),
        ("resourceByModel: {'*A100*': x.io/a100}, replicasByResource: {'*': 3}", {OTHER: "x.io/a100"}),
    ],
)
def test_a_device_has_the_resource_that_the_device_plugin_would_offer_it_as(gpus, keys, expected):
    gpus.add_nic()
    state = state_with(gpus, create_instance(gpus, 1, "1g.5gb+me"), keys=keys)
    devices = [each.attributes for each in with_resources(state, parse_config(config(keys)))]
    assert {each.get("uuid"): each["resource"] for each in devices if "resource" in each} == expected
    assert "MIG-1" in offered(state)
    unused = [each for each in state.findings if each.subject == "vendors.nvidia.migStrategy"]
    assert ["1g.5gb+me and whole cards" in each.evidence for each in unused] == [True] * (not expected)


@pytest.mark.parametrize(
    ("arguments", "version", "expected"),
    [
        ("", "v1.35.2-eks-1", False),
        ("", "v1.36.0", True),
        ("", "", False),
        ("--config /commented.yaml", "v1.34.3", False),
        ("--config=/on.json", "v1.34.3", True),
        ("--config=/on.json --config-dir /drop", "v1.36.0", False),
        (f"--config-dir /drop --feature-gates A=false,{GATE}=true --feature-gates=B=true", "v1.34.3", True),
        (f"--feature-gates={GATE}Capacity=true", "v1.35.0", False),
        ("--config=/missing.yaml", "v1.36.0", False),
        (f"--config=/missing.yaml --feature-gates={GATE}=true", "v1.36.0", True),
        ("--feature-gates=AllAlpha=true", "v1.35.0", True),
        ("--feature-gates=AllBeta=false", "v1.36.0", False),
    ],
)
def test_the_kubelets_feature_gate_is_read_from_its_flags_files_and_version(
    host, arguments, version, expected
):
    root = HostRoot.open(host.root)
    assert kubelet_gates(root, GATES) is None
    host.write("/commented.yaml", f"featureGates:\n  # {GATE}: true\n  A: true")
    host.write("/on.json", f'{{"featureGates": {{"{GATE}": true}}}}')
    host.write("/drop/below/10.conf", f"featureGates:\n  {GATE}: false")
    host.write("/proc/70/comm", "kubelet")
    host.write("/proc/70/cmdline", "\0".join(["kubelet", *arguments.split()]))
    assert kubelet_serves(kubelet_gates(root, GATES), version) is expected


def test_a_kubelet_that_is_away_or_inside_another_program_is_not_taken_to_have_the_gate(host):
    def after_registering(gate):
        async def read():
            await gate._read(kubelet_runs=True)
            return gate.is_on

        return asyncio.run(read())

    def gate(version):
        nodes = {"items": [{"status": {"nodeInfo": {"kubeletVersion": version}}}]}
        api = SimpleNamespace(backoff=Backoff(time.monotonic), request=lambda *_: nodes)
        settings = SimpleNamespace(host=HostRoot.open(host.root), config=Config(), node_name="a")
        return KubeletGate(SimpleNamespace(settings=settings), api, asyncio.Event(), lambda: None)

    assert [after_registering(gate(each)) for each in ("v1.35.1+k3s1", "v1.36.0+k3s1")] == [False, True]
    host.write("/proc/70/comm", "kubelet")
    host.write("/proc/70/cmdline", f"kubelet\0--feature-gates={GATE}=false")
    assert not after_registering(own := gate("v1.36.0"))
    host.remove("/proc/70")
    assert not after_registering(own)
