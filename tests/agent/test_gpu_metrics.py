"""dcgm-exporter's series, from the stand-in NVML through a real worker to the metrics page."""

import asyncio
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from agent.configuration.schema import MetricsConfig
from agent.metrics.counters import read_counters
from agent.metrics.page import node_page
from agent.persistence.memory import Fault
from agent.state import Holding, LogBatch, Sample
from agent.telemetry.sampler import Sampler
from agent.usage import recorder
from probes.readings import MIB
from probes.root import HostRoot
from tests.support import agent as installed
from tests.support.allocation import KUBELET
from tests.support.host import uuid_of
from tests.support.instances import write_capability
from tests.support.mig import layout_file, set_layout
from tests.support.sampling import LIVE, build_library, set_trouble
from tests.support.waiting import eventually

GPU = "0002:03:00.0"
# dcgm-exporter's default series, except the driver version, which is a label.
DEFAULT_ROWS = {
    "DEV_SM_CLOCK": ("gauge", 1980),
    "DEV_MEM_CLOCK": ("gauge", 2619),
    "DEV_MEMORY_TEMP": ("gauge", 68),
    "DEV_GPU_TEMP": ("gauge", 61),
    "DEV_POWER_USAGE": ("gauge", 312.5),
    "DEV_TOTAL_ENERGY_CONSUMPTION": ("counter", pytest.approx(5000000000123, abs=0.01)),
    "DEV_PCIE_REPLAY_COUNTER": ("counter", 2),
    "DEV_GPU_UTIL": ("gauge", 87),
    "DEV_MEM_COPY_UTIL": ("gauge", 41),
    "DEV_ENC_UTIL": ("gauge", 12),
    "DEV_DEC_UTIL": ("gauge", 34),
    "DEV_XID_ERRORS": ("gauge", 0),
    "DEV_FB_FREE": ("gauge", 41000),
    "DEV_FB_USED": ("gauge", 40000),
    "DEV_FB_RESERVED": ("gauge", 559),
    "DEV_NVLINK_BANDWIDTH_TOTAL": ("counter", pytest.approx(4000, rel=0.02)),
    "DEV_VGPU_LICENSE_STATUS": ("gauge", 0),
    "DEV_UNCORRECTABLE_REMAPPED_ROWS": ("counter", 0),
    "DEV_CORRECTABLE_REMAPPED_ROWS": ("counter", 1),
    "DEV_ROW_REMAP_FAILURE": ("gauge", 0),
    "PROF_GR_ENGINE_ACTIVE": ("gauge", 0.855),
    "PROF_PIPE_TENSOR_ACTIVE": ("gauge", 0.62),
    "PROF_DRAM_ACTIVE": ("gauge", 0.4),
    "PROF_PCIE_TX_BYTES": ("gauge", 120 * MIB),
    "PROF_PCIE_RX_BYTES": ("gauge", 2048.5 * MIB),
}
PROFILING = {name for name in DEFAULT_ROWS if name.startswith("PROF_")}
NVLINK = "DEV_NVLINK_BANDWIDTH_TOTAL"


