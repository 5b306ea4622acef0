import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.kubelet.wire import pod_resources
from agent.metrics.compatible import compatible_families
from agent.metrics.counters import Counter, parse_counters, read_counters
from agent.metrics.exporters import FIELDS, LABEL_FIELDS, LEGACY_FIELDS, VENDOR_NAMES, values_of
from agent.metrics.readings import Measured
from agent.persistence.memory import Fault
from probes.document import DocumentError
from probes.readings import Readings
from tests.support import measured
from tests.support.agent import accelnode
from tests.support.host import uuid_of
from tests.support.measured import DCU, GPU
from tests.support.waiting import becomes, eventually

CLEAN = "# A comment, with a comma\nDCGM_FI_DEV_GPU_TEMP, gauge, Heat.\nDCSM_FI_DEV_SERIAL, label, Serial.\n"


def series(agent, name):
    """Each series of that name, as its labels and its value."""
    lines = [line for line in agent.get("/metrics")[1].splitlines() if line.startswith(name + "{")]
    pairs = (line.removeprefix(name + "{").rpartition('"} ') for line in lines)
    return [
        (dict(pair.split('="') for pair in labels.split('",')), float(value)) for labels, _, value in pairs
    ]


@pytest.fixture
def start(host, agent, kubelet):
    def start(config=""):
        agent.start("--device-plugin-dir", kubelet.directory, "--node-name", "node-1", config=config)
        eventually(lambda: agent.status()["ready"])

    measured.build(host)
    return start


def test_a_pods_name_is_on_its_device_and_a_shared_device_counts_once(start, agent, kubelet):
    kubelet.pods = {
        "alone": {"nvidia.com/gpu": [uuid_of(0)]},
        **{name: {"hygon.com/dcu": [f"{DCU}::{n}"]} for n, name in enumerate("ab")},
    }
    start("vendors: {hygon: {replicas: 2}}")
    busy = {
        labels["address"]: (labels["pod"], value)
        for labels, value in series(agent, "accelnode_device_utilization_ratio")
    }
    assert (busy[GPU], busy[DCU]) == (("alone", 0.87), ("", 0.5))
    assert sorted(labels["pod"] for labels, _ in series(agent, "accelnode_device_allocated")) == [
        "a",
        "alone",
        "b",
    ]
    assert [labels["address"] for labels, _ in series(agent, "accelnode_device_power_watts")].count(DCU) == 0
    assert "team/a team/b" in accelnode("top", *agent.common).stdout


def test_a_pod_list_over_four_mebibytes_is_read(start, agent, kubelet):
    kubelet.pods = {f"{number}" + "x" * 60_000: {} for number in range(80)} | {
        "last": {"nvidia.com/gpu": [uuid_of(0)]}
    }
    assert pod_resources.PodList(pods=kubelet._pods()).ByteSize() > 4 << 20
    start()
    assert [labels["pod"] for labels, _ in series(agent, "accelnode_device_allocated")] == ["last"]


def test_without_pod_resources_the_readings_stay(start, agent, kubelet):
    (kubelet.root / "pod-resources/kubelet.sock").unlink()
    start()
    assert agent.metrics()["accelnode_pod_attribution_up{}"] == 0
    assert len(series(agent, "accelnode_device_power_watts")) == 3


def test_the_vendors_own_names_units_and_labels(start, agent, kubelet):
    kubelet.pods = {"job": {"nvidia.com/gpu": [uuid_of(0)]}}
    start("metrics: {counters: default, vendorNames: true}")
    assert series(agent, "DCGM_FI_DEV_FB_USED") == [
        (
            {
                "gpu": "3",
                "UUID": uuid_of(0),
                "pci_bus_id": "00000000:0F:00.0",
                "device": "nvidia3",
                "modelName": "NVIDIA A100-SXM4-40GB",
                "Hostname": "node-1",
                "hostname": "node-1",
                "namespace": "team",
                "pod": "job",
                "container": "main",
                "DCGM_FI_DRIVER_VERSION": "550.54.15",
            },
            200,
        )
    ]
    expected = {
        "DCGM_FI_DEV_GPU_UTIL": 87,
        "DCGM_FI_DEV_SM_CLOCK": 1980,
        "DCGM_FI_DEV_XID_ERRORS": 31,
        "DCGM_FI_DEV_TOTAL_ENERGY_CONSUMPTION": 5500,
        "DCSM_FI_DEV_SPU_TEMP": 61,
        "mlu_memory_used": 200 << 20,
        "mlu_memory_utilization": 25,
        "mlu_health": 1,
        "dcu_utilizationrate": 50,
    }
    assert {name: series(agent, name)[0][1] for name in expected} == expected
    assert series(agent, "dcu_utilizationrate")[0][0]["device_id"] == "TRFU34"
    page = agent.get("/metrics")[1]
    assert "# TYPE DCGM_FI_DEV_PCIE_REPLAY_COUNTER counter\n" in page
    assert "DCGM_FI_DEV_ENC_UTIL" not in page


