"""Ascend's readings and health, from the stand-in for libdcmi."""

import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from agent.state import Sample
from modules.verdict import ready
from probes.fault_table import table_of
from probes.readings import MIB, NOT_LISTED
from probes.vendors.ascend.dcmi_library import Library
from probes.vendors.ascend.exporter import EXPORTER
from probes.vendors.exporter import Exported
from tests.support.allocation import KUBELET, answer, env, findings, nodes, offer_of, usable
from tests.support.ascend import Chip, add_npus, build_dcmi, captured_chips, duo, list_chips
from tests.support.sampling import sample, set_trouble

NPU = "huawei.com/Ascend910"
A, B, DUO = "0000:c1:00.0", "0000:01:00.0", "0000:81:00.0"
TWO = [Chip(A, 4, card=7), Chip(B, 5, card=2)]


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    return {api: build_dcmi(tmp_path_factory.mktemp(api), f"-D{api}") for api in ("NEW", "OLD", "V2")}


class Dcmi:
    """Loads the stand-in library in the test's own process. Each start lists the chips afresh."""

    def __init__(self, builds):
        self.builds = builds

    def start(self, chips, api="NEW", trouble=""):
        self.file, self.chips = self.builds[api], chips
        list_chips(self.file, chips)
        set_trouble(self.file, trouble)
        self.library = Library(self.file.path)
        return self

    def read(self, address, trouble=None):
        if trouble is not None:
            set_trouble(self.file, trouble)
        return self.library.read(address)

    def decide(self, host, trouble="", now=1000.0, config=""):
        devices = {chip.address: self.read(chip.address, trouble) for chip in self.chips}
        samples = {"ascend": Sample(ready("sampling", ""), devices)}
        return host.decide(config, now, kubelet=KUBELET, samples=samples, cdi_directory="/run/cdi").state


@pytest.fixture
def dcmi(builds):
    yield Dcmi(builds)
    for each in builds.values():
        set_trouble(each, "")


@pytest.mark.parametrize("api", ["NEW", "OLD", "V2"])
def test_readings_and_traits(dcmi, api):
    readings = dcmi.start(TWO, api).read(B)
    assert readings.is_all_clear
    assert not readings.failures
    assert readings.values == {
        "temperature": 47,
        "memory_temperature": 41,
        "power": 101.3,
        "clock": 1.8e9,
        "memory_clock": 1.6e9,
        "utilization": 0.6,
        "memory_utilization": 0.07,
        "ecc_corrected": 3,
        "ecc_uncorrected": 0,
        **dict.fromkeys(("memory_total", "hbm_total"), 65536 * MIB),
        **dict.fromkeys(("memory_used", "hbm_used"), 3432 * MIB),
    }
    assert readings.traits == {
        "index": "1",
        "minor": "5",
        "product": "910B2",
        "chip": "910B2",
        "fullName": "910B2-Ascend-V1",
        "memory": "65536",
        "hbm": "64G",
        "uuid": "E0F4EE64-0140C979-00000005-00000004-00000005",
        **({"peers": A} if api == "NEW" else {}),
    }
    assert list(dcmi.read(B, "level=2 code=0x80e01801").faults) == ["npu-80e01801"]


@pytest.mark.parametrize(("api", "used"), [("NEW", 2000), ("OLD", 11070 + 10923)])
def test_two_chips_give_one_functions_readings(dcmi, api, used):
    readings = dcmi.start(duo(DUO, 2, card=4), api).read(DUO)
    values, traits = readings.values, readings.traits
    assert (traits["minor"], traits["memory"], readings.failures) == ("2 3", "43693", {})
    assert (values["memory_total"], values["memory_used"]) == ((44280 + 43693) * MIB, used * MIB)
    assert (values["temperature"], values["power"], values["utilization"]) == (48, 42.8, pytest.approx(0.4))
    assert "temperature" not in dcmi.read(DUO, "second temperature=-8006").values
    assert "davinci3 (card 4, chip 1)" in dcmi.read(DUO, "second level=3").faults["npu-critical"]


