"""Readings, through real worker processes and C libraries with the vendors' ABIs."""

import asyncio
import os
import subprocess
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.reporting.documents import labels_json
from agent.telemetry.library import LibraryWorker, SourceError
from probes.readings import MIB, Readings, mx_smi, sysfs
from probes.root import HostRoot
from probes.versions import Library
from tests.support.captures import capture
from tests.support.sampling import SOURCES, build_library, sample, workers
from tests.support.waiting import becomes, eventually

GPU, MLU = "0002:03:00.0", "0002:05:00.0"


@pytest.fixture
def build(tmp_path):
    return partial(build_library, tmp_path)


@pytest.fixture
def nvidia(host, build):
    host.add_gpu(GPU)
    return replace(host.observe().vendors[0], library=build("nvml.c", "libnvidia-ml.so.1"))


def test_nvidia_in_base_units_with_what_is_missing_left_out(nvidia):
    assert sample(nvidia).devices[GPU].values == {
        "temperature": 61,
        "memory_temperature": 68,
        "power": 312.5,
        "power_limit": 700,
        "energy": 5000000000.123,
        "clock": 1980e6,
        "memory_clock": 2619e6,
        "utilization": 0.87,
        "memory_utilization": 0.41,
        "memory_total": 81559 * MIB,
        "memory_used": 40000 * MIB,
        "memory_free": 41000 * MIB,
        "memory_reserved": 559 * MIB,
        "ecc_corrected": 7,
        "ecc_uncorrected": 0,
        "pcie_replays": 2,
        "vgpu_licensed": 0,
        "rows_correctable": 1,
        "rows_uncorrectable": 0,
        "row_remap_failed": 0,
        "links_up": 18,
        "links_down": 0,
    }


def test_nvlink_peers_are_named_once_for_each_link(nvidia):
    assert sample(nvidia).devices[GPU].traits["peers"] == "0001:03:00.0 0001:03:00.0"


@pytest.mark.parametrize(
    ("trouble", "uptime", "reason"),
    [("", 20, "running"), ("joining", 20, "fabric-starting"), ("joining", 400, "fabric-incomplete")],
)
def test_joining_the_fabric_is_a_wait_with_a_deadline(host, nvidia, trouble, uptime, reason):
    host.function("0000:c4:00.0", "10de:22a3", "068000", driver="nvidia-nvswitch")
    host.write("/proc/uptime", f"{uptime}.00 1.00")
    host.write("/proc/1/comm", "nv-fabricmanage")
    state = host.decide(samples={"nvidia": sample(nvidia, trouble)[0]}).state
    assert state.components["nvidia.fabric"].reason == reason


def test_readings_complete_the_labels_and_silence_takes_none_away(host, nvidia):
    labels = labels_json(host.decide(samples={"nvidia": sample(nvidia)}).state)
    keys = "gpu.memory", "gpu.family", "gpu.compute.major", "gpu.compute.minor", "cuda.runtime-version.full"
    assert [labels[f"nvidia.com/{key}"] for key in keys] == ["81559", "hopper", "9", "0", "12.8"]
    assert labels_json(host.decide("labels: {graceSeconds: 0}", samples={}).state) == labels


def test_a_lost_gpu_is_a_fault_and_our_own_lost_access_is_not(nvidia):
    lost, denied = (each.devices[GPU] for each in sample(nvidia, "lost", "no-access"))
    assert (list(lost.faults), denied.faults, denied.values) == (["gpu-lost"], {}, {})


def test_a_crash_costs_the_readings_until_the_next_sample(nvidia):
    samples = sample(nvidia, "", "crash", "no-driver", "")
    assert [each.verdict.reason for each in samples] == [
        "sampling",
        "library-crashed",
        "library-failed",
        "sampling",
    ]
    assert "Segmentation fault" in samples[1].verdict.message
    assert [bool(each.devices[GPU].values) for each in samples] == [True, False, False, True]


def test_a_hang_is_reported_and_leaves_no_process(nvidia):
    assert {each.verdict.reason for each in sample(nvidia, "hang", "hang", deadline=1)} == {"library-hung"}
    assert workers(nvidia.library) == []