def test_the_file_reloads_and_a_bad_edit_keeps_the_last_good_one(start, agent):
    counters = agent.directory / "counters.csv"
    counters.write_text(CLEAN + "DCGM_FI_PROF_SM_OCCUPANCY, gauge, a\nDCGM_FI_DEV_FAN_SPEED, gauge, b")
    start(f"metrics: {{counters: {counters}}}")
    assert agent.log.count("cannot supply") == 1
    assert not series(agent, "mlu_health")
    counters.write_text("DCGM_FI_DEV_POWER_USAGE, gauge, Power.")
    eventually(lambda: series(agent, "DCGM_FI_DEV_POWER_USAGE") and not series(agent, "DCGM_FI_DEV_GPU_TEMP"))
    counters.with_name("draft").write_text("\nDCGM_FI_DEV_GPU_TEMP, gage, Heat.")
    counters.with_name("draft").replace(counters)
    becomes(
        lambda: agent.status()["outputs"]["counters"]["message"],
        f"{counters}:2: unknown type 'gage'; did you mean 'gauge'?",
    )
    assert series(agent, "DCGM_FI_DEV_POWER_USAGE")
    assert accelnode("config", "check", *agent.common).returncode == 2
    agent.config.write_text("metrics: {vendorNames: true}")
    eventually(lambda: "counters" not in agent.status()["outputs"])
    assert not series(agent, "DCGM_FI_DEV_POWER_USAGE")


def test_the_last_xid_is_the_latest_fault_that_has_a_number(host):
    host.add_gpu()
    (vendor,) = host.decide().state.vendors
    faults = {code: Fault(1, at, "", True) for at, code in enumerate(("xid-79", "xid-31", "xid-storm"))}
    assert values_of(Measured(vendor, vendor.devices[0], Readings()), faults)["last_xid"] == 31


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.replace(", ", "\t").encode("utf-16"),
        CLEAN.replace(", ", " ;").replace("\n", ";;\n").encode(),
        CLEAN.replace("DCGM_FI_DEV_GPU_TEMP, gauge", '  "dcgm_fi_dev_gpu_temp" \t, Gauge ').encode(),
        CLEAN.replace(" ", "\xa0").replace("Heat.", '"Heat."').replace("\n", "\r").encode(),
        b'sep=;\nDCGM_FIELD;Type;Help\nDCGM_FI_DEV_GPU_TEMP;gauge;Heat.\nDCSM_FI_DEV_SERIAL,label,"Serial.',
        pytest.param(CLEAN.replace("TEMP,", "TEMP" + "\t" * 100_000 + ",").encode(), id="padded"),
        f"Field,Type,Help\n,,\n\n  {CLEAN}{CLEAN}".encode(),
    ],
)
def test_a_counters_file_as_people_save_it(data):
    assert parse_counters("c.csv", data) == [
        Counter("DCGM_FI_DEV_GPU_TEMP", "gauge", "Heat."),
        Counter("DCSM_FI_DEV_SERIAL", "label", "Serial."),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("DCGM_FI_DEV_FB_USED, gauge", "c.csv:4: expected three fields"),
        ("GPU_TEMP, gauge, Heat.", "c.csv:4: 'GPU_TEMP' is not a DCGM_FI_"),
        (
            "DCGM_FI_DEV_GPU_TEMP, counter, Heat.",
            "c.csv:4: DCGM_FI_DEV_GPU_TEMP is already listed as a gauge",
        ),
        ("a" + "\t" * 200_000 + "b", "c.csv:4: 'a' is not a DCGM_FI_"),
        ("#" * 300_000, "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_malformed_row_is_an_error_with_its_line(row, message):
    with pytest.raises(DocumentError, match=message):
        parse_counters("c.csv", (CLEAN + row).encode())


def test_a_quoted_help_text_is_read_as_written():
    [counter] = parse_counters("c.csv", 'DCGM_FI_DEV_GPU_TEMP;gauge;"In\xa0°C; ""hot"", too"'.encode())
    assert counter.help == 'In\xa0°C; "hot", too'


def test_a_terminal_escape_in_a_help_text_is_made_safe():
    assert parse_counters("c.csv", b"DCGM_FI_DEV_GPU_TEMP, gauge, \x1b[2JHeat.")[0].help == "\ufffd1b[2JHeat."


def test_the_names_of_dcgm_exporter_1_are_served(host, tmp_path, caplog):
    rows = ["dcgm_fb_used", "DCGM_FI_DEV_FB_USED", "dcgm_gpu_utilization", "dcgm_power_violation"]
    (tmp_path / "c.csv").write_text("".join(f"{name}, gauge, Help.\n" for name in rows))
    counters = read_counters(str(tmp_path / "c.csv"))
    assert "cannot supply: dcgm_power_violation" in caplog.text
    host.add_gpu()
    (vendor,) = host.decide().state.vendors
    device = Measured(vendor, vendor.devices[0], Readings({"memory_used": 200 << 20, "utilization": 0.87}))
    families = compatible_families([device], {}, counters, "node-1", vendor_names=False)
    assert {each.name: each.value for family in families for each in family.samples} == {
        "dcgm_fb_used": 200,
        "DCGM_FI_DEV_FB_USED": 200,
        "dcgm_gpu_utilization": 87,
    }
    assert set(LEGACY_FIELDS.values()) <= set(FIELDS)


@given(st.lists(st.sampled_from([*CLEAN.split(" "), '"', ",", ";", "\t", "\n", "\r", "\0"])))
def test_any_counters_file_parses_or_says_why_not(words):
    with contextlib.suppress(DocumentError):
        assert all(each.field.startswith("DC") for each in parse_counters("c.csv", "".join(words).encode()))


def test_the_default_file_and_the_manual_list_every_field(request):
    assert {counter.field for counter in read_counters("default")} >= set(FIELDS)
    pages = (request.config.rootpath / f"docs/{name}.md" for name in ("metrics", "amd", "ascend"))
    manual = "".join(page.read_text() for page in pages)
    short = [
        name.removeprefix("DCGM_FI_DEV_") for name in (*FIELDS, *LABEL_FIELDS, *VENDOR_NAMES, *LEGACY_FIELDS)
    ]
    assert [name for name in short if f"`{name}`" not in manual] == []
