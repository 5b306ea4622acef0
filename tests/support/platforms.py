"""Made-up parts of hosts that are not x86 servers with data-centre GPUs."""

import struct

from tests.support.paired import acs, put, sysfs

PROMPT = "labels: {graceSeconds: 0}\n"
ARM = "processor\t: 0\nBogoMIPS\t: 2000.00\nCPU implementer\t: 0x41\nCPU architecture: 8"
POWER = "processor\t: 0\ncpu\t\t: POWER9, altivec supported"
VMBUS = "/sys/devices/LNXSYSTM:00/LNXSYBUS:00/ACPI0004:00/VMBUS:00"


def alarms(state):
    return [f"{each.severity} {each.code}" for each in state.findings if each.severity != "info"]


def roles(state):
    return [device.role for device in state.facts.devices]


def gpu(host, address, minor, device_id, model, class_code="030200", driver="nvidia", **attributes):
    """Adds an NVIDIA GPU. `model=None` is a card that the driver has not named."""
    path = host.add_gpu(address, minor, model=model or "Unknown", **attributes)
    host.write(f"{path}/device", f"0x{device_id}")
    host.write(f"{path}/class", f"0x{class_code}")
    if driver != "nvidia":
        host.remove(f"{path}/driver")
        host.remove(f"/proc/driver/nvidia/gpus/{address}")
        if driver:
            host.link(f"{path}/driver", f"/sys/bus/pci/drivers/{driver}")
    return path


def bridges(host, chain, control=0):
    for depth, address in enumerate(chain):
        if not (host.root / sysfs(address, "config").lstrip("/")).exists():
            host.function(address, "1000:c030", "060400", above=chain[:depth])
            acs(host, address, control)
    return chain


def iommu_group(host, path, number, kind="DMA-FQ"):
    host.write(f"/sys/kernel/iommu_groups/{number}/type", kind)
    host.link(f"{path}/iommu_group", f"/sys/kernel/iommu_groups/{number}")


def ats(host, address, *, enabled=True):
    space = bytearray(4096)
    struct.pack_into("<IHH", space, 0x100, 0x0001000F, 0, enabled << 15)
    put(host, sysfs(address, "config"), space)


def in_vm(host):
    host.write("/proc/cpuinfo", "processor\t: 0\nflags\t\t: fpu sse2 hypervisor")


def inbox_stack(host, *, open_module=True):
    """The distribution's RDMA stack, which has no peer-memory API."""
    host.peer_api(False)
    host.loaded.pop("nvidia_peermem", None)
    host.load()
    host.nvidia_version("550.54.15", open_module=open_module)


def other_nic(host, address, name, driver, state="4: ACTIVE", **attributes):
    path = host.function(address, "1ded:107f", "020000", driver=driver, **attributes)
    host.write(f"{path}/infiniband/{name}/ports/1/state", state)
    host.link(f"/sys/class/infiniband/{name}", f"{path}/infiniband/{name}")
    return path


def ethernet_vf(host, address="0000:00:05.0", device_id="101a", number=0, interface="ens5", **attributes):
    path = host.add_nic(address, number, **attributes)
    host.write(f"{path}/device", f"0x{device_id}")
    host.write(f"{path}/class", "0x020000")
    host.write(f"{path}/net/{interface}/operstate", "up")
    return path


def enslave(host, path, driver, interface="ens5"):
    """Enslaves the function's interface to one of a paravirtual driver."""
    host.link("/sys/devices/paravirtual/driver", f"/sys/bus/any/drivers/{driver}")
    host.link("/sys/devices/paravirtual/net/eth0/device", "/sys/devices/paravirtual")
    host.link(f"{path}/net/{interface}/master", "/sys/devices/paravirtual/net/eth0")


def default_routes(host, **metrics):
    rows = (f"{name}\t00000000\t0100A8C0\t0003\t0\t0\t{n}\t00000000\t0\t0\t0" for name, n in metrics.items())
    header = "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT"
    host.write("/proc/net/route", "\n".join((header, *rows)))


CARD_UUID = b"5c3d0e6a91f1ee11800058a2e1b2c3d4"
TO_FUNCTION, TO_B300, GRACE_PORT = "0009:02:00.0", "0009:02:01.0", "0009:00:00.0"
B300, DATA_DIRECT, ITS_NIC, OTHER_NIC = "0009:06:00.0", "0009:03:00.0", "0002:01:00.0", "0000:01:00.0"


def gb300(host, function_port=0x19, gpu_port=0x15, groups=(4, 4)):
    """A GB300, by default with NVIDIA's prescribed ACS and IOMMU groups.

    By address alone, the GPU would pair with OTHER_NIC and not with ITS_NIC.
    """
    host.write("/proc/cpuinfo", ARM)
    shared = [GRACE_PORT, "0009:01:00.0"]
    above = bridges(host, [*shared, TO_B300, "0009:04:00.0", "0009:05:00.0"], 0x1D)
    iommu_group(host, gpu(host, B300, 0, "31c2", "NVIDIA GB300", above=above, numa_node=0), groups[0])
    above = bridges(host, [*shared, TO_FUNCTION])
    function = host.function(DATA_DIRECT, "15b3:2100", "080100", driver="mlx5_ib", above=above, numa_node=0)
    iommu_group(host, function, groups[1])
    for number, address in enumerate((OTHER_NIC, ITS_NIC)):
        above = bridges(host, [f"{address[:4]}:00:00.0"], 0x1D)
        iommu_group(host, host.add_nic(address, number, above=above, numa_node=0), 10 + number)
    for address, value in ((OTHER_NIC, CARD_UUID[::-1]), (ITS_NIC, CARD_UUID), (DATA_DIRECT, CARD_UUID)):
        fields = b"PN\x04900-V3\x20" + value
        put(
            host,
            sysfs(address, "vpd"),
            b"\x82\x03\x00CX8\x90" + struct.pack("<H", len(fields)) + fields + b"\x78",
        )
    for address, control in ((GRACE_PORT, 0x1C), (TO_FUNCTION, function_port), (TO_B300, gpu_port)):
        acs(host, address, control)
    inbox_stack(host)
