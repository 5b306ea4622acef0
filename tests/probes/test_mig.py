"""MIG devices and vGPUs, as NVML's binding reads them from a library with its ABI."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from probes.readings import MIB
from probes.vendors.nvidia.mig_names import device_name, profile_name
from probes.vendors.nvidia.nvml_vgpu import host_driver

CARD = "0002:03:00.0"
LISTED = (
    "gi1/ci0,3g.40gb,MIG-1ab00000-0001-4000-8000-000000000203 "
    "gi3/ci0,1g.10gb+me,MIG-1ab00000-0003-4000-8000-000000000203"
)


@pytest.mark.parametrize(
    ("words", "partitions", "memory"),
    [
        ("", "whole", None),
        ("no-mig", None, None),
        ("mig", LISTED, "40448"),
        ("mig Name=999", LISTED, "40448"),
        ("mig-denied", LISTED, "40448"),
        ("mig Attributes=3", LISTED, None),
        ("mig-unsure", None, None),
        ("mig Attributes=999", None, None),
        ("mig GpuInstanceProfileInfo=999", None, None),
    ],
)
def test_a_card_is_whole_or_lists_all_its_devices_or_says_nothing(nvml, words, partitions, memory):
    traits = nvml.traits(CARD, words)
    assert (traits.get("partitions"), traits.get("partition.3g.40gb.memory")) == (partitions, memory)


@pytest.mark.parametrize(
    ("profile", "slices", "mebibytes", "card", "name"),
    [
        (0, (1, 1), 4864, 40960, "1g.5gb"),
        (7, (1, 1), 4864, 40960, "1g.5gb+me"),
        (9, (1, 1), 9856, 40960, "1g.10gb"),
        (2, (3, 1), 19968, 40960, "1c.3g.20gb"),
        (4, (7, 7), 81152, 81559, "7g.80gb"),
        (0, (1, 1), 11008, 95830, "1g.12gb"),
        (2, (3, 3), 71424, 143771, "3g.71gb"),  # half of 141, rounded up
        (10, (1, 1), 24192, 97887, "1g.24gb+gfx"),
        (14, (2, 2), 48512, 97887, "2g.48gb-me"),
        (16, (2, 2), 48512, 97887, "2g.48gb+me.all"),
    ],
)
def test_a_profile_is_named_for_its_share_of_the_card(profile, slices, mebibytes, card, name):
    assert device_name(profile_name(profile, slices[0], mebibytes * MIB, card * MIB), slices[1]) == name


def configuration_space(records):
    """PCI configuration space with an MSI capability, then the hypervisor's vendor-specific one."""
    config = bytearray(0xB0)
    config[0x06], config[0x34], config[0x68:0x6A] = 0x10, 0x68, b"\x05\xb0"
    return bytes(config + bytes([0x09, 0, 5 + len(records)]) + b"VF" + records).ljust(256, b"\0")


def test_a_guest_learns_the_hosts_driver_from_the_configuration_space(nvml):
    config = configuration_space(b"\x01\x03x" + b"\x00\x16" + b"550.90.05\0" + b"r552_52\0\0\0")
    (nvml.pci_devices / CARD).mkdir(parents=True)
    (nvml.pci_devices / CARD / "config").write_bytes(config)
    traits = nvml.traits(CARD, "vgpu")
    assert (traits["vgpuHostVersion"], traits["vgpuHostBranch"]) == ("550.90.05", "r552_52")
    assert "vgpuHostVersion" not in nvml.traits(CARD)
    assert host_driver(config[:64]) == host_driver(config.replace(b"VF", b"xx")) == ("", "")


@given(st.binary(max_size=256) | st.binary(min_size=22, max_size=70).map(configuration_space))
def test_any_configuration_space_can_be_read(config):
    assert all(len(text) <= 10 for text in host_driver(config))
