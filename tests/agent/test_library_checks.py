"""What each source of readings says of a card's health, and of the calls that fail."""

import asyncio

import pytest
from msgspec.structs import replace

from agent.telemetry.sampler import Sampler
from probes.readings import Readings
from probes.root import HostRoot
from probes.unknown import Unreadable
from probes.vendors.hygon import hwmon_sysfs
from probes.vendors.moffett import mx_smi_tool
from tests.support.sampling import LIVE, SOURCES, build_library, sample

GPUS = GPU, OTHER_GPU = "0001:03:00.0", "0002:03:00.0"
MLUS = MLU, OTHER_MLU = "0001:05:00.0", "0002:05:00.0"
SPUS = "0003:00:05.0", "0003:00:06.0", "0003:00:07.0"


@pytest.fixture
def nvidia(host, tmp_path):
    for number, address in enumerate(GPUS):
        host.add_gpu(address, number)
    facts = host.observe().vendors[0]
    return lambda *how: replace(facts, library=build_library(tmp_path, "nvml.c", "libnvidia-ml.so.1", *how))


@pytest.fixture
def cambricon(host, tmp_path):
    for number, address in enumerate(MLUS):
        host.add_mlu(address, number)
    facts = host.observe().vendors[0]
    return lambda *how: replace(facts, library=build_library(tmp_path, "cndev.c", "libcndev.so", *how))


def without_rates(readings):
    """Leaves out rates and activities, which need two samples and time between them."""
    values = {
        name: each for name, each in readings.values.items() if not name.endswith(("_rate", "_activity"))
    }
    return vars(readings) | {"values": values}


def on_one_card(vendor, troubles):
    """Maps each trouble to the first card's readings. Asserts that the second card's are unaffected."""
    card, other = (str(each.address) for each in vendor.cards)
    words = (" ".join(f"{word}@{card}" for word in trouble.split()) for trouble in troubles)
    *samples, sound = sample(vendor, *words, "")
    assert sound.verdict.state == "ready"
    assert {(each.checked, *each.faults, *each.failures) for each in sound.devices.values()} == {(True,)}
    others = [without_rates(each.devices[other]) for each in samples]
    assert others == [without_rates(sound.devices[other])] * len(samples)
    for each in samples:
        readings = each.devices[card]
        assert each.verdict.reason == ("sampling" if readings.checked else "calls-failed")
        assert readings.errors == len(readings.failures)
    return dict(zip(troubles, (each.devices[card] for each in samples), strict=True))


def faults(vendor, troubles):
    found = on_one_card(vendor, troubles)
    assert [trouble for trouble, each in found.items() if each.failures or not each.checked] == []
    return {trouble: " ".join(sorted(each.faults)) for trouble, each in found.items()}


def outcomes(vendor, troubles):
    """Maps each trouble to whether the card was checked, the first call that failed, and its faults."""
    found = on_one_card(vendor, troubles).items()
    return {trouble: (each.checked, next(iter(each.failures), None), *each.faults) for trouble, each in found}


def test_a_gpu_has_a_fault_for_as_long_as_nvml_says_so(nvidia):
    expected = {
        "action=1": "reset-required",
        "action=2": "node-reboot-required",
        "action=3": "drain-required",
        "action=4": "reset-required",
        "action=5": "imex-recovery",
        "action=6": "reset-required",
        "action=7": "node-reboot-required",
        "remap-pending": "row-remap-pending",
        "remap-failed": "row-remap-failed",
        "retirement-pending": "page-retirement-pending",
        "clocks=0x117": "",  # idle, the power cap, and clocks that a user has set
        "clocks=0x8": "hardware-slowdown",
        "clocks=0x20": "thermal-slowdown",
        "clocks=0x48": "thermal-slowdown",
        "clocks=0x88": "power-brake",
        "fabric-status=27": "fabric-unhealthy",
        **{f"fabric-mask={mask}": "fabric-unhealthy" for mask in (0x1A9, 0x1A6, 0x19A, 0x16A, 0x4AA)},
        "fabric-summary=1": "",
        "fabric-summary=2": "fabric-unhealthy",
        "fabric-summary=3": "fabric-unhealthy",
        "joining fabric-status=27": "",
        "no-fabric": "",
    }
    assert faults(nvidia(), expected) == expected


def test_a_faults_message_stays_the_same_while_the_fault_does(nvidia):
    software, hardware = sample(nvidia(), "clocks=0x20", "clocks=0x6c")
    assert software.decisive == hardware.decisive


