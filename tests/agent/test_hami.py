"""The node's side of HAMi, as far as it needs no API server."""

import json
import os

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.allocation import hami
from agent.allocation.offer import Mount
from agent.configuration.schema import HamiConfig
from agent.kubelet import answers
from agent.kubelet.wire import grpc
from agent.local.limiter import equip_container
from agent.snapshot.context import CONTEXT, Context
from agent.state import Holding, Sample
from modules.verdict import ready
from probes.readings import Readings
from probes.root import HostRoot
from tests.support.allocation import GPU, findings, offer_of, served, usable
from tests.support.host import uuid_of
from tests.support.waiting import becomes

FIRST, SECOND = "0000:0f:00.0", "0000:47:00.0"
FILES = hami.limiter_files("/usr/local/vgpu")
OTHER_PLUGIN = {"other_sockets": ("/d/nvidia-gpu.sock",), "listeners": {"/d/nvidia-gpu.sock": "cloud-plugin"}}
POD = "11111111-0000-4000-8000-000000000000"


@pytest.fixture
def gpus(host):
    host.add_gpu(FIRST, 0, model="Tesla T4", numa_node=-1)
    host.add_gpu(SECOND, 1, numa_node=1)
    return host


def state_of(host, keys="", *, files=FILES, memory=("15360", "40960"), **situation):
    config = f"allocation: {{mode: hami, hami: {{{keys}}}}}"
    facts = replace(host.observe(config), found_files=frozenset(files))
    traits = {address: {"memory": size} for address, size in zip((FIRST, SECOND), memory, strict=False)}
    return served(host, config, facts=facts, traits=traits or None, **situation)


def plugin(state):
    return state.components["nvidia.device-plugin"]


def health(state):
    return [card["health"] for card in json.loads(state.annotations[hami.REGISTER])]


def test_cards_are_split_and_registered_as_json(gpus):
    gpus.add_mlu()
    state = state_of(gpus)
    assert usable(state) == {
        GPU: [f"{uuid_of(card)}-{index}" for card in (0, 1) for index in range(10)],
        "cambricon.com/mlu": ["0000:4f:00.0"],
    }
    common = {"count": 10, "devcore": 100, "health": True, "mode": "hami-core"}
    assert json.loads(state.annotations[hami.REGISTER]) == [
        {"id": uuid_of(0), "devmem": 15360, "type": "NVIDIA-Tesla T4", "numa": 0, "index": 0, **common},
        {"id": uuid_of(1), "devmem": 40960, "type": "NVIDIA A100-SXM4-40GB", "numa": 1, "index": 1, **common},
    ]


def test_the_kubelet_is_told_no_numa_node_to_choose_a_card_by(gpus):
    listed = answers.device_list(offer_of(state_of(gpus), GPU)).devices
    assert [device.HasField("topology") for device in listed] == [False] * 20


def test_the_comma_form_with_scaling_and_a_card_gone_bad(gpus):
    state_of(gpus)
    gpus.remove("/dev/nvidia1")
    state = state_of(gpus, "encoding: comma, split: 4, memoryScaling: 1.5, coreScaling: 2")
    assert state.annotations == {
        hami.REGISTER: f"{uuid_of(0)},4,23040,200,NVIDIA-Tesla T4,0,true,0,hami-core:"
        f"{uuid_of(1)},0,61440,200,NVIDIA A100-SXM4-40GB,1,false,1,hami-core:"
    }


def test_a_card_waits_until_its_memory_is_known(gpus):
    state = state_of(gpus, memory=())
    assert (plugin(state).reason, usable(state), state.annotations) == ("identifying", {GPU: []}, {})
    state = state_of(gpus, "split: 1", memory=("15360",))
    assert usable(state) == {GPU: [f"{uuid_of(0)}-0"]}
    assert uuid_of(1) not in state.annotations[hami.REGISTER]


@pytest.mark.parametrize("missing", FILES)
def test_without_the_limiter_nothing_is_offered(gpus, missing):
    state = state_of(gpus, files=set(FILES) - {missing})
    assert (usable(state), state.annotations) == ({GPU: []}, {})
    assert missing in findings(state)["limiter-missing"].evidence


