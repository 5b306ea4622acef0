"""A made-up training server, which the agent can be made to take for a live host."""

import os
import random
import socket
import stat
import struct
import subprocess
from pathlib import Path

from agent.snapshot.sample import RELEASE
from probes.readings.sysfs import RDMA_ERRORS, RDMA_TRAFFIC
from tests.support.host import NVIDIA, RDMA, FakeHost

CARDS = 8
FUNCTIONS = 560
DRIVER_VERSION = "550.54.15"
_LIBRARIES = Path(__file__).parents[1] / "support/libraries"
_LINK = {
    **dict.fromkeys(("current_link_speed", "max_link_speed"), "32.0 GT/s PCIe"),
    **dict.fromkeys(("current_link_width", "max_link_width"), 16),
}
_AER = {
    "aer_dev_correctable": "RxErr 0\nBadTLP 0\nTOTAL_ERR_COR 0",
    "aer_dev_nonfatal": "Undefined 0\nDLP 0\nTOTAL_ERR_NONFATAL 0",
    "aer_dev_fatal": "Undefined 0\nDLP 0\nTOTAL_ERR_FATAL 0",
}
_NETLINK_KOBJECT_UEVENT = 15
_NVIDIA_NODES = {"ctl": (195, 255), "-uvm": (509, 0), "-uvm-tools": (509, 1)}


class Server(FakeHost):
    """Eight GPUs, each beside its NIC under a PCIe switch. The other functions are a chipset's."""

    def __init__(self, root, functions=FUNCTIONS, virtual_functions=0):
        super().__init__(root)
        self.gpus, self.nics = [], []
        for index in range(CARDS):
            self._add_pair(index)
        for index in range(virtual_functions):
            self._add_virtual_function(index)
        self._chipset = 0
        self.fill(functions)
        self._add_modules()

    def fill(self, functions):
        """Adds the chipset's functions, until the bus has that many in all."""
        for _ in range(functions - len(os.listdir(self.root / "sys/bus/pci/devices"))):
            self.function(_address(1, self._chipset), "8086:3251", "088000", numa_node=self._chipset % 2)
            self._chipset += 1

    def _add_pair(self, index):
        port, switch, to_gpu, to_nic, gpu, nic = (
            f"0000:{index + 1:x}{rest}"
            for rest in ("0:01.0", "1:00.0", "2:00.0", "2:01.0", "3:00.0", "4:00.0")
        )
        common = {"numa_node": index // 4, **_LINK, **_AER}
        above = {port: [], switch: [port], to_gpu: [port, switch], to_nic: [port, switch]}
        for bridge, chain in above.items():
            self.function(bridge, "1000:c030", "060400", above=chain, config="\0" * 4095, **common)
        self.gpus.append(self.add_gpu(gpu, index, above=[port, switch, to_gpu], **common))
        self.nics.append(self.add_nic(nic, index, above=[port, switch, to_nic], vpd="ConnectX-7", **common))
        directory = f"{self.nics[-1]}/infiniband/mlx5_{index}/ports/1"
        files = {"phys_state": "5: LinkUp", "link_layer": "InfiniBand", "rate": "400 Gb/sec (4X NDR)"}
        files |= {f"counters/{name}": "123456789" for name in RDMA_TRAFFIC}
        files |= {f"counters/{name}": "0" for name in RDMA_ERRORS}
        for name, text in files.items():
            self.write(f"{directory}/{name}", text)

    def _add_virtual_function(self, index):
        path = self.function(_address(2, index), "15b3:101e", "020700", driver="mlx5_core")
        self.link(f"{path}/physfn", self.nics[index % CARDS])
        self.rdma_device(path, CARDS + index)

    def _add_modules(self):
        """As many as a distribution's kernel has."""
        words = random.Random(0)
        others = [f"{words.getrandbits(40):x}" for _ in range(6000)]
        ours = *RDMA, *NVIDIA, "nvidia_peermem"
        tree = f"/lib/modules/{RELEASE}"
        dependencies = [
            f"kernel/drivers/misc/{name}.ko.zst: kernel/lib/{others[0]}.ko.zst kernel/lib/{others[1]}.ko.zst"
            for name in others
        ]
        self.write(
            f"{tree}/modules.dep", "\n".join([*dependencies, *(f"updates/{name}.ko:" for name in ours)])
        )
        aliases = (
            f"alias pci:v0000{words.getrandbits(12):04X}d0000{index:04X}sv*sd*bc*sc*i* {words.choice(others)}"
            for index in range(25_000)
        )
        self.write(f"{tree}/modules.alias", "\n".join(aliases))
        self.write(f"{tree}/modules.builtin", "\n".join(f"kernel/fs/in{name}.ko" for name in others[:250]))
        self.load(*others[:150], *ours)
        self.write("/sys/kernel/mm/memory_peers/nv_mem/version", "1.0")
        self.write("/sys/module/nvidia/version", DRIVER_VERSION)

    def make_nodes(self):
        """On a live host a plain file does not pass for a device node."""
        for node in self.root.glob("dev/nvidia*"):
            minor = node.name.removeprefix("nvidia")
            number = _NVIDIA_NODES.get(minor) or (195, int(minor))
            node.unlink()
            os.mknod(node, stat.S_IFCHR | 0o600, os.makedev(*number))
        for minor, node in enumerate(sorted(self.root.glob("dev/infiniband/*"))):
            node.unlink()
            os.mknod(node, stat.S_IFCHR | 0o600, os.makedev(231, minor))

    def bring_to_life(self):
        """The agent then starts its library worker and listens to the kernel. Needs a mount namespace.

        A root is live when its `sys` is a sysfs. So that is one, with our files mounted over its directories.
        """
        library = self.root / f"usr/lib64/libnvidia-ml.so.{DRIVER_VERSION}"
        library.parent.mkdir(parents=True)
        options = "-shared", "-fPIC", "-w", "-Wl,-soname,libnvidia-ml.so.1", '-DTROUBLE="/trouble"'
        subprocess.run(["cc", *options, "-o", library, _LIBRARIES / "nvml.c"], check=True)
        library.with_name("libnvidia-ml.so.1").symlink_to(library.name)
        self.make_nodes()

        sys, files = self.root / "sys", self.root.with_name(f"{self.root.name}-sys")
        sys.rename(files)
        sys.mkdir()
        subprocess.run(["mount", "--read-only", "--types", "sysfs", "sysfs", sys], check=True)
        for directory in sys.iterdir():
            (files / directory.name).mkdir(exist_ok=True)
            subprocess.run(["mount", "--bind", files / directory.name, directory], check=True)

    def bind(self, path, bound):
        """Binds or unbinds a GPU's driver, without a word."""
        if bound:
            self.link(f"{path}/driver", "/sys/bus/pci/drivers/nvidia")
        else:
            self.remove(f"{path}/driver")


def announce(action, path):
    """Has the kernel send a uevent to the listeners of this network namespace, and to no others."""
    path = path.removeprefix("/sys")
    fields = f"{action}@{path}", f"ACTION={action}", f"DEVPATH={path}", "SUBSYSTEM=pci"
    body = "".join(f"{field}\0" for field in fields).encode()
    # Length, the first type that is not netlink's own, the request flag, and no sequence number or port.
    header = struct.pack("IHHII", 16 + len(body), 16, 1, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_KOBJECT_UEVENT) as kernel:
        kernel.sendto(header + body, (0, 0))


def _address(domain, index):
    return f"{domain:04x}:{index >> 8:02x}:{index >> 3 & 31:02x}.{index & 7}"
