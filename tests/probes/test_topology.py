import contextlib
import itertools
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probes.document import DocumentError
from probes.nccl_topology import parse_topology
from probes.pci import PciAddress
from probes.pcie import redirects
from probes.rdma import read_ports
from probes.root import HostRoot
from probes.topology import assign
from tests.support.agent import accelnode, report
from tests.support.captures import capture, snapshot_of


def pairs(found, part=slice(5, 7)):
    return {pair["accelerator"][part]: f"{pair['nic'][part]} {pair['distance']}" for pair in found["pairs"]}


@pytest.mark.parametrize(
    ("name", "expected", "distance"),
    [
        ("udev-dgx-a100.txt", "0f0c 0712 4e4b 4754 908d 8794 bdba b7cc", "PXB"),
        ("lspci-vvv-dell-8xh100.txt", "191a 3b3c 4c4d 5d5e 9b9c bbbc cbcc dbdc", "PIX"),
        ("hwloc-lenovo-4gpu-connectx7.xml", "0603 1613 9693 e6e3", "PXB"),
    ],
)
def test_pairs_on_real_hosts_and_a_report_that_fits(tmp_path, name, expected, distance):
    root = snapshot_of(name, tmp_path)
    found = report("topo", "--host-root", root)
    assert pairs(found) == {word[:2]: f"{word[2:]} {distance}" for word in expected.split()}
    assert not found["hidden"]
    assert max(map(len, accelnode("topo", "--host-root", root).stdout.splitlines())) <= 100


def test_azure_hides_its_switches_until_its_file_is_given(tmp_path):
    root = snapshot_of("lspci-nn-azure-8xa100.txt", tmp_path)
    assert "--topology-file" in accelnode("topo", "--host-root", root).stdout
    found = report("topo", "--host-root", root, "--topology-file", capture("nccl-azure-ndv4.xml"))
    gpus, nics = [f"000{digit}" for digit in "1234bcde"], [f"010{n} PIX" for n in range(1, 9)]
    assert (pairs(found, slice(4)), found["hidden"]) == (dict(zip(gpus, nics, strict=True)), False)
    assert found["distances"]["0001:00:00.0"]["0003:00:00.0"] == "SYS"


def test_all_five_distances(host):
    port, switch = "0000:00:01.0", "0000:01:00.0"
    host.add_gpu("0000:03:00.0", above=[port, switch, "0000:02:00.0"], numa_node=0)
    for number, (address, above, numa_node) in enumerate(
        [
            ("0000:04:00.0", [port, switch, "0000:02:01.0"], 0),
            ("0000:07:00.0", [port, switch, "0000:02:02.0", "0000:05:00.0", "0000:06:00.0"], 0),
            ("0000:08:00.0", ["0000:00:02.0"], 0),
            ("0000:41:00.0", ["0000:40:01.0"], 0),
            ("0000:81:00.0", ["0000:80:01.0"], 1),
        ]
    ):
        host.add_nic(address, number, above=above, numa_node=numa_node)
    distances = report("topo", "--host-root", host.root)["distances"]["0000:03:00.0"]
    assert list(distances.values()) == ["PIX", "PXB", "PHB", "NODE", "SYS"]


def test_a_tie_goes_to_the_faster_link_and_never_to_a_management_port(host):
    host.add_gpu("0000:03:00.0", above=["0000:00:01.0"])
    for number, speed, vpd in ((0, 16, ""), (1, 32, ""), (2, 64, "SW_MNG")):
        link = {"current_link_speed": f"{speed}.0 GT/s PCIe", "current_link_width": 16}
        host.add_nic(f"0000:1{number}:00.0", number, above=[f"0000:00:1{number}.0"], vpd=vpd, **link)
    assert pairs(report("topo", "--host-root", host.root)) == {"03": "11 PHB"}


COST = st.tuples(st.integers(0, 2), st.integers(0, 1), st.just(0), st.integers(-2, 0))


@given(st.integers(1, 4).flatmap(lambda nics: st.lists(st.tuples(*[COST] * nics), min_size=1, max_size=5)))
def test_the_assignment_is_as_good_as_the_best_of_all(costs):
    def total(chosen):
        sums = [
            sum(column)
            for column in zip(*(row[nic] for row, nic in zip(costs, chosen, strict=True)), strict=True)
        ]
        sums[2] = sum(users * (users - 1) // 2 for users in Counter(chosen).values())
        return sums

    every = itertools.product(range(len(costs[0])), repeat=len(costs))
    assert total(assign(tuple(costs))) == min(map(total, every))


@given(st.binary(min_size=8, max_size=64))
def test_any_capability_list_ends(start):
    assert redirects(bytes(256) + (start * 512)[:3840]) in (True, False)
    assert redirects(start) is None


def test_real_rdma_ports():
    ports = read_ports(HostRoot.open(capture("sys-class-infiniband-h100")))
    assert Counter((port.up, port.physical_state, port.link_layer) for port in ports) == {
        (True, "LinkUp", "InfiniBand"): 8,
        (True, "LinkUp", "Ethernet"): 1,
    }


XML = """<system>
<cpu numaid="1">
<pci busid="ffff:ff:01.0">
<pci busid="000b:00:00.0"/>
</pci></cpu></system>"""


@pytest.mark.parametrize(
    "data", [XML.encode("utf-8-sig"), XML.upper().encode("utf-16"), XML.replace("\n", " \r\n").encode()]
)
def test_a_topology_file_as_people_save_it(data):
    place = parse_topology("t.xml", data)[PciAddress(11, 0, 0, 0)]
    assert (place.numa_node, place.switches) == (1, ("ffff:ff:01.0",))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (XML.replace("000b:00:00.0", "gpu"), "t.xml:4: <pci> must"),
        (XML.replace("000b:00:00.0", "ffff:ff:01.0"), "t.xml:4: ffff:ff:01.0 is in two places"),
        (XML[:-3], "t.xml:5: not valid XML"),
        ('<!DOCTYPE a [<!ENTITY b "c">]><a/>', "DOCTYPE"),
        ("<a>" * 99, "nested deeper"),
        (" " * 2**21, "larger than"),
        ("<topology/>", "is it an NCCL topology file?"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_topology_file_gives_its_line(text, message):
    with pytest.raises(DocumentError, match=message):
        parse_topology("t.xml", text.encode())


@given(st.lists(st.sampled_from([*XML.replace("><", ">\n<").split("\n"), "<", "&"])))
def test_any_xml_is_a_topology_or_a_clear_error(parts):
    with contextlib.suppress(DocumentError):
        assert parse_topology("t.xml", "".join(parts).encode())
