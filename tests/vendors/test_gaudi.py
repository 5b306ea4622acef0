"""Intel's Gaudi."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from agent.reporting.documents import labels_json
from probes.readings import Readings
from probes.root import HostRoot
from probes.vendors.gaudi import habanalabs_sysfs
from probes.vendors.gaudi.reader import Reader
from tests.support.allocation import KUBELET, answer, env, nodes, offer_of, served, usable
from tests.support.checking import plan_for, run
from tests.support.faults import HOUR, alarms, cycle, log
from tests.support.gaudi import ADDRESSES, MODULES, add_gaudi
from tests.support.nics import is_untouched, to_load
from tests.support.sampling import build_library, sample, set_trouble

GAUDI = "habana.ai/gaudi"
FIRST, SECOND, THIRD = ADDRESSES
SERIALS = ["AN00000000", "AN00000001"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_library(tmp_path_factory.mktemp("hlml"), "hlml.c", "libhlml.so")


@pytest.fixture
def hlml(built):
    set_trouble(built, "")
    return built


@pytest.fixture
def cards(host):
    return [add_gaudi(host, minor) for minor in range(2)]


def sampled(host):
    return {"gaudi": sample(host.observe().vendors[0], root=HostRoot.open(host.root))}


def through(hlml, host, *troubles):
    """Samples through the stand-in HLML, which is under the real root, with the made-up host's files."""
    vendor = host.observe().vendors[0]
    below = [
        replace(d, function=replace(d.function, path=f"{host.root}{d.function.path}")) for d in vendor.devices
    ]
    return sample(replace(vendor, library=hlml, devices=tuple(below)), *troubles)


def test_the_modules_of_its_ports_are_optional(host):
    add_gaudi(host, ready=False)
    assert to_load(host) == list(MODULES)
    host.installed[""].clear()
    host.install("habanalabs")
    assert to_load(host) == ["habanalabs"]


def test_a_goya_gets_nothing(host):
    add_gaudi(host, ready=False, ids="1da3:0001")
    assert is_untouched(host)


@pytest.mark.parametrize("virtual", [False, True])
def test_a_pod_gets_what_habanas_plugin_and_runtime_give(host, virtual):
    for minor in range(3):
        add_gaudi(host, minor, virtual=virtual)
    host.write("/etc/habanalabs/gaudinet.json", "{}")
    state = served(host)
    assert (usable(state), alarms(state)) == ({GAUDI: [*ADDRESSES]}, [])
    one = answer(state, GAUDI, SECOND)
    assert nodes(one) == {"accel/accel1", "accel/accel_controlD1", "infiniband/uverbs1"}
    assert [mount.container_path for mount in one.mounts] == ["/etc/habanalabs/gaudinet.json"]
    assert env(answer(state, GAUDI, SECOND, THIRD)) == {
        "HABANA_VISIBLE_DEVICES": "1,2",
        "HL_VISIBLE_DEVICES": "/dev/accel/accel1,/dev/accel/accel2",
        "HABANA_VISIBLE_MODULES": "6,0",
    }
    assert "HABANA_VISIBLE_MODULES" not in env(answer(state, GAUDI, *ADDRESSES))
    spec = state.specs["gaudi"]
    assert ([len(device.nodes) for device in spec.devices], spec.hooks) == ([3, 3, 3], ())
    claimable = served(host, "allocation: {mode: dra}").claimable.values()
    assert [each.address for each in claimable if each.offered] == [*ADDRESSES]
    assert {key: value for key, value in labels_json(state).items() if key.startswith("habana.ai/")} == {
        "habana.ai/device.family": "gaudi",
        "habana.ai/device.count": "3",
        "habana.ai/device.id": "1020",
        "habana.ai/device.revision": "01",
        "habana.ai/device.type": "GAUDI2",
        "habana.ai/driver.version": "1.21.0",
        "habana.ai/driver.hash": "ca59b5a",
        "habana.ai/fw.version": "hl-gaudi2-1.21.0-fw-59.2.1",
    }


@pytest.mark.parametrize("socket", ["gaudi_habanalabs.sock", "gaudi.intel.com-reg.sock"])
def test_the_agent_yields_to_intels_plugins(host, cards, socket):
    assert offer_of(served(host, other_sockets=(f"/d/{socket}",)), GAUDI).yielded


def test_a_gaudi_has_its_own_ports_and_is_paired_with_no_nic(host, cards):
    host.add_nic()
    state = served(host)
    assert ([path.pair for path in state.diagnosis.paths if path.pair], alarms(state)) == ([], [])
    assert [port.name for card in state.vendor("gaudi")[0].cards for port in card.ports] == [
        "hlib_0/1",
        "hlib_1/1",
    ]


@pytest.mark.parametrize("starting", ["status", "accel"])
def test_a_card_that_is_starting_is_waited_for(host, cards, starting):
    if starting == "status":
        host.write(f"{cards[0]}/status", "In device creation")
    else:
        host.remove(f"{cards[0]}/accel")
    state = cycle(host, samples=sampled(host)).state
    assert [each.verdict.state for each in state.vendors[0].devices] == ["waiting", "ready"]
    assert (usable(state), state.faults) == ({GAUDI: [SECOND]}, {})


@pytest.mark.parametrize(
    ("status", "fault", "returns_at_once"),
    [
        ("operational", None, True),
        ("In reset after device release", None, True),
        ("In reset", "gaudi-in-reset", False),
        ("Needs reset", "gaudi-needs-reset", True),
        ("DISABLED", "gaudi-disabled", True),
    ],
)
@pytest.mark.parametrize("virtual", [False, True])
def test_the_status_file_decides(host, virtual, status, fault, returns_at_once):
    files = add_gaudi(host, virtual=virtual)
    host.write(f"{files}/status", status)
    state = cycle(host, samples=sampled(host)).state
    assert alarms(state) == ([f"error {fault} {FIRST}"] if fault else [])
    assert usable(state) == {GAUDI: [] if fault else [FIRST]}
    host.write(f"{files}/status", "Operational")
    samples = sampled(host)
    assert bool(usable(cycle(host, 1010.0, samples=samples).state)[GAUDI]) == returns_at_once
    assert usable(cycle(host, HOUR, samples=samples).state) == {GAUDI: [FIRST]}


