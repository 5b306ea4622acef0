"""The named configurations of NVIDIA's device plugin, as its ConfigMap is mounted."""

from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.configuration.settings import resolve
from agent.decide.node import Situation, decide
from agent.local.store import Store
from agent.persistence.memory import Memory
from agent.state import KubeletFacts
from probes.document import DocumentError
from probes.readings import Readings
from probes.vendors.nvidia.plugin_config import LABEL, read
from tests.support.agent import accelnode
from tests.support.faults import FIRST, sampled
from tests.support.host import PROFILES, uuid_of
from tests.support.instances import write_capability
from tests.support.waiting import becomes

SLICED = """\
version: v1
flags:
  migStrategy: mixed
  failOnInitError: true
  plugin: {deviceListStrategy: [envvar], sharedDevicesAllocationPolicy: packed}
  gfd: {sleepInterval: 60s}
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
      - {name: nvidia.com/gpu, replicas: 4, devices: all}
      - {name: mig-1g.5gb, replicas: 2}
"""
MPS = "sharing: {mps: {resources: [{name: gpu, replicas: 2}]}}"


@pytest.fixture
def mount(gpus, tmp_path):
    """A function that lays out a ConfigMap as the kubelet does, and returns a config file that names it."""

    def mount(files, more=""):
        (data := tmp_path / "mounted/..data").mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (data / name).write_text(text)
            with suppress(FileExistsError):
                (data.parent / name).symlink_to(f"..data/{name}")
        (file := tmp_path / "config.yaml").write_text(
            f"vendors: {{nvidia: {{pluginConfigs: {{directory: {data.parent}, {more}}}}}}}"
        )
        return file

    return mount


def served(host, file, name=None, samples=None):
    """One cycle of an agent whose Node asks for the configuration `name`."""
    settings = resolve({"config": str(file), "host_root": str(host.root)})
    settings = settings.following(settings.by_node.choose({LABEL: name} if name else {}, host.memory.choice))
    kubelet, more = (
        KubeletFacts("kubelet.sock", present=True),
        {"samples": samples, "choice": settings.choice},
    )
    decision = decide(
        Situation(host.observe(), settings.config, 1000.0, kubelet, profiles=PROFILES, **more), host.memory
    )
    host.memory = replace(decision.memory, choice=settings.choice)
    return decision.state


def counts(state):
    return {offer.resource: len(offer.devices) for offer in state.offers.values()}


def test_a_named_configuration_brings_its_imex_channel_and_is_remembered(gpus, mount, tmp_path):
    gpus.write("/proc/devices", "Character devices:\n234 nvidia-caps-imex-channels")
    gpus.write(channel := "/dev/nvidia-caps-imex-channels/channel0")
    file = mount({"nvl": "imex: {channelIDs: [0]}", "plain": "version: v1"})
    settings = resolve({"config": str(file), "host_root": str(gpus.root)})
    for name, expected in (("nvl", [channel]), ("plain", [])):
        Store(tmp_path).save(Memory(choice=settings.by_node.choose({LABEL: name}, None)))
        (vendor,) = settings.following(Store(tmp_path).load().choice).observer().observe().vendors
        assert [node.path for node in vendor.imex_channels.values() if node.usable] == expected


def test_time_slicing_carries_over_for_whole_cards_and_for_each_mig_profile(gpus, mount):
    parts = "gi1/ci0,1g.5gb,MIG-a gi2/ci0,3g.20gb,MIG-b"
    for minor, path in enumerate(("gi1", "gi1/ci0", "gi2", "gi2/ci0")):
        write_capability(gpus, path, minor, node=False)
    samples = sampled({FIRST: Readings(traits={"partitions": parts})})
    state = served(gpus, mount({"a100": SLICED, "whole": ""}), "a100", samples)
    assert counts(state) == {
        "nvidia.com/gpu.shared": 4,
        "nvidia.com/mig-1g.5gb.shared": 2,
        "nvidia.com/mig-3g.20gb": 1,
    }
    assert {(o.pack, o.one_per_container) for o in state.offers.values() if "shared" in o.resource} == {
        (True, True)
    }
    assert not [each for each in state.findings if each.code == "setting-unused"]


@pytest.mark.parametrize(
    ("files", "more", "name", "is_sliced"),
    [
        ({"a": SLICED}, "", None, True),
        ({"a": SLICED}, "fallbackStrategies: [empty]", None, False),
        ({"a": SLICED, "b": ""}, "", None, False),
        ({"a": SLICED, "b": MPS}, "default: a", None, True),
        ({"default": SLICED, "b": "version: v1"}, "", None, True),
        ({"default": SLICED, "b": "version: v1"}, "", "b", False),
    ],
)
def test_a_file_is_chosen_as_nvidias_plugin_chooses_it(gpus, mount, files, more, name, is_sliced):
    expected = {"nvidia.com/gpu.shared": 8} if is_sliced else {"nvidia.com/gpu": 2}
    assert counts(served(gpus, mount(files, more), name)) == expected


@pytest.mark.parametrize(("name", "cause"), [("a10", "did you mean 'a100'?"), ("mps", "runs no MPS daemon")])
def test_a_name_that_cannot_be_used_offers_nothing_at_first_and_later_changes_nothing(
    gpus, mount, name, cause
):
    file = mount({"a100": SLICED, "mps": MPS})
    for _ in range(2):
        state = served(gpus, file, name)
        assert (counts(state), state.components["nvidia.device-plugin"].reason) == ({}, "bad-plugin-config")
    served(gpus, file, "a100")
    for _ in range(2):
        state = served(gpus, file, name)
        assert counts(state) == {"nvidia.com/gpu.shared": 8}
    assert [cause in each.evidence for each in state.findings if each.code == "plugin-config-unused"] == [
        True
    ]


def test_config_check_reads_every_file(gpus, mount):
    files = {
        "a": SLICED.replace("timeSlicing", "timeSlice"),
        "b": SLICED.replace("gpu,", "gpus,"),
        "c": "version: v2",
    }
    done = accelnode("config", "check", mount(files, "default: d"), "--host-root", gpus.root)
    causes = (
        "/a:8: sharing.timeSlice: unknown key",
        "/b:12: ",
        "/c:1: version",
        "pluginConfigs.default names 'd'",
    )
    assert [cause in line for cause, line in zip(causes, done.stderr.splitlines(), strict=True)] == [True] * 4


def test_an_edit_of_the_configmap_applies(gpus, mount, agent, kubelet):
    text = "sharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}"
    agent.start("--device-plugin-dir", kubelet.directory, config=mount({"any": text}).read_text())
    becomes(lambda: len(kubelet.health("nvidia.com/gpu") or ()), 4)
    mount({"any": text.replace("2", "10")})
    becomes(lambda: f"{uuid_of(1)}::9" in kubelet.health("nvidia.com/gpu"), True)


@given(st.integers(0, len(SLICED)), st.integers(0, 12), st.text("{}[]:,-&*\n a0", max_size=4))
def test_an_edited_file_is_read_or_refused_with_its_name(start, length, text):
    try:
        outcome = read("file", (SLICED[:start] + text + SLICED[start + length :]).encode()).replicas > 0
    except DocumentError as error:
        outcome = str(error).startswith("file")
    assert outcome