def test_only_a_gpu_with_a_fabric_has_that_trait(nvidia):
    expected = {"": "joined", "joining": "pending", "no-fabric": None, "GpuFabricInfo=3": None}
    found = on_one_card(nvidia(), expected)
    assert {trouble: each.traits.get("fabric") for trouble, each in found.items()} == expected


@pytest.mark.parametrize(("driver", "by_mask"), [(525, ""), (550, "fabric-unhealthy")])
def test_an_older_nvml_is_asked_in_its_own_way(nvidia, driver, by_mask):
    expected = {
        "clocks=0x40": "thermal-slowdown",
        "fabric-status=27": "fabric-unhealthy",
        "fabric-mask=0x1a9": by_mask,
        "action=1": "",
    }
    assert faults(nvidia(f"-DDRIVER={driver}"), expected) == expected


def test_a_failed_nvml_call_counts_as_neither_unsupported_nor_healthy(nvidia):
    expected = {
        "no-access": (False, "nvmlDeviceGetHandleByPciBusId"),
        "lost": (False, "nvmlDeviceGetHandleByPciBusId", "gpu-lost"),
        "fail=999": (False, "field 230"),
        "fail=16": (False, "field 230", "reset-required"),
        "Field230=999": (False, "field 230"),
        "action=99": (False, "field 230"),
        "RemappedRows=14": (False, "nvmlDeviceGetRemappedRows"),
        "RetiredPagesPendingStatus=999": (False, "nvmlDeviceGetRetiredPagesPendingStatus"),
        "TotalEccErrors=4": (False, "nvmlDeviceGetTotalEccErrors"),
        "CurrentClocksEventReasons=10": (False, "nvmlDeviceGetCurrentClocksEventReasons"),
        "GpuFabricInfo=999": (False, "nvmlDeviceGetGpuFabricInfoV"),
        "PowerUsage=15": (False, "nvmlDeviceGetPowerUsage", "gpu-lost"),
        "PowerUsage=999": (True, "nvmlDeviceGetPowerUsage"),
        "Field82=999": (True, "field 82"),
        **{f"TotalEccErrors={status}": (True, None) for status in (3, 13, 22, 25, 26)},
        "mig-denied": (True, None),
        "garbled": (True, None),
    }
    assert outcomes(nvidia(), expected) == expected


def test_the_verdict_names_cards_call_and_error(nvidia):
    (taken,) = sample(nvidia(), "no-access")
    assert (taken.verdict.state, taken.verdict.message) == (
        "failed",
        f"{GPU}, {OTHER_GPU} could not be checked (nvmlDeviceGetHandleByPciBusId: Unknown Error (999))",
    )


@pytest.mark.parametrize(("vendor", "links"), [("nvidia", 18), ("cambricon", 4)])
def test_a_link_whose_call_fails_is_not_down(request, vendor, links):
    found = on_one_card(request.getfixturevalue(vendor)(), ["links-down=2 ecc=3", "link-fails"])
    down, failing = found.values()
    assert [down.values[name] for name in ("links_up", "links_down", "ecc_uncorrected")] == [links - 2, 2, 3]
    assert not failing.checked
    assert not {"links_up", "links_down", "peers"} & {*failing.values, *failing.traits}


def test_an_mlu_has_a_fault_for_as_long_as_libcndev_says_so(cambricon):
    expected = {
        "unhealthy": "check-failed",
        "resetting": "not-running",
        "prohibited": "not-running",
        "thermal": "thermal-slowdown",
        "power-brake": "power-brake",
        "power-cap": "",
        "retirement-pending": "page-retirement-pending",
        "RepairStatus=10 retirement-pending": "page-retirement-pending",
        "remap-pending": "row-remap-pending",
        "remap-failed": "row-remap-failed",
    }
    assert faults(cambricon(), expected) == expected


def test_any_error_of_libcndevs_health_call_is_a_fault(cambricon):
    failed = False, "cndevGetCardHealthState", "check-failed"
    expected = {
        "CardHealthState=7": failed,
        "CardHealthState=18": failed,
        "fail=18": failed,
        "CardHealthState=3": (True, None),
        "CardHealthState=10": (True, None),
        "ECCInfo=7": (False, "cndevGetECCInfo"),
        "DevicePowerInfo=7": (True, "cndevGetDevicePowerInfo"),
    }
    assert outcomes(cambricon(), expected) == expected