def test_displacement_from_the_other_plugins_arrival_to_the_end_of_its_pods(gpus):
    limited = Holding(GPU, (f"{uuid_of(0)}-3",), owner=("team", "limited", "main"))
    whole = Holding(GPU, (uuid_of(1),), owner=("team", "whole", "main"))
    pods = {"holdings": (limited, whole), "containers": (limited, whole)}
    registered = state_of(gpus).annotations

    state = state_of(gpus, **OTHER_PLUGIN, **pods)
    assert (health(state), state.offers["nvidia"].yielded) == ([False, False], True)
    assert "cloud-plugin at /d/nvidia-gpu.sock has taken" in findings(state)["displaced"].evidence
    assert "node affinity" in findings(state)["displaced"].remedy
    assert "cards of team/whole, with" in findings(state)["unlimited-pods"].evidence

    assert health(state_of(gpus, now=2000.0, **pods)) == [False, False]
    state = state_of(gpus, now=2015.0, **pods)
    assert health(state) == [True, False]
    assert findings(state).keys() & {"displaced", "unlimited-pods"} == {"unlimited-pods"}
    assert state_of(gpus, now=2016.0).annotations == registered


def test_another_plugin_of_unknown_name_shows_by_the_kubelets_count(gpus):
    other_plugin = {"other_sockets": ("/d/x.sock",), "allocatable": {GPU: {uuid_of(0)}}, "engaged": {GPU}}
    assert plugin(state_of(gpus, **other_plugin)).reason == "displaced"


def test_after_a_smaller_split_running_pods_still_count_as_limited_by_hami(gpus):
    pod = Holding(GPU, (f"{uuid_of(0)}-9",), ("/dev/nvidia1",), ("team", "limited", "main"))
    state = state_of(gpus, "split: 2", holdings=(pod,), containers=(pod,))
    assert (len(usable(state)[GPU]), "unlimited-pods" in findings(state)) == (4, False)
    assert [each.owners for each in state.vendors[0].devices] == [(), (pod.owner,)]


def test_a_running_agent_refuses_without_the_scheduler_and_reports_displacement(host, agent, kubelet):
    host.add_gpu(FIRST)
    sample = Sample(ready("sampling", "recorded"), {FIRST: Readings(traits={"memory": "40960"})})
    host.write(CONTEXT, msgspec.json.encode(Context(samples={"nvidia": sample})).decode())
    agent.start("--device-plugin-dir", kubelet.directory, config="allocation: {mode: hami, hami: {split: 1}}")
    assert agent.reason("nvidia.device-plugin") == "limiter-missing"
    for path in FILES:
        host.write(path, "content")
    becomes(lambda: kubelet.health(GPU), {f"{uuid_of(0)}-0": "Healthy"})
    with pytest.raises(grpc.RpcError, match="no credentials"):
        kubelet.plugins[GPU].allocate(f"{uuid_of(0)}-0")
    kubelet.other_plugin("nvidia-gpu.sock")
    becomes(lambda: agent.reason("nvidia.device-plugin"), "displaced")
    (series,) = (name for name in agent.metrics() if name.startswith("accelnode_resource_displaced"))
    assert series.endswith(f"/nvidia-gpu.sock,resource={GPU}}}")


@pytest.mark.parametrize("idle", ["", ",,0,0:"])
def test_a_container_without_a_gpu_keeps_its_slot(idle):
    assert hami.parse_slots(f"{idle};GPU-a,NVIDIA,3000,30:GPU-b,NVIDIA,0,0:;{idle};") == [
        [],
        [hami.Share("GPU-a", "NVIDIA", 3000, 30), hami.Share("GPU-b", "NVIDIA", 0, 0)],
        [],
    ]


@pytest.mark.parametrize(
    "record", ["GPU-a,NVIDIA,3000", "GPU-a,NVIDIA,-1,0", ",NVIDIA,1,1", "../a,NVIDIA,1,1"]
)
def test_a_bad_slot_is_quoted(record):
    with pytest.raises(ValueError, match=record):
        hami.parse_slots(f";{record}:;")


SHARES = st.builds(
    hami.Share,
    st.uuids().map("GPU-{}".format),
    st.just("NVIDIA"),
    st.integers(0, 200_000),
    st.integers(0, 100),
)


@given(st.lists(st.lists(SHARES, max_size=3), min_size=1, max_size=4))
def test_slots_survive_being_written_back(slots):
    assert hami.parse_slots(hami.encode_slots(slots)) == slots


@given(st.lists(st.sampled_from([*";:,\n ", "G,N,1,2", "G,N,1,2:", ",,0,0", "7", "\u0663"])).map("".join))
def test_any_text_is_refused_or_read_without_losing_a_share(text):
    try:
        slots = hami.parse_slots(text)
    except ValueError:
        return
    assert sum(map(len, slots)) >= text.count("G,N,1,2")
    assert hami.parse_slots(hami.encode_slots(slots)) == slots


