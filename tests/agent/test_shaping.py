"""Replicas, names, exclusions and MIG devices."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from agent.allocation.offer import Offer, OfferedDevice
from agent.decide.list_size import list_bytes
from agent.kubelet.answers import RefusedError, device_list
from agent.state import Holding
from tests.support.allocation import GPU, answer, env, findings, nodes, offer_of, served, usable
from tests.support.host import uuid_of
from tests.support.instances import write_capability

FIRST, SECOND = "0000:0f:00.0", "0000:47:00.0"
A100, T4 = uuid_of(0), uuid_of(1)
SHARED_NODES = {"nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"}


@pytest.fixture
def gpus(host):
    host.add_gpu(FIRST, 0)
    host.add_gpu(SECOND, 1, model="Tesla T4")
    return host


def nvidia(keys):
    return f"vendors: {{nvidia: {{{keys}}}}}"


def test_replicas_of_any_vendor_are_the_same_card_and_share_its_health(gpus):
    gpus.add_dcu("0000:37:00.0")
    config = "vendors: {nvidia: {replicas: 2}, hygon: {replicas: 3}}"
    state = served(gpus, config)
    assert usable(state)["hygon.com/dcu"] == [f"0000:37:00.0::{index}" for index in range(3)]
    both = answer(state, GPU, f"{T4}::0", f"{T4}::1")
    assert (nodes(both), env(both)) == ({"nvidia1", *SHARED_NODES}, {"NVIDIA_VISIBLE_DEVICES": T4})
    gpus.remove("/dev/nvidia0")
    assert usable(served(gpus, config))[GPU] == [f"{T4}::0", f"{T4}::1"]


def test_renaming_and_the_limit_of_one_apply_only_with_replicas(gpus):
    keys = "renameShared: true, onePerContainer: true"
    assert nodes(answer(served(gpus, nvidia(keys)), GPU, A100, T4)) >= {"nvidia0", "nvidia1"}
    state = served(gpus, nvidia(f"{keys}, replicas: 2"))
    assert list(usable(state)) == [f"{GPU}.shared"]
    assert "nvidia0" in nodes(answer(state, f"{GPU}.shared", f"{A100}::1"))
    with pytest.raises(RefusedError, match=r"may ask for one nvidia\.com/gpu\.shared"):
        answer(state, f"{GPU}.shared", f"{A100}::1", f"{T4}::0")


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        ("'*t4': nvidia.com/t4", {GPU: [A100], "nvidia.com/t4": [T4]}),
        ("'*A100*': x.io/big, '*': x.io/rest", {"x.io/big": [A100], "x.io/rest": [T4]}),
        ("Tesla-T4: x.io/t4, NVIDIA-A100-*: x.io/big", {"x.io/big": [A100], "x.io/t4": [T4]}),
        ("'*H100*': x.io/none", {GPU: [A100, T4]}),
    ],
)
def test_the_first_matching_model_names_the_resource(gpus, models, expected):
    assert usable(served(gpus, nvidia(f"resourceByModel: {{{models}}}"))) == expected


@pytest.mark.parametrize("name", [FIRST, "0F:00.0", "00000000:0F:00.0", A100, A100.upper()])
def test_an_excluded_card_is_not_even_capacity(gpus, name):
    assert list(offer_of(served(gpus, nvidia(f"exclude: [{name}]")), GPU).devices) == [T4]


@pytest.mark.parametrize(
    ("holding", "keys", "expected"),
    [
        (Holding(GPU, (A100,)), "resourceName: x.io/new", {"x.io/new": [T4]}),
        (Holding("x.io/old", (A100,)), "resourceName: x.io/new", {"x.io/new": [T4]}),
        (Holding("x.io/old", (f"{T4}::1",)), "", {GPU: [A100]}),
        (Holding(GPU, (f"{A100}::2",)), "replicas: 2", {GPU: [f"{T4}::0", f"{T4}::1"]}),
        (Holding(GPU, (T4,)), "resourceByModel: {'*T4': x.io/t4}", {GPU: [A100], "x.io/t4": []}),
    ],
)
def test_reshaping_never_books_a_busy_card_twice(gpus, holding, keys, expected):
    assert usable(served(gpus, nvidia(keys), holdings=(holding,))) == expected


def test_hygons_newer_name_takes_over_its_plugins_pods(host):
    host.add_dcu("0000:37:00.0", 0)
    host.add_dcu("0000:38:00.0", 1)
    config = "vendors: {hygon: {resourceName: hygon.com/hcu}}"
    state = served(host, config, holdings=(Holding("hygon.com/hcu", ("0000:37:00.0",)),))
    assert usable(state) == {"hygon.com/hcu": ["0000:37:00.0", "0000:38:00.0"]}
    assert "dri/renderD129" in nodes(answer(state, "hygon.com/hcu", "0000:38:00.0"))
    state = served(host, config, holdings=(Holding("hygon.com/dcu", ("0000:37:00.0",)),))
    assert usable(state) == {"hygon.com/hcu": ["0000:38:00.0"]}


def partition(host, gpu, *shapes):
    """Creates MIG devices, and returns what NVML says of them."""
    listed = []
    for instance, shape in enumerate(shapes, 1):
        minor = 100 * gpu + 10 * instance
        write_capability(host, f"gi{instance}", minor, gpu)
        write_capability(host, f"gi{instance}/ci0", minor + 1, gpu)
        listed.append(f"gi{instance}/ci0,{shape},MIG-{gpu}-{instance}")
    return {"partitions": " ".join(listed)}


def test_mixed_names_each_shape_and_leaves_whole_cards_their_name(gpus):
    traits = {FIRST: partition(gpus, 0, "3g.20gb", "1g.5gb+me", "3g.20gb")}
    state = served(gpus, nvidia("migStrategy: mixed"), traits=traits)
    assert usable(state) == {
        GPU: [T4],
        "nvidia.com/mig-1g.5gb.me": ["MIG-0-2"],
        "nvidia.com/mig-3g.20gb": ["MIG-0-1", "MIG-0-3"],
    }
    given = answer(state, "nvidia.com/mig-3g.20gb", "MIG-0-3")
    assert nodes(given) == {"nvidia0", "nvidia-caps/nvidia-cap30", "nvidia-caps/nvidia-cap31", *SHARED_NODES}
    assert env(given) == {"NVIDIA_VISIBLE_DEVICES": "MIG-0-3"}
    (described,) = (each for each in state.specs["nvidia"].devices if "MIG-0-3" in each.names)
    assert (described.names[0], len(described.nodes), described.whole) == ("0:2", 3, False)
    assert usable(served(gpus, traits=traits)) == {GPU: [A100, T4]}


def test_single_needs_every_card_partitioned_alike(gpus):
    config, traits = nvidia("migStrategy: single"), {FIRST: partition(gpus, 0, "3g.20gb", "3g.20gb")}
    state = served(gpus, config, traits=traits)
    assert (usable(state), state.components["nvidia.device-plugin"].reason) == ({GPU: []}, "mig-not-uniform")
    traits[SECOND] = partition(gpus, 1, "3g.20gb")
    assert usable(served(gpus, config, traits=traits)) == {GPU: ["MIG-0-1", "MIG-0-2", "MIG-1-1"]}


def test_the_kernel_says_which_mig_devices_exist_and_the_library_only_names_them(host):
    host.add_gpu(FIRST)
    config, traits = nvidia("migStrategy: single"), {FIRST: partition(host, 0, *["1g.5gb"] * 3)}
    assert usable(served(host, config)) == {GPU: []}
    served(host, config, traits=traits)
    host.remove("/proc/driver/nvidia/capabilities/gpu0/mig/gi1")
    host.remove("/dev/nvidia-caps/nvidia-cap21")
    devices = offer_of(served(host, config), GPU).devices
    assert {name: each.healthy for name, each in devices.items()} == {"MIG-0-2": False, "MIG-0-3": True}


@settings(max_examples=25)
@given(st.integers(1, 130), st.none() | st.sampled_from([0, 1, 200]), st.sampled_from([2, 10, 11, 101, 1000]))
def test_a_lists_size_is_known_without_building_it(length, numa_node, copies):
    ids = [f"{'u' * length}::{index}" for index in range(copies)]
    offer = Offer(GPU, {name: OfferedDevice(name, False, numa_node) for name in ids})
    assert (
        list_bytes([OfferedDevice("u" * length, True, numa_node)], copies, "::")
        == device_list(offer).ByteSize()
    )


def test_a_list_that_the_kubelet_would_refuse_fails_and_is_not_built(host):
    for minor in range(72):
        host.add_gpu(f"0000:{minor + 16:02x}:00.0", minor)
    facts = host.observe()
    for config in (nvidia("replicas: 1000"), "allocation: {mode: hami, hami: {split: 1000}}"):
        state = served(host, config, facts=facts)
        verdict = state.components["nvidia.device-plugin"]
        assert (verdict.state, verdict.reason, offer_of(state, GPU).devices) == (
            "failed",
            "too-many-devices",
            {},
        )
        assert "72000 devices" in findings(state)["too-many-devices"].evidence
    advised = int(verdict.remedy.split()[-3])
    assert (
        0.98
        < list_bytes(offer_of(served(host, facts=facts), GPU).devices.values(), advised, "-") / (4 << 20)
        <= 1
    )


def test_pools_past_the_limit_of_all_pools_fail_and_the_others_are_served(host, monkeypatch):
    monkeypatch.setattr("agent.decide.nic_pools.MAX_POOL_REPLICAS", 130)
    host.add_nic()
    state = served(
        host, "rdma: {pools: [{resourceName: x.io/a}, {resourceName: x.io/b}, {resourceName: x.io/c}]}"
    )
    assert [len(ids) for ids in usable(state).values()] == [63, 63, 0]
    assert findings(state)["too-many-devices"].subject == "x.io/c"