class Node:
    """One GPU, and one worker that stays open."""

    def __init__(self, host, library):
        host.add_gpu(GPU)
        self.host, self.library, self.trouble = host, library, Path(library.path).with_name("trouble")
        self.loop, self.sampler = asyncio.new_event_loop(), Sampler(LIVE)
        self.vendor = replace(host.observe().vendors[0], library=library)

    def read(self, trouble="", times=1):
        set_trouble(self.library, trouble)
        for _ in range(times):
            time.sleep(0.12)  # past the refresh of the GPU's counters
            self.sample = self.loop.run_until_complete(self.sampler.sample(self.vendor, 60))
        return self.sample.devices[GPU]

    def decide(self, config="", holders=None, **situation):
        held = tuple(
            Holding(resource, (name,), owner=("team", pod, "main"))
            for pod, (resource, name) in (holders or {}).items()
        )
        kubelet = replace(KUBELET, holdings=held, containers=held)
        return self.host.decide(config, samples={"nvidia": self.sample}, kubelet=kubelet, **situation).state

    def page(self, state=None):
        page = node_page(
            state or self.decide(),
            outputs={},
            samples={"nvidia": self.sample},
            read_errors={},
            counters=read_counters("default"),
            config=MetricsConfig(),
            node="node-1",
        ).decode()
        installed.samples(page)  # no series is repeated
        return page

    def series(self, state=None):
        found = defaultdict(list)
        for family in text_string_to_metric_families(self.page(state).replace(" counter\n", " gauge\n")):
            for each in family.samples:
                found[each.name.removeprefix("DCGM_FI_")].append(each)
        return dict(found)

    def missing(self):
        return DEFAULT_ROWS.keys() - self.series().keys()

    def by_instance(self, name, state=None, label=None):
        return {
            each.labels.get("GPU_I_ID"): each.labels.get(label) if label else each.value
            for each in self.series(state).get(name, ())
        }

    def tell_the_kernel(self):
        """Writes the /proc and /dev entries of the MIG devices that NVML lists. Returns their UUIDs."""
        listed = [each.split(",") for each in self.sample.devices[GPU].traits["partitions"].split()]
        paths = sorted({path for name, *_ in listed for path in (name, name.partition("/")[0])})
        for minor, path in enumerate(paths, 10):
            write_capability(self.host, path, minor)
        return [uuid for *_, uuid in listed]


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("nvml"), "nvml.c", "libnvidia-ml.so.1")


@pytest.fixture
def node(host, library):
    yield (node := Node(host, library))
    node.loop.run_until_complete(node.sampler.close())
    node.loop.close()
    layout_file(node.trouble, GPU).unlink(missing_ok=True)


def test_every_default_row_has_its_type_unit_and_labels(node):
    def values():
        node.read("encoders")
        return {name: each.value for name, (each, *_) in node.series().items() if name in DEFAULT_ROWS}

    # On a busy machine a short window can blur NVLink's rate.
    eventually(lambda: values() == {name: value for name, (_, value) in DEFAULT_ROWS.items()})
    page, series = node.page(), node.series()
    assert [n for n, (kind, _) in DEFAULT_ROWS.items() if f"# TYPE DCGM_FI_{n} {kind}\n" not in page] == []
    assert {each.labels["DCGM_FI_DRIVER_VERSION"] for name in DEFAULT_ROWS for each in series[name]} == {
        "550.54.15"
    }
    assert {each.labels["engine"]: each.value for each in series["accelnode_device_activity_ratio"]} == {
        "compute": 0.855,
        "tensor": 0.62,
        "memory": 0.4,
    }


def test_a_row_that_cannot_be_had_is_left_out_and_costs_no_other(node):
    node.read("encoders")
    assert node.missing() == {*PROFILING, NVLINK}  # rates need two samples
    expected = {
        "": (set(), []),
        "gpm-fails=5": ({"PROF_PIPE_TENSOR_ACTIVE"}, ["GPM metric 5"]),
        "gpm-nan=10": ({"PROF_DRAM_ACTIVE"}, []),
        "GpmMetricsGet=999": (PROFILING, ["nvmlGpmMetricsGet"]),
        "GridLicensableFeatures=3": ({"DEV_VGPU_LICENSE_STATUS"}, []),
        "link-counters-reset": ({NVLINK}, []),
        "Field139=999": ({NVLINK}, ["field 139"]),
        "no-links GpmSampleGet=999": ({*PROFILING, NVLINK}, ["nvmlGpmSampleGet"]),
        "no-links": ({*PROFILING, NVLINK}, []),  # rates need the previous sample, and that one failed
        "no-links no-gpm": ({*PROFILING, NVLINK}, []),
        "no-links gpm-version=2": ({*PROFILING, NVLINK}, []),
    }
    for trouble, outcome in expected.items():
        readings = node.read(f"encoders {trouble}")
        assert (trouble, node.missing(), list(readings.failures)) == (trouble, *outcome)
        assert readings.is_all_clear
    node.read("encoders", times=2)
    assert node.missing() == set()


def test_only_a_vgpu_licence_counts(node):
    expected = {"vgpu=1 licensed": 1, "vgpu=1": 0, "vgpu=4 licensed": None}
    assert {each: node.read(each).values.get("vgpu_licensed") for each in expected} == expected


