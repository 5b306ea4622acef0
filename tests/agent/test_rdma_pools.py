"""Shared pools, SR-IOV pools, and what `probe` and `load` do for InfiniBand."""

import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from agent.configuration.rdma_pools import Selectors, SharedPool, parse_shared_config
from agent.configuration.settings import resolve
from agent.state import Holding
from probes.document import DocumentError
from probes.observer import Observer
from probes.root import HostRoot
from tests.support.agent import accelnode, report
from tests.support.allocation import answer, env, nodes, offer_of, served, usable
from tests.support.checking import soft_roce
from tests.support.host import PROFILES, parse_config
from tests.support.waiting import becomes

IB, ETHERNET, VF1, VF2 = "0000:0c:00.0", "0000:12:00.0", "0000:12:00.1", "0000:12:00.2"
SRIOV = "rdma: {sriov: [{resourceName: example.com/roce_vf, selectors: {pfNames: [ens1]}}]}"
EXAMPLES = Path(__file__).parents[2] / "packaging/examples"


def add_port(host, address, number, interface, link, device_id):
    path = host.add_nic(address, number, device=f"0x{device_id}", numa_node=1)
    host.write(f"{path}/infiniband/mlx5_{number}/ports/1/link_layer", link)
    host.write(f"{path}/net/{interface}/operstate", "up")
    return path


@pytest.fixture
def nics(host):
    add_port(host, IB, 0, "ib0", "InfiniBand", "1021")
    parent = add_port(host, ETHERNET, 1, "ens1", "Ethernet", "101d")
    for index, address in enumerate((VF1, VF2)):
        host.link(f"{add_port(host, address, 2 + index, f'ens1v{index}', 'Ethernet', '101e')}/physfn", parent)
    return host


def verbs(answer):
    return sorted(int(node[-1]) for node in nodes(answer) if "uverbs" in node)


@pytest.mark.parametrize(
    ("selectors", "members"),
    [
        ("", [0, 1]),
        ("vendors: 15B3, drivers: mlx5_core", [0, 1]),
        ("linkTypes: infiniband", [0]),
        ("ifNames: [ib0, ens1], linkTypes: ether", [1]),
        ("deviceIDs: [1021, 101d]", [0, 1]),
        (f"pciAddresses: {ETHERNET}", [1]),
        ("deviceIDs: 101e", [2, 3]),
        ("ifNames: ens1v1", [3]),
        (f"pciAddresses: {VF1}", [2]),
        ("pfNames: ens1", [2, 3]),
        ("vendors: 0x15b3, deviceIDs: 0x1021", [0]),
        ("ifNames: 'ib0, ens1'", [0, 1]),
        ("ifNames: [ib0 ens1v1]", [0, 3]),
        ("drivers: 'mlx4_core,mlx5_core'", [0, 1]),
        ("pfNames: ens0; ens1", [2, 3]),
    ],
)
def test_every_slot_of_a_pool_opens_the_nics_that_the_pool_selects(nics, selectors, members):
    state = served(
        nics, f"rdma: {{pools: [{{resourceName: rdma/a, replicas: 2, selectors: {{{selectors}}}}}]}}"
    )
    assert usable(state) == {"rdma/a": ["0", "1"]}
    assert verbs(answer(state, "rdma/a", "0")) == verbs(answer(state, "rdma/a", "1")) == members


def test_an_interface_may_have_a_comma_in_its_name(nics):
    add_port(nics, "0000:13:00.0", 4, "a,b", "Ethernet", "101d")
    state = served(nics, "rdma: {pools: [{resourceName: rdma/a, selectors: {ifNames: ['a,b']}}]}")
    assert verbs(answer(state, "rdma/a", "0")) == [4]


def test_a_pool_that_matches_nothing_is_no_fault(nics):
    state = served(nics, "rdma: {pools: [{resourceName: rdma/a, selectors: {ifNames: other}}]}")
    assert (usable(state), state.components["mellanox.device-plugin"].reason) == ({}, "no-match")
    assert state.condition.done


def test_a_broken_nic_leaves_its_pool(nics):
    nics.remove("/dev/infiniband/uverbs0")
    assert verbs(answer(served(nics), "rdma/rdma_shared_device_a", "0")) == [1]