def test_half_of_a_duo_is_never_taken_for_all_of_it(dcmi):
    chips = duo(DUO, 2, card=4)
    unplaced = dcmi.start(chips, trouble="second pcie_info=-8012").read(DUO)
    assert (unplaced.checked, unplaced.traits, unplaced.faults) == (False, {}, {})
    assert dcmi.read(DUO, "").traits["minor"] == "2 3"
    unlisted = dcmi.start(chips[:1]).read(DUO)
    assert (list(unlisted.faults), unlisted.traits) == ([NOT_LISTED], {})


@pytest.mark.parametrize(
    ("trouble", "checked", "failed", "faults"),
    [
        ("temperature=-8255 ecc_info=65534 hbm_info=-8013", True, [], []),
        ("temperature=-8012", True, ["dcmi_get_device_temperature"], []),
        ("health=-8012", False, ["dcmi_get_device_health"], []),
        ("health=-8255", False, ["dcmi_get_device_health"], []),
        ("level=4", False, ["dcmi_get_device_health"], []),
        ("errorcode=-8005", False, ["dcmi_get_device_errorcode_v2"], []),
        ("health=-8008", False, ["dcmi_get_device_health"], ["not-running"]),
        ("level=0xffffffff", True, [], ["not-running"]),
        ("level=1", True, [], ["npu-minor"]),
    ],
)
def test_unsupported_failed_and_faulty_are_told_apart(dcmi, trouble, checked, failed, faults):
    readings = dcmi.start(TWO).read(A, trouble)
    assert (readings.checked, list(readings.failures), list(readings.faults)) == (checked, failed, faults)


def test_a_chip_that_cannot_be_located_is_unchecked_and_costs_no_other(dcmi):
    dcmi.start(TWO, trouble=f"phyid=-8006@{A}")
    assert (dcmi.read(A).checked, dcmi.read(A).faults, dcmi.read(A).traits) == (False, {}, {})
    assert dcmi.read(B).is_all_clear
    assert "peers" not in dcmi.read(B).traits
    assert dcmi.read(B, "").traits["peers"] == A
    assert list(dcmi.read("0000:42:00.0").faults) == [NOT_LISTED]


def test_a_chip_that_hangs_holds_up_no_other(dcmi):
    assert dcmi.start(TWO, trouble=f"hang@{A}").read(B).is_all_clear
    assert not dcmi.read(A).checked


def test_an_old_library_cannot_tell_pci_domains_apart(dcmi):
    chips = [Chip("0001:00:00.0", 0, card=0), Chip("0002:00:00.0", 1, card=1)]
    assert dcmi.start(chips).read("0002:00:00.0").traits["minor"] == "1"
    assert dcmi.start(chips, "OLD").read("0002:00:00.0").traits == {}


def test_a_library_that_does_not_start_says_why(dcmi):
    with pytest.raises(OSError, match=r"dcmi_init: not ready yet \(-8012\)"):
        dcmi.start(TWO, trouble="init=-8012")


@pytest.mark.parametrize(
    ("trouble", "withdrawn", "finding"),
    [
        ("level=1 code=0x80e21007", False, None),
        ("code=0x81078603", False, "fault-observed"),
        ("level=1 code=0x12345678", False, "fault-observed"),
        ("level=2 code=0x12345678", True, "device-fault"),
        ("level=1 code=0x8f180220", True, "device-fault"),
        ("level=1 code=0x80e21007 code2=0x80e01801", True, "device-fault"),
        ("ecc=2", False, "ecc-uncorrected"),
    ],
)
def test_what_a_code_calls_for(host, dcmi, trouble, withdrawn, finding):
    add_npus(host, TWO)
    state = dcmi.start(TWO).decide(host, " ".join(f"{word}@{A}" for word in trouble.split()))
    assert set(usable(state)[NPU]) == {"Ascend910-5", *([] if withdrawn else ["Ascend910-4"])}
    assert [each.code for each in state.findings if each.device == A] == ([finding] if finding else [])


def test_the_reset_that_the_remedy_asks_for_brings_the_chip_back(host, dcmi):
    add_npus(host, TWO)
    dcmi.start(TWO)
    fault = findings(dcmi.decide(host, f"level=3@{A} code=0x40f84e00@{A}"))["device-fault"]
    assert "npu-smi set -t reset -i CARD -c CHIP" in fault.remedy
    assert "(card 7, chip 0)" in fault.evidence
    assert "40F84E00: words for 40f84e00" in fault.evidence
    assert usable(dcmi.decide(host, f"fail=-8012@{A}", now=9000))[NPU] == ["Ascend910-5"]
    assert len(usable(dcmi.decide(host, now=9001))[NPU]) == 2