# Runs in its own process, since a library stays loaded.
IN_A_HURRY = """
import ctypes, pathlib, sys
from probes.vendors.nvidia.nvml_library import Library

library, held = Library(sys.argv[1]), ctypes.c_int.in_dll(ctypes.CDLL(sys.argv[1]), "gpm_samples_held")
for trouble in ("", "mig", "", "no-gpm"):
    pathlib.Path(sys.argv[2]).write_text(trouble)
    while True:
        readings = library.read("0002:03:00.0")
        assert not readings.failures, readings.failures
        parts = readings.instances or [readings]
        if trouble == "no-gpm" or all("tensor_activity" in each.values for each in parts):
            break
    print(held.value)
"""


def test_reads_without_a_pause_get_rates_and_leak_no_buffer(node):
    command = sys.executable, "-c", IN_A_HURRY, node.library.path, node.trouble
    assert subprocess.check_output(command, text=True, timeout=60).split()[-4:] == ["2", "4", "2", "0"]


def test_each_instance_has_its_own_memory_and_activity_and_its_cards_temperature(node):
    assert not node.read("mig encoders", times=2).failures
    series = node.series()
    assert node.missing() == {
        *(f"DEV_{engine}_UTIL" for engine in ("GPU", "MEM_COPY", "ENC", "DEC")),
        *(name for name in DEFAULT_ROWS if "REMAP" in name or "PROF_PCIE" in name),
    }
    for name in DEFAULT_ROWS.keys() & series.keys():
        shapes = [(each.labels["GPU_I_ID"], each.labels["GPU_I_PROFILE"]) for each in series[name]]
        assert shapes == [("1", "3g.40gb"), ("3", "1g.10gb+me")], name
    assert node.by_instance("DEV_FB_FREE") == {"1": 39448, "3": 8984}
    assert node.by_instance("PROF_PIPE_TENSOR_ACTIVE") == {"1": 0.61, "3": 0.59}
    assert node.by_instance("DEV_GPU_TEMP") == {"1": 61, "3": 61}
    assert len(series["accelnode_device_power_watts"]) == 1
    sizes = series["accelnode_partition_memory_size_bytes"]
    assert [(each.labels["partition"], each.labels["shape"], each.value / MIB) for each in sizes] == [
        ("1", "3g.40gb", 40448),
        ("3", "1g.10gb+me", 9984),
    ]


def test_the_cards_figure_never_stands_in_for_an_instances(node):
    node.read("mig no-gpm InstanceMemory=999", times=2)
    assert node.missing() >= {*PROFILING, "DEV_FB_USED", "DEV_FB_FREE", "DEV_FB_RESERVED"}
    assert not node.read("mig-denied", times=2).failures
    assert (node.by_instance("DEV_FB_USED"), node.missing() >= PROFILING) == ({"1": 1000, "3": 1000}, True)
    node.read("mig-unsure")
    assert node.by_instance("DEV_FB_USED") == {"1": 1000}


def test_series_follow_the_layout_under_one_worker(node):
    def shown():
        assert not node.read().failures
        return node.by_instance("DEV_FB_USED", label="GPU_I_PROFILE"), set(
            node.by_instance("PROF_DRAM_ACTIVE")
        )

    node.read()
    assert shown() == ({None: None}, {None})
    set_layout(node.trouble, GPU, "3g.40gb", "3g.40gb")
    halves = {"1": "3g.40gb", "2": "3g.40gb"}
    assert [shown(), shown()] == [(halves, set()), (halves, {"1", "2"})]
    set_layout(node.trouble, GPU, "4g.40gb", "2g.20gb")  # instance id 1 now names another instance
    uneven = {"1": "4g.40gb", "5": "2g.20gb"}
    assert [shown(), shown()] == [(uneven, set()), (uneven, {"1", "5"})]
    set_layout(node.trouble, GPU)
    assert shown() == ({None: None}, set())
    layout_file(node.trouble, GPU).unlink()
    assert [shown(), shown()] == [({None: None}, set()), ({None: None}, {None})]