def test_a_virtual_function_is_one_pods_own_and_goes_by_its_address(nics):
    state = served(nics, SRIOV)
    assert usable(state)["example.com/roce_vf"] == [VF1, VF2]
    assert offer_of(state, "example.com/roce_vf").devices[VF1].numa_node == 1
    one = answer(state, "example.com/roce_vf", VF2)
    assert nodes(one) == {"infiniband/uverbs3", "infiniband/umad3", "infiniband/rdma_cm"}
    assert env(answer(state, "example.com/roce_vf", VF2, VF1)) == {
        "PCIDEVICE_EXAMPLE_COM_ROCE_VF": f"{VF1},{VF2}"
    }
    assert verbs(answer(state, "rdma/rdma_shared_device_a", "0")) == [0, 1]


def test_a_virtual_function_stays_listed_while_a_pod_has_its_interface(nics):
    for directory in ("net", "infiniband"):
        nics.remove(f"/sys/bus/pci/devices/{VF1}/{directory}")
    state = served(nics, "rdma: {sriov: [{resourceName: x.io/vf, selectors: {linkTypes: ether}}]}")
    assert usable(state)["x.io/vf"] == [VF1, VF2]


def test_a_virtual_function_is_in_the_first_pool_alone(nics):
    config = f"""
        rdma:
          sriov: [{{resourceName: x.io/one, selectors: {{pciAddresses: {VF2}}}}}, {{resourceName: x.io/rest}}]
          pools: [{{resourceName: rdma/a, selectors: {{deviceIDs: 101e}}}}]
    """
    assert usable(served(nics, config)) == {"x.io/one": [VF2], "x.io/rest": [VF1]}


def test_a_virtual_function_that_is_unbound_or_held_under_another_name_is_withheld(nics):
    nics.remove(f"/sys/bus/pci/devices/{VF2}/driver")
    assert usable(served(nics, SRIOV))["example.com/roce_vf"] == [VF1]
    state = served(nics, SRIOV, holdings=(Holding("example.com/earlier", (VF1,)),))
    assert usable(state)["example.com/roce_vf"] == []


def test_a_virtual_function_cannot_be_selected_by_its_own_interface():
    with pytest.raises(DocumentError, match=r"config\.yaml:1: rdma\.sriov\[0\]: .* by pfNames"):
        parse_config("rdma: {sriov: [{resourceName: x.io/vf, selectors: {ifNames: ens1v0}}]}")


def test_the_shared_plugins_file_is_served_unchanged(nics, agent, kubelet, short_path):
    unused = {"vendors": [], "deviceIDs": [], "drivers": [], "linkTypes": []}
    entries = [
        {"resourceName": "hca_a", "rdmaHcaMax": 1000, "selectors": {**unused, "ifNames": ["ib0"]}},
        {"resourceName": "hca_b", "resourcePrefix": "x.io", "rdmaHcaMax": 2, "devices": ["ens1"]},
    ]
    file = short_path / "config.json"
    file.write_text(json.dumps({"periodicUpdateInterval": 300, "configList": entries}, indent="\t"))
    agent.start("--device-plugin-dir", kubelet.directory, config=f"rdma: {{sharedConfig: {file}}}")
    becomes(lambda: [len(kubelet.health(name) or ()) for name in ("rdma/hca_a", "x.io/hca_b")], [1000, 2])
    assert {name: verbs(each.allocate("1")) for name, each in kubelet.plugins.items()} == {
        "rdma/hca_a": [0],
        "x.io/hca_b": [1],
    }


def parse(*entries):
    return parse_shared_config("config.json", json.dumps({"configList": entries}, indent=1).encode())


ENTRY = {"resourceName": "a", "rdmaHcaMax": 1, "devices": ["ib0"]}


