"""Public captures of real hosts, turned into snapshots. ACCELNODE_CAPTURES names their directory."""

import os
import re
import struct
import tarfile
from pathlib import Path
from xml.etree import ElementTree

import pytest

from agent.snapshot.sample import SnapshotWriter

_LSPCI_VENDORS = {"NVIDIA Corporation": "10de", "Mellanox Technologies": "15b3"}
_LSPCI_DEVICES = {"[ConnectX-7]": "1021", "[ConnectX-6 Dx]": "101d"}
_LSPCI_CLASSES = {
    "3D controller": "0302",
    "Ethernet controller": "0200",
    "Bridge": "0680",
    "PCI bridge": "0604",
}
_LSPCI_PORTS = {"Root Port": 4, "Upstream Port": 5, "Downstream Port": 6}
_ACS_BITS = ("SrcValid", "TransBlk", "ReqRedir", "CmpltRedir", "UpstreamFwd", "EgressCtrl", "DirectTrans")


def capture(name):
    path = Path(os.environ.get("ACCELNODE_CAPTURES", "/nonexistent")) / name
    if not path.exists():
        pytest.skip(f"ACCELNODE_CAPTURES does not name a directory with {name}")
    return path


def snapshot_of(name, root):
    path = capture(name)
    if ".tar." in name:
        with tarfile.open(path) as archive:
            archive.extractall(root, filter="data")
        return root if (root / "sys").exists() else next(root.iterdir())
    convert = {"udev": _from_udev, "lspci": _from_lspci, "hwloc": _from_hwloc}[name.partition("-")[0]]
    convert(SnapshotWriter(root), path.read_text())
    return root


def _from_udev(host, text):
    for record in text.split("\n\n"):
        fields = dict(re.findall(r"(?m)^E: (\w+)=(.*)", record))
        if fields.get("SUBSYSTEM") == "pci":
            *above, address = fields["DEVPATH"].split("/")[3:]
            ids, class_code = fields["PCI_ID"].lower(), fields["PCI_CLASS"].lower().zfill(6)
            host.function(address, ids, class_code, driver=fields.get("DRIVER"), above=above)
        elif fields.get("SUBSYSTEM", "").startswith("infiniband"):
            host.write(f"/sys{fields['DEVPATH']}/uevent")
            if "DEVNAME" in fields:
                host.write(fields["DEVNAME"])


def _from_lspci(host, text):
    parents = {}  # secondary bus -> the chain of bridges down to it
    for record in re.split(r"\n(?=(?:[0-9a-f]{4}:)?[0-9a-f]{2}:[0-9a-f]{2}\.\d )", text):
        address, _, title = record.partition("\n")[0].partition(" ")
        address = address if address.count(":") == 2 else f"0000:{address}"
        above = parents.get(address[:7], [])
        if secondary := re.search(r"secondary=(\w+)", record):
            parents[f"{address[:4]}:{secondary[1]}"] = [*above, address]
        dump = bytes.fromhex("".join(re.findall(r"(?m)^[0-9a-f]{2,3}: (.*)", record)))
        driver = re.search(r"Kernel driver in use: (\S+)", record)
        attributes = dict(re.findall(r"(NUMA node): (\d+)", record))
        attributes = {"numa_node": attributes["NUMA node"]} if attributes else {}
        for label, prefix in (("LnkCap", "max"), ("LnkSta", "current")):
            if link := re.search(rf"{label}:.*?Speed ([\d.]+)GT/s.*?Width x(\d+)", record):
                attributes |= {
                    f"{prefix}_link_speed": f"{float(link[1])} GT/s PCIe",
                    f"{prefix}_link_width": link[2],
                }
        path = host.function(
            address, *_identify(title, dump), driver=driver and driver[1], above=above, **attributes
        )
        if config := dump or _config_space(record):
            (host.root / path.lstrip("/") / "config").write_bytes(config)


def _identify(title, dump):
    if dump:
        vendor, device, _, class_code = struct.unpack_from("<HHII", dump)
        return f"{vendor:04x}:{device:04x}", f"{class_code >> 8:06x}"
    if numeric := re.search(r"\[(\w{4})\]: .*\[(\w{4}:\w{4})\]", title):
        return numeric[2], f"{numeric[1]}00"
    # Plain lspci prints names, not ids. Other vendors' ids do not matter to the tests.
    vendor = next((code for name, code in _LSPCI_VENDORS.items() if name in title), "ffff")
    number = re.search(r"Device (\w{4})", title)
    device = (
        number[1]
        if number
        else next((code for name, code in _LSPCI_DEVICES.items() if name in title), "ffff")
    )
    return f"{vendor}:{device}", _LSPCI_CLASSES.get(title.partition(":")[0], "ff00") + "00"


def _config_space(record):
    """Configuration space with the PCI Express and ACS capabilities, rebuilt from lspci's text."""
    express = re.search(r"Express \(v\d\) (.*)", record)
    if not express:
        return None
    space = bytearray(4096)
    space[0x06], space[0x34] = 0x10, 0x40
    port = next((code for name, code in _LSPCI_PORTS.items() if express[1].startswith(name)), 0)
    struct.pack_into("<BBH", space, 0x40, 0x10, 0, 2 | port << 4)
    if control := re.search(r"ACSCtl:(.*)", record):
        bits = sum(1 << index for index, name in enumerate(_ACS_BITS) if f"{name}+" in control[1])
        struct.pack_into("<IHH", space, 0x100, 0x0001000D, 0x7F, bits)
    return bytes(space)


def _from_hwloc(host, text):
    def visit(element, above, numa_node, path):
        for child in element.findall("object"):
            if child.get("type") == "NUMANode":
                numa_node = child.get("os_index")
        if address := element.get("pci_busid"):
            class_code, ids = re.match(r"(\w{4}) \[(\w{4}:\w{4})\]", element.get("pci_type")).groups()
            path = host.function(address, ids, f"{class_code}00", above=above, numa_node=numa_node)
            above = [*above, address]
        if element.get("osdev_type") == "3":
            host.write(f"{path}/infiniband/{element.get('name')}/uevent")
        for child in element.findall("object"):
            visit(child, above, numa_node, path)

    visit(ElementTree.fromstring(text), [], -1, None)
