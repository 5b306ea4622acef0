import os
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probes import slow_reads
from probes.kernel import parse_majors, parse_modules
from probes.pci import PciAddress
from probes.root import HostRoot
from tests.support.host import uuid_of


def roles(host):
    return {str(device.address): device.role for device in host.observe().devices}


def test_a_hygon_cpu_is_not_a_card(host):
    host.function("0000:00:00.0", "1d94:1480", "060000")
    host.function("0000:00:01.1", "1d94:1483", "060400")
    host.function("0000:05:00.0", "1d94:1458", "020000")
    assert roles(host) == {}
    host.function("0000:37:00.0", "1d94:55b7", "038000")
    host.function("0000:3a:00.0", "1d94:9999", "0b4000")
    assert [device.model for device in host.observe().devices] == ["Z100L", None]


@pytest.mark.parametrize(
    "text", ["0000:07:00.0", "00000000:07:00.0", "0:07:00.0", "07:00.0", "0000:07:00", " 07:00.0 "]
)
def test_every_spelling_of_an_address_is_the_same(text):
    assert PciAddress.parse(text) == PciAddress(0, 7, 0, 0)


@given(st.builds(PciAddress, *(st.integers(0, top) for top in (2**32 - 1, 255, 31, 7))))
def test_addresses_round_trip(address):
    assert PciAddress.parse(str(address).upper()) == address


@given(st.text(st.sampled_from("09af:.- \n\t,Live[]²x")))
def test_kernel_text_never_raises(text):
    address = PciAddress.parse(text)
    assert address is None or PciAddress.parse(str(address)) == address
    assert all("-" not in name for name in parse_modules(text))
    assert all(major >= 0 for major in parse_majors(text).values())


def test_odd_entries_do_not_end_the_scan(host):
    host.add_gpu("10001:80:05.0")
    host.write(host.function("0000:01:00.0", "10de:20b0", "030200") + "/class", "garbage")
    host.link("/sys/bus/pci/devices/0000:02:00.0", "/sys/bus/pci/devices/0000:02:00.0")
    host.link("/sys/bus/pci/devices/0000:03:00.0", "/sys/devices/gone")
    host.write("/sys/bus/pci/devices/not-an-address/vendor", "0x10de")
    path = host.function("0000:04:00.0", "10de:20b0", "030200")
    host.remove(f"{path}/vendor")
    os.mkfifo(host.root / path.lstrip("/") / "vendor")
    assert roles(host) == {"10001:80:05.0": "accelerator"}
    assert len(host.observe().unreadable) == 5


def test_a_whole_slot_is_fabric_management_if_one_function_says_so(host):
    host.add_nic("0000:05:00.0", 0)
    host.add_nic("0000:05:00.1", 1, vpd="PN 123 SMDL=SW_MNG")
    host.add_nic("0000:06:00.0", 2, vpd="PN 123")
    assert list(roles(host).values()) == ["fabric-management", "fabric-management", "nic"]


def test_a_stuck_read_is_started_once_and_its_late_answer_is_kept(monkeypatch):
    monkeypatch.setattr(slow_reads, "DEADLINE", 0.01)
    release, calls, slow = threading.Event(), [], slow_reads.SlowReads(remember=True)
    reads = {"vpd": lambda: calls.append(1) or release.wait()}
    assert slow.gather(reads, bool) == slow.gather(reads, bool) == {}
    release.set()
    while not slow.gather(reads, bool):
        pass
    assert (slow.gather(reads, bool), calls) == ({"vpd": True}, [1])


def test_the_minor_comes_from_the_driver_and_not_from_the_order(host):
    host.add_gpu("0000:0f:00.0", minor=2)
    host.add_gpu("0000:51:00.0", minor=0)
    first, second = host.observe().devices
    assert (first.nodes[0].path, first.identity.uuid) == ("/dev/nvidia2", uuid_of(2))
    assert second.nodes[0].path == "/dev/nvidia0"


def test_passthrough_virtual_functions_and_side_functions(host):
    physical = host.add_gpu("0000:0f:00.0")
    host.function("0000:0f:00.1", "10de:1aef", "040300")
    host.function("0000:0f:00.2", "10de:1ad6", "0c0330")
    host.link(host.function("0000:0f:00.4", "10de:20b0", "030200") + "/physfn", physical)
    host.function("0000:47:00.0", "10de:20b0", "030200", driver="vfio-pci")
    host.function("0000:48:00.0", "10de:20b0", "030200", driver_override="vfio-pci")
    devices = host.observe().devices
    assert [(d.managed, d.reserved) for d in devices] == [
        (True, False),
        (False, False),
        (False, True),
        (False, True),
    ]
    assert str(devices[1].function.physical_function) == "0000:0f:00.0"


def test_rdma_nodes_are_also_found_through_their_class(host):
    host.remove(f"{host.add_nic()}/infiniband_verbs")
    for name, device in (("uverbs0", "efa_0"), ("uverbs7", "mlx5_0")):
        host.write(f"/sys/class/infiniband_verbs/{name}/ibdev", device)
    assert [node.path for node in host.observe().devices[0].nodes if node.required] == [
        "/dev/infiniband/uverbs7"
    ]


def test_symlinks_resolve_inside_the_root(host, tmp_path):
    (tmp_path / "secret").write_text("outside")
    host.write("/secret", "inside")
    (host.root / "absolute").symlink_to("/secret")
    (host.root / "relative").symlink_to("../../../secret")
    root = HostRoot.open(host.root)
    assert [root.text(path) for path in ("/absolute", "/relative", "/../secret")] == ["inside"] * 3


def test_a_live_root_reads_sysfs_through_its_links_and_cannot_be_left_from_there(host, tmp_path):
    (tmp_path / "secret").write_text("outside")
    host.write("/secret", "inside")
    host.add_gpu("0000:0f:00.0")
    bus = HostRoot(str(host.root), live=True).at("/sys/bus/pci/devices")
    assert [bus.text(path) for path in ("0000:0f:00.0/vendor", "0000:0f:00.0", "a\0")] == [
        "0x10de",
        None,
        None,
    ]
    assert [bus.text(path) for path in ("/secret", "../../../../../secret")] == ["inside"] * 2


def test_a_snapshot_cannot_pose_as_live_by_linking_to_sysfs(tmp_path):
    (tmp_path / "sys").symlink_to("/sys")
    assert not HostRoot.open(tmp_path).live


@pytest.mark.parametrize(
    ("banner", "version"),
    [
        ("NVIDIA UNIX x86_64 Kernel Module  580.82.07  Tue Mar  5 22:23:56 UTC 2024", "580.82.07"),
        ("NVIDIA UNIX Open Kernel Module for x86_64  565.77  Release Build  (user@host)", "565.77"),
    ],
)
def test_nvidia_versions(host, banner, version):
    host.add_gpu()
    host.write("/proc/driver/nvidia/version", f"NVRM version: {banner}\nGCC version:  gcc version 12.3.0")
    assert host.observe().vendors[0].driver.version == version
