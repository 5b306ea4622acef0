"""AMD's readings, RAS counters and kernel lines."""

import errno
import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.metrics import exporters
from agent.metrics.readings import measured
from agent.state import Sample
from modules.verdict import ready
from probes.incidents import IncidentMatcher
from probes.kernel_log import Record
from probes.readings import Readings
from probes.root import HostRoot
from probes.unknown import Unreadable
from probes.vendors.amd.amdgpu_sysfs import add_readings, parse_ras_counts
from tests.support.amd import GIB, add_instinct
from tests.support.faults import HOUR, alarms, cycle, log
from tests.support.host import PROFILES

CARD, OTHER = "0000:05:00.0", "0000:27:00.0"
MATCHER = IncidentMatcher(PROFILES)
CLEAN = "ue: 0\nce: 0\nde: 0"
MI300 = {
    "gpu_busy_percent": 97,
    "mem_info_vram_used": GIB,
    "serial_number": "692251001124",
    "product_number": "102-G30211-00",
    "hwmon/hwmon3/temp2_label": "junction",
    "hwmon/hwmon3/temp2_input": 71000,
    "hwmon/hwmon3/temp3_label": "mem",
    "hwmon/hwmon3/temp3_input": 55000,
    "hwmon/hwmon3/power1_input": 612_000_000,
    "hwmon/hwmon3/power1_cap": 750_000_000,
    "hwmon/hwmon3/freq1_label": "sclk",
    "hwmon/hwmon3/freq1_input": 2_100_000_000,
    "ras/aca_umc": "ue: 0\nce: 7\nde: 2",
    "ras/aca_gfx": "ue: 0\nce: 1\nde: 0",
    "ras/gpu_vram_bad_pages": "",
}


def read(host, path):
    add_readings(HostRoot.open(host.root).at(path), readings := Readings())
    return readings


def sampled(host, *paths):
    return {"amd": Sample(ready("sampling", ""), {p.rpartition("/")[2]: read(host, p) for p in paths})}


def healthy(decision):
    (amd,) = (vendor for vendor in decision.state.vendors if vendor.name == "amd")
    return [device.healthy for device in amd.devices]


@pytest.fixture
def refuse(monkeypatch):
    """Maps a path to the errno that reading it gives, as in sysfs. A plain file cannot fail that way."""
    errors, contents = {}, HostRoot.contents

    def failing(self, paths, *limit):
        found = zip(paths, contents(self, paths, *limit), strict=True)
        return [Unreadable(os.strerror(errors[path])) if path in errors else each for path, each in found]

    monkeypatch.setattr(HostRoot, "contents", failing)
    return errors


def test_an_mi300_has_no_edge_sensor_and_no_average_power(host):
    readings = read(host, add_instinct(host, **MI300))
    assert readings.values == {
        "memory_total": 192 * GIB - (16 << 20),
        "memory_used": GIB,
        "utilization": 0.97,
        "temperature": 71,
        "junction_temperature": 71,
        "memory_temperature": 55,
        "power": 612,
        "power_limit": 750,
        "clock": 2.1e9,
        "ecc_uncorrected": 0,
        "ecc_corrected": 8,
        "ecc_deferred": 2,
        **dict.fromkeys(("pages_retired", "pages_pending", "pages_failed"), 0),
    }
    assert (readings.checked, readings.errors, readings.faults) == (True, 0, {})


def test_an_mi210_has_an_edge_sensor_and_average_power(host, refuse):
    files = {"temp1_label": "edge", "temp1_input": 40000, "temp2_label": "junction", "temp2_input": 44000}
    files |= {"power1_input": "", "power1_average": 42_000_000}
    path = add_instinct(host, mode=None, **{f"hwmon/hwmon0/{name}": value for name, value in files.items()})
    host.write(f"{path}/ras/umc_err_count", "ue: 0\nce: 3")
    refuse["hwmon/hwmon0/power1_input"] = errno.EOPNOTSUPP
    readings = read(host, path)
    assert [readings.values[name] for name in ("temperature", "power", "ecc_corrected")] == [40, 42, 3]
    assert "ecc_deferred" not in readings.values
    assert readings.errors == 0


def test_a_sleeping_card_is_not_woken(host):
    readings = read(host, add_instinct(host, **MI300, **{"power/runtime_status": "suspended"}))
    assert readings.values.keys() == {"memory_total", "memory_used"}