def test_a_worker_that_cannot_be_killed_gets_no_successor(nvidia, monkeypatch):
    async def scenario():
        worker = LibraryWorker("nvml")
        with monkeypatch.context() as patch:
            patch.setattr(os, "killpg", lambda *_: None)  # as if the worker were in uninterruptible sleep
            for message in ("did not answer", "still stuck"):
                with pytest.raises(SourceError, match=message):
                    await worker.read("/", nvidia.library.path, [GPU], 0.5)
        alive = workers(nvidia.library)
        await worker.stop()
        becomes(lambda: workers(nvidia.library), [])
        return alive

    Path(nvidia.library.path).with_name("trouble").write_text("hang")
    assert len(asyncio.run(scenario())) == 1


def test_a_worker_that_hangs_in_the_library_ends_with_a_killed_agent(nvidia):
    path = nvidia.library.path
    os.mkfifo(trouble := Path(path).with_name("trouble"))
    script = (
        "import asyncio, os; from agent.telemetry.library import LibraryWorker;"
        "asyncio.run(LibraryWorker('nvml').read('/', os.environ['LIBRARY'], [], 600))"
    )
    with subprocess.Popen([sys.executable, "-c", script], env={**os.environ, "LIBRARY": path}) as agent:
        try:
            # The library now blocks on reading the FIFO.
            writer = eventually(partial(open_for_writing, trouble))
            assert len(workers(nvidia.library)) == 1
        finally:
            agent.kill()
    with open(writer, "w"):
        becomes(lambda: workers(nvidia.library), [])


def open_for_writing(fifo):
    with suppress(OSError):  # the FIFO has no reader yet
        return os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)


def test_a_librarys_text_is_made_safe(nvidia, build, tmp_path):
    for source in (*SOURCES.glob("nvml*"), SOURCES / "trouble.h"):
        (tmp_path / source.name).write_text(source.read_text().replace("80GB HBM3", r"\033[2J\377"))
    taken = sample(replace(nvidia, library=build(tmp_path / "nvml.c", "libnvidia-ml.so.1")))
    assert taken.devices[GPU].traits["product"] == "NVIDIA H100 \ufffd1b[2J\ufffdff"
    missing = sample(replace(nvidia, library=Library("/", "/no\ufffd1b[2J"))).verdict
    assert (missing.reason, missing.message.count("/no\ufffd1b[2J")) == ("library-failed", 2)


def test_no_library_is_loaded_from_a_snapshot(nvidia, host):
    assert sample(nvidia, root=HostRoot.open(host.root)).verdict.reason == "no-source"


def test_cambricon(host, build):
    host.add_mlu(MLU)
    vendor = replace(host.observe().vendors[0], library=build("cndev.c", "libcndev.so"))
    healthy, unhealthy = (each.devices[MLU] for each in sample(vendor, "ecc links-down", "unhealthy"))
    assert healthy.values == {
        "board_temperature": 38,
        "temperature": 52,
        "power": 210,
        "power_limit": 550,
        "utilization": 0.64,
        "memory_total": 81920 * MIB,
        "memory_used": 20480 * MIB,
        "ecc_corrected": 3,
        "ecc_uncorrected": 1,
        "links_up": 3,
        "links_down": 1,
    }
    assert healthy.traits == {
        "index": "1",
        "uuid": "MLU-10001012-1916-0000-0000-000000000041",
        "serial": "5a2307000029",
        "firmware": "v1.3.1",
        "peers": " ".join(["MLU-10001012-1916-0000-0000-000000000040"] * 3),
        "memory": "81920",
    }
    assert (healthy.faults, list(unhealthy.faults)) == ({}, ["check-failed"])


@pytest.mark.parametrize("banner", ["MOFFETT-SMI", "MetaX System Management Interface"])
def test_only_moffetts_own_mx_smi_is_asked(host, tmp_path, banner):
    program = tmp_path / "mx-smi"
    program.write_text((SOURCES / "mx-smi").read_text().replace("MOFFETT-SMI", banner))
    program.chmod(0o755)
    host.add_spu("0003:00:06.0", node="a")
    vendor = host.observe().vendors[0]
    telemetry = type(vendor.profile.telemetry)(source="mx-smi", program=str(program))
    found = sample(
        replace(vendor, profile=type(vendor.profile)(vendor.name, vendor.profile.pci, telemetry=telemetry))
    )
    expected = {"temperature": 43, "power": 2, "memory_total": 20480 * MIB} if "MOFFETT" in banner else {}
    assert found.devices["0003:00:06.0"].values == expected
    assert found.verdict.state == ("ready" if expected else "skipped")


