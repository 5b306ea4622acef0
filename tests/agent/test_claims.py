"""What the agent decides in Dynamic Resource Allocation mode, without a kubelet or an API server."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.cluster.node import Node
from agent.cluster.slices import slice_writes
from agent.decide.claims import objection
from agent.persistence.memory import Claim
from agent.state import Holding
from probes.runtime import Runtime
from probes.utf8 import cut_to_bytes
from tests.support import paired
from tests.support.allocation import KUBELET
from tests.support.host import uuid_of

DRA = "allocation: {mode: dra}"
GPU, NIC = "nvidia-0000-03-00-0", "mellanox-0000-04-00-0"
NODE = Node.from_json({"metadata": {"name": "node", "uid": "uid", "resourceVersion": "1"}})


@pytest.fixture
def host(host):
    return paired.build(host)


def state_of(host, config=DRA, **kubelet):
    return host.decide(config, kubelet=replace(KUBELET, **kubelet), cdi_directory="/var/run/cdi").state


def offered(state):
    return {name for name, device in state.claimable.items() if device.offered}


def claim(*devices, name="job", pods=("pod",), **more):
    return Claim("team", name, dict.fromkeys(devices, ("request",)), pods, **more)


def stored(writes):
    bodies = (write.body for write in writes)
    return {each["metadata"]["name"]: each | {"metadata": {"resourceVersion": "7"}} for each in bodies}


def test_what_is_published_of_a_pair(host):
    state = state_of(host)
    gpu, nic = (state.claimable[name].attributes for name in (GPU, NIC))
    assert (offered(state), state.offers) == ({GPU, NIC}, {})
    assert gpu == {
        "vendor": "nvidia",
        "role": "accelerator",
        "model": "NVIDIA A100-SXM4-40GB",
        "uuid": uuid_of(0),
        "driverVersion": "550.54.15",
        "gpudirect": "peermem",
        "pair": paired.NIC,
        "pcieSwitch": paired.SWITCH,
        "resource.kubernetes.io/pciBusID": paired.GPU,
        "resource.kubernetes.io/pcieRoot": "pci0000:00",
    }
    assert (nic["pair"], nic["pcieSwitch"], nic["rdmaDevice"]) == (paired.NIC, paired.SWITCH, "mlx5_0")


def test_a_long_model_name_is_cut_to_the_servers_limit_in_bytes(host):
    host.add_gpu("0000:07:00.0", 1, model="加速卡" * 30)
    assert state_of(host).claimable["nvidia-0000-07-00-0"].attributes["model"] == "加速卡" * 7


@given(st.text(), st.integers(0, 40))
def test_text_is_cut_between_characters_and_no_sooner_than_it_must_be(text, limit):
    cut = cut_to_bytes(text, limit)
    assert text.startswith(cut)
    assert len(cut.encode()) <= limit
    assert cut == text or len(text[: len(cut) + 1].encode()) > limit


def test_an_unhealthy_card_is_not_offered_and_not_prepared(host):
    state_of(host)
    host.remove("/dev/nvidia0")
    state = state_of(host)
    assert offered(state) == {NIC}
    assert "is not usable" in objection(claim(GPU), {}, state.claimable, known=False)
    assert objection(claim(GPU, observes=True), {}, state.claimable, known=False) is None


def test_a_device_is_prepared_for_one_claim_at_a_time(host):
    devices = state_of(host).claimable
    assert objection(claim(GPU), {"a": claim(NIC)}, devices, known=False) is None
    assert "held by the claim team/first" in objection(
        claim(GPU), {"a": claim(GPU, name="first")}, devices, known=False
    )


def test_claims_wait_for_the_device_plugins_pods(host):
    state_of(host, "")
    holding = Holding("nvidia.com/gpu", (uuid_of(0),), owner=("team", "old", "main"))
    state = state_of(host, holdings=(holding,), containers=(holding,))
    assert (offered(state), state.offers) == ({NIC}, {})
    assert "now: team/old" in state.components["nvidia.device-plugin"].message


def test_the_device_plugin_waits_for_prepared_claims(host):
    state_of(host)
    host.memory = replace(host.memory, claims={"a": claim(GPU)})
    state = state_of(host, "")
    assert (offered(state), state.offers.keys()) == (set(), {"mellanox"})
    assert "team/job" in state.components["nvidia.device-plugin"].message
    # The container of a claim that is already prepared may restart.
    assert objection(claim(GPU), {}, state.claimable, known=True) is None


def test_nothing_is_offered_if_the_runtime_would_ignore_the_specs(host):
    state = state_of(host, runtime=Runtime("containerd", "1.7.24", "containerd.sock", cdi=False))
    assert (offered(state), state.components["nvidia.device-plugin"].reason) == (set(), "cdi-disabled")


def test_a_pod_is_told_the_nics_of_all_its_claims(host):
    host.add_nic("0000:05:00.0", 1)
    state_of(host)
    claims = {"a": claim(GPU), "b": claim(NIC), "c": claim("mellanox-0000-05-00-0", pods=("other",))}
    host.memory = replace(host.memory, claims=claims)
    told = {device.names[0]: device.env["NCCL_IB_HCA"] for device in state_of(host).specs["claim"].devices}
    assert told == {"a": "=mlx5_0", "b": "=mlx5_0", "c": "=mlx5_1"}


def test_slices_are_split_written_once_and_shrunk(host):
    gpu = replace(state_of(host).claimable[GPU], mebibytes=40960)
    devices = [replace(gpu, name=f"gpu-{number}") for number in range(130)]
    existing = stored(slice_writes(NODE, devices, {}))
    assert [len(each["spec"]["devices"]) for each in existing.values()] == [128, 2]
    assert existing["node-accelnode-1"]["spec"]["devices"][0]["capacity"] == {"memory": {"value": "40Gi"}}
    assert slice_writes(NODE, devices, existing) == []

    delete, put = slice_writes(NODE, devices[:8], existing)
    assert (delete.method, delete.path.rpartition("/")[2]) == ("DELETE", "node-accelnode-1")
    assert put.body["spec"]["pool"] == {"name": "node", "generation": 2, "resourceSliceCount": 1}
