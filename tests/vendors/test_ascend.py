"""Ascend, from the bus to what a kubelet is told, without its library."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.cluster.families import families_with_owners
from agent.cluster.node import Node
from agent.kubelet.preference import choose
from agent.state import Sample
from modules.verdict import ready
from probes.pci import PciAddress
from probes.readings import Readings
from probes.root import HostRoot
from probes.vendors.ascend.reader import Reader, chips_in
from tests.support.allocation import KUBELET, answer, env, nodes, offer_of, served, usable
from tests.support.ascend import DRIVER, FILES, MODULES, Chip, add_npus, captured_chips, duo

NPU, INFERENCE = "huawei.com/Ascend910", "huawei.com/Ascend310P"
SHARED = {"davinci_manager", "devmm_svm", "hisi_hdc"}
TABLE = "devdrv_sysfs_bdf_to_devid"
TWO = [Chip("0000:c1:00.0", 0, card=0), Chip("0000:01:00.0", 1, card=1)]
DUOS = [*duo("0000:81:00.0", 0, card=4), *duo("0000:02:00.0", 2, card=1)]


def places(state, resource=NPU):
    return {name: device.card for name, device in offer_of(state, resource).devices.items() if device.healthy}


def test_a_kunpeng_server_has_no_npu(host):
    parts = {"a120": "060400", "a222": "020000", "1711": "030000", "a250": "120000", "a251": "120000"}
    for bus, (device_id, class_code) in enumerate((parts | {"a255": "100000", "a122": "088000"}).items()):
        host.function(f"0000:7{bus}:00.0", f"19e5:{device_id}", class_code)
    state = served(host)
    assert (state.vendors, state.steps, state.findings, state.offers) == ((), (), (), {})
    assert not [key for keys in state.labels.values() for key in keys if "ascend" in key or "19e5" in key]


def test_the_captured_host(host):
    add_npus(host, captured_chips())
    host.add_nic()
    state = served(host)
    buses = ("c1", "01", "c2", "02", "81", "41", "82", "42")
    assert places(state) == {f"Ascend910-{n}": f"0000:{bus}:00.0" for n, bus in enumerate(buses)}
    offer = offer_of(state, NPU)
    assert [offer.devices[f"Ascend910-{n}"].numa_node for n in range(8)] == [6, 0, 6, 0, 4, 2, 4, 2]
    given = answer(state, NPU, "Ascend910-1", "Ascend910-6")
    assert nodes(given) == {"davinci1", "davinci6", *SHARED}
    assert env(given) == {"ASCEND_VISIBLE_DEVICES": "1,6"}
    assert set(choose(offer, list(offer.devices), ["Ascend910-0"], 2)) == {"Ascend910-0", "Ascend910-2"}
    assert state.drivers.state == "ready"
    assert not any(step.load for step in state.steps)
    assert [each for each in state.findings if each.severity != "info"] == []
    assert [path.pair for path in state.diagnosis.paths] == [None] * 8
    own = state.labels["own"]
    assert [own[f"accelnode.io/ascend.{key}"] for key in ("count", "model", "wait")] == ["8", "910B", "false"]
    assert state.labels["mindCluster"] == {
        "accelerator": "huawei-Ascend910",
        "huawei.com/driver.version": "25.5.1",
    }
    by_name = {name: each.nodes for each in state.specs["ascend"].devices for name in each.names}
    assert by_name["Ascend910-0"] == by_name["0000:c1:00.0"] == ("/dev/davinci0",)


@pytest.mark.parametrize("chips", [TWO, DUOS])
def test_each_chip_is_a_dra_device_with_its_own_node(host, chips):
    add_npus(host, chips)
    state = served(host, "allocation: {mode: dra}")
    by_name = {name: each.nodes for each in state.specs["ascend"].devices for name in each.names}
    claimable = [
        (d.address, by_name[d.cdi_name.rpartition("=")[2]]) for d in state.claimable.values() if d.offered
    ]
    assert sorted(claimable) == sorted((chip.address, (f"/dev/davinci{chip.number}",)) for chip in chips)


def test_each_chip_of_a_duo_is_offered_by_itself(host):
    add_npus(host, DUOS)
    state = served(host)
    assert places(state, INFERENCE) == {f"Ascend310P-{chip.number}": chip.address for chip in DUOS}
    given = answer(state, INFERENCE, "Ascend310P-3")
    assert (nodes(given), env(given)) == ({"davinci3", *SHARED}, {"ASCEND_VISIBLE_DEVICES": "3"})
    offer = offer_of(state, INFERENCE)
    assert set(choose(offer, list(offer.devices), ["Ascend310P-2"], 2)) == {"Ascend310P-2", "Ascend310P-3"}


def described(host, address, *, live=False):
    function = HostRoot(str(host.root), live).at(f"/sys/bus/pci/devices/{address}")
    return Reader().describe(function, PciAddress.parse(address), None).attributes.get("minor")


@pytest.mark.parametrize("files", [FILES, (TABLE,), ("dev_id", "davinci_dev_num"), ("dev_id", TABLE)])
def test_any_of_the_drivers_files_will_do(host, files):
    add_npus(host, [Chip("0000:c1:00.0", 4, card=0), *DUOS], files=files)
    assert [described(host, f"0000:{bus}:00.0") for bus in ("c1", "81", "02")] == ["4", "0 1", "2 3"]


def test_dev_id_shows_the_chip_that_is_selected(host):
    add_npus(host, DUOS, files=FILES[:3])
    for name, value in (("dev_id", "3"), ("davinci_dev_id", "1")):
        host.write(f"/sys/bus/pci/devices/0000:02:00.0/{name}", value)
    assert described(host, "0000:02:00.0") == "2 3"


@pytest.mark.parametrize(("files", "expected"), [((TABLE,), None), (("dev_id", TABLE), "1")])
def test_the_table_cannot_tell_pci_domains_apart(host, files, expected):
    add_npus(host, [Chip("0001:00:00.0", 0, card=0), Chip("0002:00:00.0", 1, card=1)], files=files)
    assert described(host, "0002:00:00.0") == expected


def test_the_table_is_read_once_for_each_binding(host, monkeypatch):
    add_npus(host, DUOS)
    reads, text = [], HostRoot.text
    monkeypatch.setattr(HostRoot, "text", lambda root, path: reads.append(path) or text(root, path))
    assert [described(host, "0000:02:00.0", live=True) for _ in range(3)] == ["2 3"] * 3
    assert reads.count(TABLE) == 1
    host.write(f"/sys/bus/pci/devices/0000:02:00.0/{TABLE}", "02:00.0 ---> 2\n02:00.0 ---> 13")
    assert described(host, "0000:02:00.0", live=True) == "2 13"


@given(st.lists(st.text() | st.from_regex(r"c[12]:00\.0 ---> -?\d{0,12}", fullmatch=True), max_size=4))
def test_any_table_gives_numbers(lines):
    found = chips_in("\n".join([*lines, "c1:00.0 ---> 7"]), {"c1:00.0"})
    assert 7 in found
    assert all(0 <= number < 10000 for number in found)


def test_an_unknown_number_is_never_guessed(host):
    add_npus(host, TWO, files=())
    state = served(host)
    assert not any(usable(state).values())
    assert state.labels["own"]["accelnode.io/ascend.wait"] == "true"


@pytest.mark.parametrize(
    ("device_id", "name"),
    [("d100", "Ascend310"), ("d801", "Ascend910"), ("d803", "Ascend910"), ("d806", "npu"), ("d808", "npu")],
)
def test_names_follow_the_chip(host, device_id, name):
    add_npus(host, [Chip("0000:01:00.0", 3, card=0, device_id=device_id)])
    state = served(host)
    assert usable(state) == {f"huawei.com/{name}": [f"{name}-3"]}
    assert state.labels["mindCluster"]["accelerator"] == f"huawei-{name}"


def test_every_module_of_the_modalias_is_loaded_the_pci_driver_first(host):
    add_npus(host, TWO, ready=False)
    loaded = []
    while steps := [step for step in host.decide().state.steps if step.module not in loaded]:
        loaded.append(steps[0].module)
        host.load(steps[0].module)
    assert (loaded[0], sorted(loaded)) == ("drv_pcie_host", sorted(MODULES))


def test_a_working_driver_stays_ready_without_its_files_or_an_optional_module(host):
    add_npus(host, TWO)
    host.unload("drv_vascend")
    host.write("/etc/modprobe.d/no-vnpu.conf", "blacklist drv_vascend")
    assert served(host).drivers.state == "ready"
    host.installed.clear()
    host.install()
    state = served(host)
    assert (state.drivers.state, len(places(state))) == ("ready", 2)


def test_shared_nodes(host):
    add_npus(host, TWO)
    host.remove("/dev/devmm_svm")
    for name in ("uburma/udma0", "uburma/udma1", "ummu/tid", "davinci_manager_docker"):
        host.write(f"/dev/{name}")
    given = answer(served(host), NPU, "Ascend910-0")
    assert {spec.container_path: spec.host_path for spec in given.devices} == {
        **{
            f"/dev/{n}": f"/dev/{n}"
            for n in ("davinci0", "hisi_hdc", "uburma/udma0", "uburma/udma1", "ummu/tid")
        },
        "/dev/davinci_manager": "/dev/davinci_manager_docker",
    }
    for name in ("davinci_manager", "davinci_manager_docker"):
        host.remove(f"/dev/{name}")
    assert not usable(served(host))[NPU]


def test_a_container_gets_the_drivers_files(host):
    add_npus(host, TWO)
    state = served(host)
    mounts = {each.container_path: each for each in answer(state, NPU, "Ascend910-0").mounts}
    same = f"{DRIVER}/lib64", f"{DRIVER}/include", f"{DRIVER}/version.info", "/usr/local/dcmi"
    assert all(mounts[path].host_path == path for path in (*same, "/usr/local/bin/npu-smi"))
    assert mounts["/usr/lib64/libascend_hal.so"].host_path == f"{DRIVER}/lib64/driver/libascend_hal.so"
    assert all(each.read_only for each in mounts.values())
    spec = state.specs["ascend"]
    assert ({each.container_path for each in spec.mounts}, spec.hooks) == (set(mounts), ())


@pytest.mark.parametrize("socket", ["Ascend910.sock", "Ascend910-4c.sock", "Ascend910B2.sock"])
def test_the_agent_yields_to_huaweis_plugin_and_to_hamis(host, socket):
    add_npus(host, TWO)
    (vendor,) = served(host, other_sockets=(f"/var/lib/kubelet/device-plugins/{socket}",)).vendors
    assert vendor.components["device-plugin"].reason == "other-plugin"


def test_huaweis_plugin_owns_its_labels():
    def owners(**metadata):
        return families_with_owners(
            Node.from_json({"metadata": {"name": "n", "uid": "u", "resourceVersion": "1", **metadata}})
        )

    assert owners(annotations={"baseDeviceInfos": "{}"}) == {"mindCluster"}
    assert owners(labels={"accelerator": "huawei-Ascend910"}) == set()


def test_after_a_reboot_the_librarys_numbers_are_awaited_again(host):
    first, second = "0000:01:00.0", "0000:02:00.0"
    add_npus(host, [Chip(first, 0, 0), Chip(second, 1, 1)])
    host.write("/usr/local/Ascend/driver/lib64/driver/libdcmi.so", "x")
    swapped = {at: Readings(traits={"minor": n, "index": n}) for at, n in ((first, "1"), (second, "0"))}

    def healthy(**samples):
        (offer,) = host.decide(kubelet=KUBELET, samples=samples).state.offers.values()
        return {each.id: each.card for each in offer.devices.values() if each.healthy}

    named = healthy(ascend=Sample(ready("sampling", ""), swapped))
    assert named == healthy() == {"Ascend910-1": first, "Ascend910-0": second}
    host.boot("second")
    assert healthy() == {}