def test_a_card_without_sensors_is_checked_and_one_whose_sensors_all_fail_is_not(host, refuse):
    path = add_instinct(host)
    assert read(host, path).checked
    refuse["gpu_busy_percent"] = errno.EPERM
    assert not read(host, path).checked
    host.write(f"{path}/hwmon/hwmon0/power1_input", "1")
    assert read(host, path).checked


@pytest.mark.parametrize("answer", ["Query currently inaccessible", "ue: 0", errno.EINVAL])
def test_an_unreadable_counter_is_not_zero(host, refuse, answer):
    path = add_instinct(host, **MI300)
    if isinstance(answer, str):
        host.write(f"{path}/ras/aca_umc", answer)
    else:
        refuse["ras/aca_umc"] = answer
    assert "ecc_corrected" not in read(host, path).values
    assert healthy(cycle(host, samples=sampled(host, path))) == [None]


@pytest.mark.parametrize("files", [["umc_err_count"], ["aca_umc"], ["umc_err_count", "aca_umc"]])
def test_an_uncorrectable_count_withdraws_that_card_for_good(host, files):
    paths = (
        add_instinct(host, **{f"ras/{name}": "ue: 2\nce: 0" for name in files}),
        add_instinct(host, OTHER, 1),
    )
    samples = sampled(host, *paths)
    assert samples["amd"].devices[CARD].values["ecc_uncorrected"] == 2
    decision = cycle(host, samples=samples)
    assert healthy(decision) == [False, True]
    (finding,) = (each for each in decision.state.findings if each.code == "device-fault")
    assert "2 in umc" in finding.evidence
    assert "reboot" in finding.remedy
    for name in files:
        host.write(f"{paths[0]}/ras/{name}", CLEAN)
    cycle(host, 1001, samples=sampled(host, *paths))
    assert healthy(cycle(host, HOUR, samples=sampled(host, *paths))) == [False, True]


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ("R", []),
        ("P", [f"warning page-retirement-pending {CARD}"]),
        ("F", [f"error amdgpu-retirement-failed {CARD}"]),
    ],
)
def test_bad_pages(host, state, expected):
    pages = f"0x00000001 : 0x00001000 : R\n0x0002f00d : 0x00001000 : {state}"
    path = add_instinct(host, **{"ras/gpu_vram_bad_pages": pages})
    assert alarms(cycle(host, samples=sampled(host, path)).state) == expected


@given(st.text("uecd: \n0123456789-x²", max_size=60))
def test_any_text_is_counts_or_nothing(text):
    counts = parse_ras_counts(text)
    assert counts is None or ({"ue", "ce"} <= counts.keys() and min(counts.values()) >= 0)


