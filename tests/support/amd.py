"""Hosts with AMD's GPUs: made-up ones, and the PCI and DRM sides that the public captures lack."""

import re
import tarfile
from itertools import count
from xml.etree import ElementTree

from agent.snapshot.sample import RELEASE
from tests.support.captures import capture

NODES = "/sys/class/kfd/kfd/topology/nodes"
HIVE = 0xD2C9_0000_0000_0001
GIB = 1 << 30
_PARTITIONS = {"SPX": 1, "DPX": 2, "TPX": 3, "QPX": 4, "CPX": 8}


def load_amdgpu(host, version="6.12.12"):
    """Without a `version`, the module is the kernel's in-tree build."""
    host.install("amdgpu")
    host.load("amdgpu")
    host.write("/dev/kfd")
    if version:
        host.write("/sys/module/amdgpu/version", version)


def kernel_options(host, *options):
    host.write(f"/boot/config-{RELEASE}", "\n".join(f"CONFIG_{name}=y" for name in options))


def drm_nodes(host, directory, minor):
    for name in (f"card{minor - 127}", f"renderD{minor}"):
        host.write(f"{directory}/drm/{name}/uevent")
        host.write(f"/dev/dri/{name}")


def spare_devices(host, minor):
    """Adds the seven XCP devices that amdgpu makes for each partitionable card, whatever its mode."""
    for n in range(7):
        drm_nodes(host, f"/sys/devices/platform/amdgpu_xcp_{(minor - 128) // 8 * 7 + n}", minor + 1 + n)


def set_mode(host, path, minor, mode, *, hive=HIVE, partitions=None, size=192 * GIB, simds=1216):
    """Lists the card in the KFD topology. `mode` is such as CPX/NPS4, or None if it cannot be partitioned."""
    compute, _, memory = (mode or "SPX").partition("/")
    if mode:
        for kind, current, choices in (("compute", compute, "SPX, CPX"), ("memory", memory, "NPS1, NPS4")):
            host.write(f"{path}/current_{kind}_partition", current)
            host.write(f"{path}/available_{kind}_partition", choices)
    domain, bus, device, function = (int(each, 16) for each in re.split("[:.]", path.rpartition("/")[2]))
    partitions = partitions or _PARTITIONS[compute]
    for n in range(8 if mode else 1):
        node = f"{NODES}/{minor - 126 + n}"
        if n >= partitions:
            if (host.root / node[1:]).exists():
                host.remove(node)
            continue
        properties = {
            "cpu_cores_count": 0,
            "simd_count": simds // partitions,
            "simd_per_cu": 4,
            "gfx_target_version": 90402,
            "location_id": bus << 8 | device << 3 | function | n,
            "domain": domain,
            "drm_render_minor": minor + n,
            "hive_id": hive,
        }
        host.write(f"{node}/properties", "\n".join(f"{key} {value}" for key, value in properties.items()))
        host.write(f"{node}/mem_banks/0/properties", f"heap_type 1\nsize_in_bytes {size // partitions}")


def add_instinct(
    host, address="0000:05:00.0", number=0, mode="SPX/NPS1", *, device="74a1", kfd=None, **attributes
):
    """Adds a card that is bound to amdgpu. `kfd` has more arguments for `set_mode`."""
    if "amdgpu" not in host.loaded:
        load_amdgpu(host)
    minor = 128 + 8 * number
    attributes = {"mem_info_vram_total": 192 * GIB - (16 << 20), **attributes}
    path = host.function(address, f"1002:{device}", "120000", driver="amdgpu", **attributes)
    drm_nodes(host, path, minor)
    if mode:
        spare_devices(host, minor)
    host.write(f"{NODES}/0/properties", "cpu_cores_count 96\nsimd_count 0\ndrm_render_minor 0")
    set_mode(host, path, minor, mode, **kfd or {})
    return path


def from_kfd_capture(host, name, class_code, mode=None):
    """Returns each card's directory by its bus. The first four are on NUMA node 0."""
    load_amdgpu(host)
    firsts = {}
    with tarfile.open(capture(f"more/{name}")) as archive:
        for member in archive:
            if found := re.search(r"(?:^|/)nodes/(\d+)/properties$", member.name):
                text = archive.extractfile(member).read().decode()
                host.write(f"{NODES}/{found[1]}/properties", text.rstrip())
                node = {key: int(value) for key, value in map(str.split, text.splitlines())}
                if node["simd_count"] and node["location_id"] % 8 == 0:
                    firsts[node["drm_render_minor"]] = f"{node['location_id'] >> 8:02x}", node["device_id"]
    paths = {}
    for index, (minor, (bus, device)) in enumerate(sorted(firsts.items())):
        modes = {"current_compute_partition": mode[0], "current_memory_partition": mode[1]} if mode else {}
        paths[bus] = host.function(
            f"0000:{bus}:00.0", f"1002:{device:x}", class_code, driver="amdgpu", numa_node=index // 4, **modes
        )
        drm_nodes(host, paths[bus], minor)
        if mode:
            spare_devices(host, minor)
    return paths


def from_rccl_capture(host, name, mode="SPX/NPS1"):
    """RCCL's topology format leaves out root ports and downstream ports, so this adds them."""
    cards = count()

    def bridge(address, above, ids="1000:c030"):
        host.function(address, ids, "060400", above=above, config="\0" * 4095)
        return [*above, address]

    def visit(element, above, numa_node):
        address, device = element.get("busid"), element.get("device")[2:]
        if element.find("gpu") is not None:
            add_instinct(host, address, next(cards), mode, device=device, above=above, numa_node=numa_node)
        elif (net := element.find("nic/net")) is not None:
            path = host.add_nic(address, int(net.get("dev")), above=above, numa_node=numa_node)
            host.write(f"{path}/device", f"0x{device}")
            host.write(f"{path}/infiniband/mlx5_{net.get('dev')}/ports/1/link_layer", "InfiniBand")
        else:
            bus = int(address[5:7], 16)
            above = above or bridge(f"0000:{bus - 1:02x}:01.0", [])
            above = bridge(address, above, f"{element.get('vendor')[2:]}:{device}")
            for n, child in enumerate(element.findall("pci")):
                visit(child, bridge(f"0000:{bus + 1:02x}:{n:02x}.0", above), numa_node)

    for cpu in ElementTree.parse(capture(f"more/{name}")).getroot().findall("cpu"):
        for element in cpu.findall("pci"):
            visit(element, [], cpu.get("numaid"))
