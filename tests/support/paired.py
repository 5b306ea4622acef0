"""A healthy host with one GPU and one NIC under a switch, and ways to break it."""

import struct

from agent.snapshot.sample import RELEASE

PORT, SWITCH, TO_GPU, TO_NIC = "0000:00:01.0", "0000:01:00.0", "0000:02:00.0", "0000:02:01.0"
GPU, NIC = "0000:03:00.0", "0000:04:00.0"
UPDATES = f"/lib/modules/{RELEASE}/updates"


def build(host):
    for bridge, above in ((PORT, []), (SWITCH, [PORT]), (TO_GPU, [PORT, SWITCH]), (TO_NIC, [PORT, SWITCH])):
        host.function(bridge, "1000:c030", "060400", above=above)
        acs(host, bridge, 0)
    host.add_gpu(GPU, above=[PORT, SWITCH, TO_GPU])
    host.add_nic(NIC, above=[PORT, SWITCH, TO_NIC])
    host.install("nvidia_peermem", needs=("nvidia", "ib_uverbs"))
    host.load("nvidia_peermem")
    host.write("/sys/kernel/mm/memory_peers/nv_mem/version", "1.0")
    host.write("/sys/module/nvidia/version", "550.54.15")
    for address in (PORT, SWITCH, TO_GPU, TO_NIC, GPU, NIC):
        link(host, address, "current", 32)
        link(host, address, "max", 32)
    return host


def sysfs(address, name):
    return f"/sys/bus/pci/devices/{address}/{name}"


def put(host, path, data):
    host.write(path)
    (host.root / path.lstrip("/")).write_bytes(data)


def acs(host, address, control, size=4096):
    space = bytearray(4096)
    # A Device Serial Number capability comes before ACS.
    struct.pack_into("<IQ", space, 0x100, 0x14010003, 0x1122334455667788)
    struct.pack_into("<IHH", space, 0x140, 0x0001000D, 0x1F, control)
    put(host, sysfs(address, "config"), space[:size])


def link(host, address, kind, speed, width=16):
    host.write(sysfs(address, f"{kind}_link_speed"), f"{speed}.0 GT/s PCIe")
    host.write(sysfs(address, f"{kind}_link_width"), str(width))