@pytest.mark.parametrize("files", [(), ("dev_id", "davinci_dev_num")])
def test_the_librarys_numbers_overrule_sysfs(host, dcmi, files):
    add_npus(host, [Chip(A, 5, card=7), Chip(B, 4, card=2)], files=files)
    state = dcmi.start(TWO).decide(host)
    assert {name: d.card for name, d in offer_of(state, NPU).devices.items()} == {
        "Ascend910-4": A,
        "Ascend910-5": B,
    }
    given = answer(state, NPU, "Ascend910-4")
    assert ("davinci4" in nodes(given), env(given)["ASCEND_VISIBLE_DEVICES"]) == (True, "4")


def test_a_duo_that_only_the_library_knows(host, dcmi):
    add_npus(host, chips := duo(DUO, 2, card=4), files=())
    state = dcmi.start(chips).decide(host)
    assert usable(state) == {"huawei.com/Ascend310P": ["Ascend310P-2", "Ascend310P-3"]}


def test_links_and_boards(dcmi):
    sixteen = [Chip(f"0000:{0x10 + n:02x}:00.0", n, card=n) for n in range(16)]
    traits = dcmi.start(sixteen).read("0000:19:00.0").traits
    assert traits["peers"].split() == [chip.address for chip in sixteen[8:] if chip.number != 9]
    assert "board" not in traits
    dcmi.start([Chip(f"0000:{0x10 + n:02x}:00.0", n, n // 2, n % 2, "d803") for n in range(4)])
    assert [dcmi.read(chip.address).traits["board"] for chip in dcmi.chips] == ["0", "0", "1", "1"]


def test_the_captured_host_through_a_real_worker(host, dcmi, builds):
    add_npus(host, chips := captured_chips(), files=())
    shutil.copy(builds["NEW"].path, Path(host.root, "usr/local/dcmi"))
    dcmi.start(chips)
    (vendor,) = host.observe().vendors
    assert vendor.library.path == "/usr/local/dcmi/libdcmi.so"
    taken = sample(replace(vendor, library=builds["NEW"]))
    assert taken.verdict.state == "ready"
    state = host.decide(kubelet=KUBELET, samples={"ascend": taken}).state
    assert {name: d.card for name, d in offer_of(state, NPU).devices.items() if d.healthy} == {
        f"Ascend910-{chip.number}": chip.address for chip in chips
    }
    assert state.labels["mindCluster"] == {
        "accelerator": "huawei-Ascend910",
        "node.kubernetes.io/npu.chip.name": "910B2",
        "mind-cluster/npu-chip-memory": "64G",
        "huawei.com/driver.version": "25.5.1",
    }
    readings = taken.devices[A]
    card = Exported(vendor.cards[-2].address, 0, readings.traits, "node", ("team", "job", "main"))
    assert EXPORTER.labels(card) == {
        "id": "0",
        "model_name": "910B2-Ascend-V1",
        "vdie_id": readings.traits["uuid"],
        "pcie_bus_info": "0000:C1:00.0",
        "namespace": "team",
        "pod_name": "job",
        "container_name": "main",
    }
    names = ("hbm_used_memory", "used_memory", "utilization", "aicore_current_freq")
    values = [EXPORTER.names[f"npu_chip_info_{name}"].value(readings.values) for name in names]
    assert values == [3432, None, 60, 1800]


def test_each_code_has_one_row_spelt_as_the_library_spells_it(dcmi):
    rows = {code: rules for code, rules in table_of("ascend").items() if code not in table_of(None)}
    words = {"npu-minor": "level=1", "npu-major": "level=2", "npu-critical": "level=3"}
    dcmi.start(TWO)
    assert {code: list(dcmi.read(A, said).faults) for code, said in words.items()} == {c: [c] for c in words}
    for code in rows.keys() - {*words, "npu-*"}:
        assert (code, len(rows[code])) == (f"npu-{int(code[4:], 16):08x}", 1)