@given(
    st.lists(
        st.sampled_from(["pci.bus_id", "temperature", "0:3a:00.0", "43", "1e9", " C", ", ", "\n", "N/A"])
    )
)
def test_any_mx_smi_output_parses(words):
    assert set(mx_smi.parse("".join(words))) <= {"0000:3a:00.0"}


def test_hygon_and_aer_from_sysfs(host):
    path = host.add_dcu(gpu_busy_percent=100, mem_info_vram_total=68702699520, chip_power_average=183)
    host.write(f"{path}/hwmon/hwmon4/temp1_input", "57000")
    host.write(f"{path}/hwmon/hwmon4/power1_average", "356000000")
    host.write(f"{path}/aer_dev_correctable", "RxErr 1\nBadTLP 4\nTOTAL_ERR_COR 5")
    (readings,) = sample(host.observe().vendors[0], root=HostRoot.open(host.root)).devices.values()
    assert readings.values == {
        "utilization": 1,
        "memory_total": 68702699520,
        "temperature": 57,
        "power": 356,
        "aer_correctable": 5,
    }


def test_a_bad_counter_costs_one_sample_and_management_ports_are_not_polled(host):
    for address, number, vpd in (("0000:0c:00.0", 0, ""), ("0000:0d:00.0", 1, "SW_MNG")):
        counters = f"{host.add_nic(address, number, vpd=vpd)}/infiniband/mlx5_{number}/ports/1/counters"
        host.write(f"{counters}/port_xmit_data", "10")
        host.write(f"{counters}/symbol_error", "N/A (no PMA)")
        os.mkfifo(host.root / counters.lstrip("/") / "VL15_dropped")
    (readings,) = sample(host.observe().vendors[0], root=HostRoot.open(host.root)).devices.values()
    assert (readings.ports, readings.errors) == ({"mlx5_0/1": {"port_xmit_data": 40}}, 2)


def test_real_rdma_counters():
    directory, readings = capture("sys-class-infiniband-h100"), Readings()
    sysfs.add_rdma_counters(HostRoot.open(directory), readings)
    words = int((directory / "mlx5_4/ports/1/counters/port_rcv_data").read_text())
    assert (len(readings.ports), readings.ports["mlx5_4/1"]["port_rcv_data"]) == (9, 4 * words)


def test_a_bound_gpu_that_nvml_does_not_list_is_out_at_once(host, nvidia):
    state = host.decide(samples={"nvidia": sample(nvidia, "unlisted")[0]}).state
    assert (state.components["nvidia.metrics"].state, state.vendors[0].devices[0].healthy) == (
        "failed",
        False,
    )
    assert [(each.code, each.subject) for each in state.findings] == [("device-fault", GPU)]
    assert "NVML does not list it" in state.findings[0].evidence


def test_a_bound_mlu_that_libcndev_does_not_list_has_a_fault_and_the_other_mlu_none(host, build):
    host.add_mlu(MLU)
    host.add_mlu("0003:05:00.0", 1)
    taken = sample(replace(host.observe().vendors[0], library=build("cndev.c", "libcndev.so")))
    assert {address: list(each.faults) for address, each in taken.devices.items()} == {
        MLU: [],
        "0003:05:00.0": ["not-listed"],
    }
    assert taken.verdict.state == "ready"


@pytest.mark.parametrize("cause", ["excluded", "no node"])
def test_a_gpu_that_nvml_could_not_have_listed_has_no_fault(host, nvidia, cause):
    if cause == "excluded":
        host.write(f"/proc/driver/nvidia/gpus/{GPU}/information", "Device Minor: 0\nGPU Excluded: Yes")
    else:
        host.remove("/dev/nvidia0")
    (taken,) = sample(replace(host.observe().vendors[0], library=nvidia.library), "unlisted")
    assert (taken.verdict.state, taken.devices[GPU].faults) == ("ready", {})