@pytest.mark.parametrize(
    ("entries", "error"),
    [
        ([], ":2: configList: lists no pool"),
        ([ENTRY, ENTRY], ":11: configList[1].resourceName: rdma/a is given twice"),
        ([ENTRY | {"resourceName": "a-b"}], ":4: configList[0].resourceName: 'a-b' is not a name"),
        ([ENTRY | {"rdmaHcaMax": -1}], ":5: configList[0].rdmaHcaMax: '-1' is not a whole number"),
        ([ENTRY | {"devices": []}], ":3: configList[0]: give either"),
        ([ENTRY | {"selectors": {"vendors": ["15b3"]}}], ":3: configList[0]: give either"),
        ([ENTRY | {"resourcePrefix": "kubernetes.io"}], "is not an extended resource name"),
        ([ENTRY | {"selector": {}}], "did you mean 'selectors'?"),
        ([ENTRY | {"selectors": {"ifName": ["ib0"]}}], "ifName: unknown key; did you mean 'ifNames'?"),
        ([ENTRY | {"resource_prefix": "x.io"}], "did you mean 'resourcePrefix'?"),
        ([ENTRY | dict.fromkeys(map(str, range(1001)))], "more than the limit of 1000 unknown keys"),
    ],
)
def test_a_bad_file_is_refused_with_its_line(entries, error):
    with pytest.raises(DocumentError, match=f"^config.json.*{re.escape(error)}"):
        parse(*entries)


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ('{\n// a comment\n"configList": []}', ":2: not valid JSON"),
        ('// mine\n{\n"configList": []}', ":1: not valid JSON: a // comment"),
        ("[" * 100_000, ":1: .*(deeper|depth)"),
    ],
    ids=["comment", "heading", "depth"],
)
def test_bad_syntax_is_explained_as_json(text, error):
    with pytest.raises(DocumentError, match=f"config.json{error}"):
        parse_shared_config("config.json", text.encode())


def test_an_extra_key_is_ignored_with_a_warning(caplog):
    extra = ENTRY | {"note": {"by": ["me"]}, "_devices": ["ib9"], "selectors": {"isRdma": True}}
    data = json.dumps({"periodicUpdateIntervall": 1, "configList": [extra]}).encode()
    assert parse_shared_config("config.json", data) == parse(ENTRY)
    places = [
        "periodicUpdateIntervall",
        *(f"configList[0].{key}" for key in ("note", "_devices", "selectors.isRdma")),
    ]
    assert caplog.messages == [f"config.json:1: {place}: unknown key, ignored" for place in places]


@pytest.mark.parametrize(
    "text",
    [
        '\t{"configList":\xa0[ # mine\r\t{"resourceName": "a", "rdmaHcaMax": "1",'
        ' "devices": ["ib0",],},\r]}\r\t# end',
        "{configList: [{ResourceName: 'a', rdmaHcaMax: 1, devices: ib0}]}",
        "configList:\n\t- resourceName: a\n\t\t\trdmaHcaMax: 1\n\t\t\tdevices: [ib0]",
    ],
)
def test_a_file_need_not_be_strict_json(text):
    assert parse_shared_config("config.json", text.encode()) == parse(ENTRY)


NAMES = st.text("abAB019_", max_size=6).map("n{}0".format)
INTERFACES = st.lists(
    st.sampled_from(["ib0", "ens1.100", "null", "010", "a:b", "#1", "é", "a\xa0b"]), min_size=1
)


