"""`accelnode probe` on public captures. The expected answers were worked out from the files themselves."""

import re
from collections import Counter

import pytest

from probes.kernel import parse_modules
from tests.support.agent import accelnode, report
from tests.support.captures import capture, snapshot_of

NEC = "sysfs-nec-8ve-connectx4.tar.bz2"


@pytest.fixture
def probe(tmp_path):
    def probe(name, *options):
        return report("probe", "--host-root", snapshot_of(name, tmp_path / "root"), *options)["devices"]

    return probe


def census(devices):
    return Counter((d["role"], f"{d['vendorId']}:{d['deviceId']}", d["driver"]) for d in devices)


def buses(devices, role, value="address"):
    return {d["address"][5:].removesuffix(":00.0"): d[value] for d in devices if d["role"] == role}


def test_nec_accelerators_share_a_class_with_hygon_and_are_not_hygon(probe):
    devices = probe(NEC)
    assert census(devices) == {("nic", "15b3:1013", "mlx5_core"): 2}
    assert buses(devices, "nic", "numaNode") == {"1a": 0, "3e": 0}


def test_the_manuals_profile_adds_nec_as_a_vendor(probe, tmp_path, request):
    manual = (request.config.rootpath / "docs/profiles.md").read_text()
    (tmp_path / "vendors.d").mkdir()
    (tmp_path / "vendors.d/nec.yaml").write_text(
        re.search(r"(?s)```yaml\n(# /etc/\S*nec.yaml.*?)```", manual)[1]
    )
    (tmp_path / "config.yaml").touch()
    devices = [d for d in probe(NEC, "--config", tmp_path / "config.yaml") if d["vendor"] == "nec"]
    assert census(devices) == {("accelerator", "1bcf:001c", "ve_drv"): 8}
    assert list(buses(devices, "accelerator")) == ["1b", "1c", "1d", "1e", "3d", "3f", "40", "41"]
    (root,) = (tmp_path / "root").iterdir()
    assert (
        report("labels", "--host-root", root, "--config", tmp_path / "config.yaml")["accelnode.io/nec.count"]
        == "8"
    )


def test_five_digit_domains_are_read(tmp_path):
    root = snapshot_of("sysfs-32bit-domain.tar.bz2", tmp_path)
    assert report("probe", "--host-root", root) == {"devices": [], "unreadable": []}


def test_entries_without_a_vendor_are_reported_and_not_guessed(tmp_path):
    root = snapshot_of("sysfs-power-gpu-stripped.tar.bz2", tmp_path)
    found = report("probe", "--host-root", root)
    assert (found["devices"], len(found["unreadable"])) == ([], 6)
    assert accelnode("probe", "--host-root", root).returncode == 0


def test_a_gpu_passed_through_to_a_vm_is_ordinary(probe):
    (gpu,) = probe("sysfs-vm-p100.tar.gz")
    assert census([gpu]) == {("accelerator", "10de:15f8", "nvidia"): 1}
    assert (gpu["address"], gpu["numaNode"], gpu["reserved"]) == ("0000:06:00.0", None, False)


def test_dgx_a100(probe):
    devices = probe("udev-dgx-a100.txt")
    assert census(devices) == {
        ("accelerator", "10de:20b0", None): 8,
        ("switch", "10de:1af1", None): 6,
        ("nic", "15b3:101b", "mlx5_core"): 10,
    }
    nics = ["0c", "12", "4b", "54", "8d", "94", "ba", "cc", "e1", "e1:00.1"]
    assert buses(devices, "nic", "rdmaDevices") == {bus: [f"mlx5_{index}"] for index, bus in enumerate(nics)}
    assert "/dev/infiniband/uverbs3" in buses(devices, "nic", "deviceNodes")["54"]


def test_dell_h100(probe):
    devices = probe("lspci-vvv-dell-8xh100.txt")
    assert census(devices) == {
        ("accelerator", "10de:2330", "nvidia"): 8,
        ("switch", "10de:22a3", "nvidia-nvswitch"): 4,
        ("nic", "15b3:1021", "mlx5_core"): 8,
        ("nic", "15b3:101d", "mlx5_core"): 4,
    }
    nodes = {"19": 0, "3b": 0, "4c": 0, "5d": 0, "9b": 1, "bb": 1, "cb": 1, "db": 1}
    assert buses(devices, "accelerator", "numaNode") == nodes


def test_azure_keeps_domains_apart_and_its_vfs_are_ordinary_nics(probe):
    devices = probe("lspci-nn-azure-8xa100.txt")
    assert census(devices) == {
        ("accelerator", "10de:20b2", None): 8,
        ("switch", "10de:1af1", None): 6,
        ("nic", "15b3:101c", None): 8,
        ("nic", "15b3:1016", None): 1,
    }
    assert len({device["address"] for device in devices}) == 23
    assert {device["physicalFunction"] for device in devices} == {None}


def test_connectx3_gets_the_mlx4_chain(probe, tmp_path):
    assert census(probe("lspci-hex-acs-connectx3.txt")) == {("nic", "15b3:1007", None): 1}
    modules = report("load", "--dry-run", "--host-root", tmp_path / "root")["modules"]
    assert [module["name"] for module in modules] == [
        "mlx4_core",
        "mlx4_ib",
        "ib_uverbs",
        "ib_umad",
        "rdma_ucm",
    ]


def test_lenovo_has_twenty_mellanox_bridges_that_are_not_nics(probe):
    devices = probe("hwloc-lenovo-4gpu-connectx7.xml")
    assert census(devices) == {
        ("accelerator", "10de:2335", None): 4,
        ("nic", "15b3:1021", None): 4,
        ("nic", "15b3:101f", None): 2,
    }
    assert buses(devices, "accelerator", "numaNode") == {"06": 1, "16": 2, "96": 6, "e6": 7}
    assert buses(devices, "nic", "rdmaDevices")["93"] == ["mlx5_4"]


def test_a_real_module_list():
    modules = parse_modules(capture("proc-modules-ubuntu-5.4.txt").read_text())
    assert len(modules) == 99
    assert all(module.live and set(module.users) <= modules.keys() for module in modules.values())