def test_an_mlu_that_cannot_be_located_is_neither_healthy_nor_unlisted(cambricon):
    expected = {
        "PCIeInfoV2=7": (False, "cndevGetPCIeInfoV2"),
        "PCIeInfoV2=10": (False, "cndevGetPCIeInfoV2"),
        "DeviceHandleByIndex=7": (False, "cndevGetDeviceHandleByIndex"),
        "PCIeInfoV2=7 unhealthy": (False, "cndevGetPCIeInfoV2", "check-failed"),
        "fail=18": (False, "cndevGetPCIeInfoV2", "check-failed"),
        "DeviceHandleByPciBusId=5": (True, None),
    }
    vendor = cambricon()
    assert outcomes(vendor, expected) == expected
    (uncounted,) = sample(vendor, "DeviceCount=7")
    assert [(each.checked, each.faults) for each in uncounted.devices.values()] == [(False, {})] * 2


def test_a_libcndev_of_2022_gives_the_same_readings_and_its_check(cambricon):
    (new,) = sample(cambricon(), "links-down")
    (old,) = sample(vendor := cambricon("-DYEAR=2022"), "links-down")
    assert old.devices[OTHER_MLU].values == new.devices[OTHER_MLU].values
    expected = {"unhealthy": "check-failed", "retirement-pending": "page-retirement-pending"}
    assert faults(vendor, expected) == expected


@pytest.fixture
def moffett(host, tmp_path):
    program = tmp_path / "mx-smi"
    program.write_text((SOURCES / "mx-smi").read_text().replace("/run/", f"{tmp_path}/"))
    program.chmod(0o755)
    for address, node in zip(SPUS, "abc", strict=True):
        host.add_spu(address, node=node)
    vendor = host.observe().vendors[0]
    telemetry = replace(vendor.profile.telemetry, program=str(program))
    return replace(vendor, profile=replace(vendor.profile, telemetry=telemetry))


@pytest.mark.parametrize(
    ("trouble", "checked"), [("unlisted", False), ("cut", False), ("blank", False), ("garbled", True)]
)
def test_a_card_that_mx_smi_leaves_out_or_garbles(moffett, tmp_path, trouble, checked):
    _, card, other = SPUS
    (tmp_path / "mx-smi-trouble").write_text(f"{trouble}@{card}")
    taken = sample(moffett)
    assert [(taken.devices[each].checked, taken.devices[each].errors) for each in (card, other)] == [
        (checked, 1),
        (True, 0),
    ]
    assert taken.verdict.reason == ("sampling" if checked else "calls-failed")


@pytest.mark.parametrize(("trouble", "before"), [("hang", 1), ("crash", 1), ("crash", 0)])
def test_a_card_that_stops_mx_smi_costs_no_other_its_check(moffett, tmp_path, trouble, before):
    async def scenario():
        sampler, samples = Sampler(LIVE), []
        for words in (*[""] * before, f"{trouble}@{SPUS[1]}", "", " ".join(f"crash@{each}" for each in SPUS)):
            (tmp_path / "mx-smi-trouble").write_text(words)
            samples.append(await sampler.sample(moffett, 2 if "hang" in words else 60))
        return samples[before:]

    troubled, *_ = samples = asyncio.run(scenario())
    assert [(each.verdict.reason, [each.devices[at].checked for at in SPUS]) for each in samples] == [
        ("calls-failed", [True, False, True]),
        ("sampling", [True] * 3),
        ("library-failed", [False] * 3),
    ]
    assert troubled.verdict.message.startswith(f"{SPUS[1]} could not be checked")
    assert troubled.devices[SPUS[2]].values["temperature"] == 43


def test_an_unreadable_count_of_uncorrected_errors_leaves_health_unknown():
    output = "pci.bus_id, temperature, ecc.errors.uncorrected.volatile.device_memory\n0:3a:00.0, 43, ?"
    assert not mx_smi_tool.parse(output)["0000:3a:00.0"].checked


@pytest.mark.parametrize(
    ("busy", "heat", "failures", "checked"),
    [
        (b"5\n", Unreadable("Input/output error"), 1, True),
        (b"?\n", Unreadable("Operation not permitted"), 2, False),
        (Unreadable("Operation not supported"), Unreadable("Operation not supported"), 0, True),
    ],
)
def test_a_dcu_is_unchecked_when_all_its_sensors_fail(host, monkeypatch, busy, heat, failures, checked):
    path = host.add_dcu(gpu_busy_percent="", mem_info_vram_total="")
    host.write(f"{path}/hwmon/hwmon4/temp1_input")
    entry, readings = HostRoot.open(host.root).at(path), Readings()
    files = {"gpu_busy_percent": busy, "hwmon/hwmon4/temp1_input": heat}
    monkeypatch.setattr(HostRoot, "contents", lambda _, paths: [files.get(paths[0], b"1048576\n")])
    hwmon_sysfs.add_readings(entry, readings)
    assert (len(readings.failures), readings.checked, readings.traits["memory"]) == (failures, checked, "1")