@given(
    st.dictionaries(NAMES, st.tuples(st.integers(0, 10_000), INTERFACES), min_size=1, max_size=3),
    st.sampled_from([{}, {"indent": "\t"}, {"separators": (",", ":")}, {"indent": 0, "ensure_ascii": False}]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_any_spelling_of_the_json_gives_the_same_pools(pools, style, encoding):
    entries = [{"resourceName": name, "rdmaHcaMax": n, "devices": ifs} for name, (n, ifs) in pools.items()]
    assert parse_shared_config(
        "config.json", json.dumps({"configList": entries}, **style).encode(encoding)
    ) == tuple(
        SharedPool(f"rdma/{name}", n, Selectors(if_names=tuple(ifs))) for name, (n, ifs) in pools.items()
    )


@given(st.integers(0, 80), st.integers(0, 8), st.binary(max_size=6))
def test_a_damaged_file_is_read_or_refused_by_name(at, cut, junk):
    data = json.dumps({"configList": [ENTRY]}).encode()
    try:
        outcome = parse_shared_config("config.json", data[:at] + junk + data[at + cut :])[0].resource_name
    except DocumentError as error:
        outcome = str(error)
    assert outcome.startswith(("rdma/", "config.json:"))


@pytest.mark.parametrize("wanted", [False, True])
def test_ipoib_is_loaded_last_and_only_when_asked_for(host, tmp_path, wanted):
    host.add_nic(ready=False)
    host.install("ib_ipoib")
    (tmp_path / "config.yaml").write_text(f"rdma: {{ipoib: {wanted}}}")
    facts = (
        resolve({"host_root": str(host.root), "config": str(tmp_path / "config.yaml")}).observer().observe()
    )
    assert [module.name for module in facts.vendors[0].modules][4:] == ["rdma_ucm", *["ib_ipoib"] * wanted]


def test_probe_shows_port_guids_and_pkeys_of_infiniband_only(nics):
    for address, device in ((IB, "mlx5_0"), (ETHERNET, "mlx5_1")):
        port = f"/sys/bus/pci/devices/{address}/infiniband/{device}/ports/1"
        nics.write(f"{port}/gids/0", "fe80:0000:0000:0000:0c42:a103:0016:054c")
        for index, key in {0: "0xffff", 1: "0x0000", 2: "0x8005", 3: "0x8000", 10: "0x0007"}.items():
            nics.write(f"{port}/pkeys/{index}", key)
    ports = [each["ports"][0] for each in report("probe", "--host-root", nics.root)["devices"][:2]]
    assert [(port["guid"], port["pkeys"]) for port in ports] == [
        ("0x0c42a1030016054c", ["0xffff", "0x8005", "0x0007"]),
        (None, []),
    ]
    assert re.search(
        r"mlx5_0/1 .* 0x0c42a1030016054c +0xffff", accelnode("probe", "--host-root", nics.root).stdout
    )


@pytest.mark.parametrize("name", ["ipoib", "macvlan", "sriov"])
def test_each_examples_pod_asks_for_what_its_configuration_serves(nics, name):
    text = (EXAMPLES / f"network-{name}.yaml").read_text()
    network, pod = yaml.safe_load_all(text)
    config = "\n".join(re.findall(r"(?m)^#   (.*)", text))
    (resource,) = pod["spec"]["containers"][0]["resources"]["limits"]
    assert usable(served(nics, config))[resource]
    assert pod["metadata"]["annotations"]["k8s.v1.cni.cncf.io/networks"] == network["metadata"]["name"]
    assert json.loads(network["spec"]["config"])["type"] == name
    named = network["metadata"].get("annotations", {}).get("k8s.v1.cni.cncf.io/resourceName")
    assert named == (resource if name == "sriov" else None)


def test_with_selectors_an_unknown_key_is_not_taken_for_a_misspelt_devices():
    entry = {"resourceName": "a", "rdmaHcaMax": 1, "selectors": {"ifNames": ["ib0"]}, "services": "x"}
    assert parse(entry) == parse(ENTRY)


@pytest.mark.parametrize(
    ("written", "read"), [("a😀", "a😀"), ("a\ud83d", "a\ufffd"), ("\\ud83d", "\\ud83d"), ("\\😀", "\\😀")]
)
def test_escaped_surrogates_are_valid_json(written, read):
    [pool] = parse(ENTRY | {"devices": [written], "comment": written})
    assert pool.selectors.if_names == (read,)


SOFT = "rdma: {pools: [{resourceName: rdma/soft, replicas: 2, selectors: {rdmaDevices: [%s]}}]}"


@pytest.mark.parametrize(
    ("names", "with_nics", "expected"),
    [
        ("rxe0", False, [9]),
        ("rxe0", True, [9]),
        ("rxe0, mlx5_1", True, [1, 9]),
        ("mlx5_2", True, [2]),
        ("rxe1", False, None),
    ],
)
def test_a_pool_names_an_rdma_device_that_has_no_pci_function(request, host, names, with_nics, expected):
    if with_nics:
        request.getfixturevalue("nics")
    soft_roce(host)
    config, root = SOFT % names, HostRoot.open(host.root)
    facts = Observer(root, PROFILES, {}, rdma_names=parse_config(config).rdma.device_names).observe()
    state = served(host, config, facts=facts, registered=frozenset({"rdma/soft"}))
    assert usable(state) == ({"rdma/soft": ["0", "1"]} if expected else {})
    if expected:
        given = answer(state, "rdma/soft", "0")
        assert (
            verbs(given),
            [each.host_path for each in given.devices].count("/dev/infiniband/rdma_cm"),
        ) == (expected, 1)
        assert state.condition.done