def test_the_exporters_names_and_labels(host):
    samples = sampled(host, add_instinct(host, **MI300))
    (card,) = measured(cycle(host, samples=samples).state, samples)
    values = exporters.values_of(card, {})
    shown = {name: f.value(values) for name, f in exporters.VENDOR_NAMES.items() if f.vendor == "amd"}
    expected = {"gpu_edge_temperature": None, "gpu_junction_temperature": 71, "gpu_gfx_activity": 97}
    assert shown.items() >= (expected | {"gpu_used_vram": 1024, "gpu_health": 1}).items()
    assert exporters.LABELS["amd"](card, "node").items() >= {
        ("gpu_id", "0"),
        ("card_model", "102-G30211-00"),
        ("serial_number", "692251001124"),
        ("gpu_compute_partition_type", "spx"),
        ("hostname", "node"),
    }


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("amdgpu: 2 uncorrectable hardware errors detected in umc block", "uncorrectable"),
        ("{3}socket: 4, die: 0, 1 new uncorrectable hardware errors detected in gfx block", "uncorrectable"),
        ("amdgpu: socket: 0, die: 1 1 uncorrectable hardware errors detected in umc block", "uncorrectable"),
        ("{1}uncorrectable hardware error(ERREVENT_ATHUB_INTERRUPT) detected!", "uncorrectable"),
        (
            "amdgpu: {1}socket: 0, die: 0, 5 new correctable hardware errors detected in umc block",
            "correctable",
        ),
        ("amdgpu: socket: 2, die: 3, 1 new deferred hardware errors detected in umc block", "deferred"),
        ("{15}Poison is created", "deferred"),
        ("{14}poison is consumed by client 12, kick off gpu reset flow", "poison"),
        ("amdgpu: Saved bad pages 176 reaches threshold value 128", "bad-pages"),
        ("amdgpu: RAS records:130 exceed threshold:128", "bad-pages"),
        ("GPU reset begin!. Source:  3", "reset"),
        ("amdgpu: GPU reset(2) failed", "reset-failed"),
        ("GPU reset(2) failed with error -62", "reset-failed"),
        ("amdgpu: Fatal error during GPU init", "init-failed"),
        ("device lost from bus!", "lost"),
        ("amdgpu: WARN: GPU is throttled, expect performance decrease. VR.", "throttled"),
        ("amdgpu: [mmhub0] no-retry page fault (src_id:0 ring:0 vmid:3 pasid:32769)", "page-fault"),
        ("amdgpu: [gfxhub] page fault (src_id:0 ring:24 vmid:3 pasid:32769)", "page-fault"),
        ("amdgpu: ring sdma0 timeout, signaled seq=1148, emitted seq=1150", "ring-timeout"),
        # None of these is a fault.
        ("amdgpu: socket: 0, die: 0, 0 uncorrectable hardware errors detected in total in umc block", None),
        ("amdgpu: socket: 0, die: 0, 1 uncorrectable hardware errors detected in total in umc block", None),
        ("amdgpu: socket: 1, die: 10 0 uncorrectable hardware errors detected in umc block", None),
        ("amdgpu: 0 uncorrectable hardware errors detected in umc block", None),
        ("amdgpu: RAS records:116 exceeds 90% of threshold:128", None),
        ("amdgpu: RAS INFO: ras initialized successfully, hardware ability[7f7f] ras_mask[7f7f]", None),
        ("amdgpu: ring sdma0 uses VM inv eng 0 on hub 8", None),
        ("amdgpu:  in process GPU reset begin pid 7 thread python pid 7", None),
    ],
)
def test_kernel_lines(text, kind):
    found = MATCHER.incidents(Record(1, 1.0, f"amdgpu 0011:05:00.0: {text}"))
    assert [(str(each.address), each.code) for each in found] == [("0011:05:00.0", f"amdgpu-{kind}")] * bool(
        kind
    )


def test_a_line_that_a_process_could_have_worded_does_not_count():
    assert not MATCHER.incidents(Record(1, 1.0, f"audit: name=amdgpu {CARD}: GPU reset(1) failed"))


@pytest.mark.parametrize(
    ("lines", "now", "later"),
    [
        (
            ["[gfxhub0] retry page fault (src_id:0)", "3 correctable hardware errors detected in umc block"],
            True,
            True,
        ),
        (["GPU reset begin!", "GPU reset(1) succeeded!"], False, True),
        (["GPU reset begin!", "GPU reset(1) failed"], False, False),
        (["GPU reset(1) failed", "GPU reset(2) succeeded!"], True, True),
        (["1 uncorrectable hardware errors detected in umc block", "GPU reset(1) succeeded!"], False, False),
    ],
)
def test_what_a_line_withdraws_and_for_how_long(host, lines, now, later):
    samples = sampled(host, add_instinct(host), add_instinct(host, OTHER, 1))
    log(host, *(f"amdgpu {CARD}: amdgpu: {line}" for line in lines))
    assert healthy(cycle(host, samples=samples)) == [now, True]
    assert healthy(cycle(host, HOUR, samples=samples)) == [later, True]


def test_a_failure_of_the_kernels_own_driver_ends_when_amds_build_starts(host):
    samples = sampled(host, add_instinct(host))
    log(host, f"amdgpu {CARD}: amdgpu: Fatal error during GPU init")
    assert healthy(cycle(host, samples=samples)) == [False]
    log(host, f"[drm] Initialized amdgpu 3.57.0 20150101 for {CARD} on minor 1")
    assert healthy(cycle(host, samples=samples)) == [True]


def test_a_dcu_under_amdgpu_does_not_get_amds_faults(host):
    host.add_dcu("0000:37:00.0")
    log(host, "amdgpu 0000:37:00.0: amdgpu: [gfxhub0] retry page fault (src_id:0)")
    assert alarms(cycle(host, samples={}).state) == []