# With "none", another plugin has allocated the instances.
@pytest.mark.parametrize("strategy", ["mixed", "none"])
def test_an_instance_names_the_pod_that_has_it_alone(node, strategy):
    # The first GPU instance has two compute instances.
    layout_file(node.trouble, GPU).write_text(
        "mode 1 1\ngi 1 2 0\nci 1 0 0\nci 1 1 0\ngi 5 1 4\nci 5 0 1\ngi 13 0 6\nci 13 0 0\n"
    )
    node.read(times=2)
    first, second, alone, _ = node.tell_the_kernel()
    holders = {
        "a": ("nvidia.com/mig-1c.3g.40gb", first),
        "b": ("nvidia.com/mig-1c.3g.40gb", second),
        "c": ("nvidia.com/mig-2g.20gb", f"{alone}::3" if strategy == "none" else alone),
    }
    state = node.decide(f"vendors: {{nvidia: {{migStrategy: {strategy}}}}}", holders)
    assert node.by_instance("DEV_FB_USED", state, "pod") == {"1": None, "5": "c", "13": None}
    assert node.by_instance("DEV_FB_USED", state, "GPU_I_PROFILE")["1"] == "3g.40gb"
    assert [each.labels["pod"] for each in node.series(state)["accelnode_device_allocated"]] == [*"abc"]
    used = recorder.Readings.take(HostRoot.open(node.host.root), state, {"nvidia": node.sample}).devices
    assert used["team", "c", "main"][0]["partitions"] == [
        {"id": 5, "shape": "2g.20gb", "shared": False, "utilization": 0.805, "memoryUsedBytes": 1000 * MIB}
    ]
    assert [(each["id"], each["shared"]) for each in used["team", "a", "main"][0]["partitions"]] == [
        (1, True)
    ]


def test_a_claim_is_named_on_its_own_instance_alone(node):
    set_layout(node.trouble, GPU, "3g.40gb", "3g.40gb")
    node.read()
    node.tell_the_kernel()
    config = "allocation: {mode: dra}"
    first = next(iter(node.decide(config).claimable))
    state = node.decide(config, {"a": ("dra.accelnode.io", first)})
    assert node.by_instance("DEV_FB_USED", state, "pod") == {"1": "a", "2": None}


def test_a_pod_that_has_the_whole_card_has_every_instance(node):
    node.read("mig")
    node.tell_the_kernel()
    state = node.decide(holders={"job": ("nvidia.com/gpu", uuid_of(0))})
    assert node.by_instance("DEV_FB_USED", state, "pod") == {"1": "job", "3": "job"}


def with_xid(state, number, place="", active=True):
    line = f"NVRM: Xid (PCI:0002:03:00{place}): {number}, pid=1"
    return replace(state, faults={GPU: {f"xid-{number}": Fault(1, 5.0, line, active)}})


@pytest.mark.parametrize(
    ("number", "active", "value", "message"),
    [
        (79, True, 79, "it has fallen off the bus"),
        (8, True, 8, "an application has failed and needs a restart"),
        (9999, True, 9999, "a fault that may pass"),
        (79, False, 0, "no error"),
    ],
)
def test_the_xid_series_says_what_the_number_means(node, number, active, value, message):
    node.read()
    series = node.series(with_xid(node.decide(), number, active=active))
    ((xid,), (heat,)) = series["DEV_XID_ERRORS"], series["DEV_GPU_TEMP"]
    assert (xid.value, xid.labels) == (value, heat.labels | {"err_code": str(value), "err_msg": message})


def test_an_applications_xid_stays_with_its_instance_and_the_cards_is_on_all(node):
    node.read("mig")
    state, place = node.decide(), " GPU-I:03 GPU-CI:00"
    assert node.by_instance("DEV_XID_ERRORS", with_xid(state, 31, place)) == {"1": 0, "3": 31}
    assert node.by_instance("DEV_XID_ERRORS", with_xid(state, 31)) == {"1": 31, "3": 31}
    assert node.by_instance("DEV_XID_ERRORS", with_xid(state, 95, place)) == {"1": 95, "3": 95}


def test_without_the_kernel_log_the_xid_series_is_left_out_and_not_zero(node):
    node.read()
    state = node.decide(log=LogBatch((), node.host.memory.boot.log, readable=False))
    assert "DEV_XID_ERRORS" not in node.series(state)
    assert node.by_instance("DEV_XID_ERRORS", with_xid(state, 79)) == {None: 79}


def test_a_stored_sample_without_instances_opens():
    stored = {"verdict": {"state": "ready", "reason": "sampling", "message": ""}, "devices": {GPU: {}}}
    assert msgspec.convert(stored, Sample).devices[GPU].instances == []