CARDS = st.builds(
    hami.Registration,
    st.uuids().map("GPU-{}".format),
    *[st.integers(1, 200_000)] * 3,
    st.sampled_from(["NVIDIA-Tesla T4", "NVIDIA H100 80GB HBM3"]),
    st.integers(0, 7),
    st.just(True),
    st.integers(0, 7),
)


@given(st.lists(CARDS, min_size=1, max_size=3), st.sampled_from(["json", "comma"]))
def test_a_registration_is_read_back_and_taken_out_of_service(cards, encoding):
    text = hami.encode_register(cards, encoding)
    assert (hami.parse_register(text), hami.encoding_of(text)) == (cards, encoding)
    closed = hami.out_of_service(text)
    assert [(card.id, card.health) for card in hami.parse_register(closed)] == [(c.id, False) for c in cards]
    assert hami.out_of_service(closed) == closed


@pytest.mark.parametrize("text", ["", ":", "a,b:", "[", "[1]", '[{"id": "a"}]', "G,x,1,1,N,0,true,0,m:"])
def test_what_is_no_registration_is_not_rewritten(text):
    assert hami.out_of_service(text) is None


def test_the_lock_names_a_pod_unless_it_is_only_a_time():
    assert hami.lock_holder("2026-01-02T15:04:05Z,team,train-0.a") == ("team", "train-0.a")
    assert hami.lock_holder("2026-01-02T15:04:05Z") is None


def test_memory_is_limited_for_each_card_and_cores_by_the_first():
    shares = hami.parse_slots("GPU-a,NVIDIA,3000,30:GPU-b,NVIDIA,500,60:;")[0]
    limits = {
        "CUDA_DEVICE_MEMORY_LIMIT_0": "3000m",
        "CUDA_DEVICE_MEMORY_LIMIT_1": "500m",
        "CUDA_DEVICE_SM_LIMIT": "30",
        "CUDA_DEVICE_MEMORY_SHARED_CACHE": "/c",
    }
    assert hami.limits(shares, "/c", oversubscribed=False) == limits
    assert hami.limits(shares, "/c", oversubscribed=True) == limits | {"CUDA_OVERSUBSCRIBE": "true"}


@pytest.fixture
def equip(host):
    for path in (*FILES, "/tmp/other"):
        host.write(path, "content")
    return lambda name: equip_container(HostRoot(str(host.root), live=True), HamiConfig(), name)


def test_a_container_gets_the_limiter_and_a_directory_that_any_user_can_write(host, equip):
    counts = f"/usr/local/vgpu/containers/{POD}_main"
    host.write(f"{counts}/earlier.cache")
    assert equip(f"{POD}_main") == [
        Mount(counts, "/usr/local/vgpu", writable=True),
        Mount("/tmp/vgpulock", "/tmp/vgpulock", writable=True),
        Mount(FILES[0], FILES[0]),
        Mount(FILES[1], "/etc/ld.so.preload"),
    ]
    for path in (host.root / counts[1:], host.root / "tmp/vgpulock"):
        assert (path.stat().st_mode & 0o777, list(path.iterdir())) == (0o777, [])


def test_only_the_old_directories_of_ended_pods_are_removed(host, equip):
    running, ended, admitted = (POD.replace("1", digit) for digit in "234")
    host.write("/sys/fs/cgroup/cgroup.controllers")
    host.write(f"/sys/fs/cgroup/kubepods/pod{running}/cgroup.procs")
    containers = host.root / "usr/local/vgpu/containers"
    for uid in (running, ended, admitted):
        equip(f"{uid}_main")
    for uid in (running, ended):
        os.utime(containers / f"{uid}_main", (0, 0))
    equip(f"{POD}_main")
    assert {path.name.partition("_")[0] for path in containers.iterdir()} == {POD, running, admitted}


def test_an_empty_library_a_bad_name_and_a_planted_link_are_refused(host, equip):
    with pytest.raises(OSError, match="not a pod's UID"):
        equip(f"{POD}_../main")
    host.link("/tmp/vgpulock", "/usr")
    with pytest.raises(OSError, match="vgpulock"):
        equip(f"{POD}_main")
    assert (host.root / "usr").stat().st_mode & 0o777 != 0o777
    host.write(FILES[0])
    with pytest.raises(OSError, match="missing or empty"):
        equip(f"{POD}_main")