@pytest.mark.parametrize("status", [None, "Dreaming"])
def test_a_status_that_is_missing_or_new_is_not_fine(host, cards, status):
    host.write(f"{cards[0]}/status", status) if status else host.remove(f"{cards[0]}/status")
    state = cycle(host, samples=sampled(host)).state
    assert [each.healthy for each in state.vendors[0].devices] == [None, True]
    assert usable(state) == {GAUDI: [FIRST, SECOND]}


def test_a_failed_reset_lasts_until_the_card_works_again(host, cards):
    log(host, f"habanalabs {FIRST}: {FIRST} Failed to reset! Device is NOT usable")
    log(host, f"habanalabs {SECOND}: Device heartbeat failed! PCI link is healthy")
    host.write(f"{cards[0]}/status", "Disabled")
    samples = sampled(host)
    assert usable(cycle(host, samples=samples).state) == {GAUDI: []}
    state = cycle(host, HOUR, samples=samples).state
    assert usable(state) == {GAUDI: [SECOND]}
    assert any(f"{FIRST}/hard_reset" in finding.remedy for finding in state.findings)
    host.write(f"{cards[0]}/status", "Operational")
    assert usable(cycle(host, HOUR + 1, samples=sampled(host)).state) == {GAUDI: [FIRST, SECOND]}


@pytest.mark.parametrize("power", [92_500, 92_500_000])
def test_without_hlml_the_drivers_files_give_readings(host, cards, power):
    sensors = {"temp1_input": 38000, "temp2_input": 44000, "temp3_input": "junk", "power1_input": power}
    for name, value in sensors.items():
        host.write(f"{cards[0]}/hwmon/hwmon4/{name}", str(value))
    host.write(f"{cards[0]}/max_power", "600000")
    host.write(f"{cards[0]}/clk_cur_freq_mhz", "1650")
    readings = sampled(host)["gaudi"].devices[FIRST]
    assert readings.values == {"temperature": 44, "power": 92.5, "power_limit": 600, "clock": 1650e6}
    assert (readings.errors, readings.checked) == (1, True)


def test_hlml_gives_readings_warnings_and_the_ids(host, cards, hlml):
    sound, warned = through(
        hlml, host, "", f"pending@{FIRST} throttle=3@{FIRST} ecc=2@{FIRST} throttle=1@{SECOND}"
    )
    assert sound.devices[FIRST].values == {
        "temperature": 44,
        "board_temperature": 31,
        "power": 92.5,
        "utilization": 0.37,
        "clock": 1650e6,
        "pcie_replays": 4,
        "rows_correctable": 2,
        "rows_uncorrectable": 1,
        "ecc_uncorrected": 0,
        "memory_total": 96 << 30,
        "memory_used": 768 << 20,
        "memory_free": (96 << 30) - (768 << 20),
    }
    state = host.decide(kubelet=KUBELET, samples={"gaudi": warned}).state
    assert usable(state) == {GAUDI: SERIALS}
    assert env(answer(state, GAUDI, *SERIALS))["HL_VISIBLE_DEVICES_UUID"] == ",".join(SERIALS)
    codes = "ecc-uncorrected", "row-remap-pending", "thermal-slowdown"
    assert sorted(alarms(state)) == [f"warning {code} {FIRST}" for code in codes]


def test_a_card_is_not_offered_under_another_id_before_hlml_has_answered(host, cards):
    host.write("/usr/lib/habanalabs/libhlml.so")
    assert not any(usable(host.decide(kubelet=KUBELET, samples={}).state).values())


def test_hlml_may_fail_once_or_during_a_reset(host, cards, hlml):
    host.write(f"{cards[1]}/status", "In reset after device release")
    samples = through(hlml, host, "fail=49", "", "fail=49", "fail=49")
    assert [each.verdict.reason for each in samples] == [*["sampling"] * 3, "calls-failed"]
    assert [each.checked for each in samples[-1].devices.values()] == [False, True]


def test_a_card_that_started_after_hlml_is_found(host, cards, hlml):
    samples = through(hlml, host, f"late@{SECOND}", "")
    assert [[*each.devices[SECOND].faults] for each in samples] == [["not-listed"], []]
    assert [each.devices[FIRST].traits["serial"] for each in samples] == SERIALS[:1] * 2


def test_a_library_that_cannot_start_says_why(host, cards, hlml):
    (failed,) = through(hlml, host, "init=9")
    assert (failed.verdict.state, "the driver is not loaded" in failed.verdict.message) == ("failed", True)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.binary(max_size=40))
def test_any_content_of_its_files_is_survived(host, cards, content):
    for name in ("status", "module_id", "device_type", "fw_os_ver", "max_power"):
        (host.root / cards[0][1:] / name).write_bytes(content)
    function, readings = HostRoot.open(host.root).at(cards[0]), Readings()
    attributes = Reader().describe(function, None, None).attributes
    habanalabs_sysfs.add_readings(function, readings)
    assert (attributes["minor"], attributes.get("moduleId", "0").isdigit()) == ("0", True)
    assert not readings.is_all_clear


def test_check_skips_a_gaudi_and_says_why(host, cards):
    checks = run(plan_for(host)).values()
    assert [(each.result, "hl_qual" in each.evidence) for each in checks] == [("skipped", True)] * 2
