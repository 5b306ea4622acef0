"""The files of a made-up host, which the agent takes for a live one. Needs a mount namespace."""

import os
import shutil
import stat
import subprocess
from collections import deque
from itertools import count
from pathlib import Path

from tests.soak.hardware import CAMBRICON, HYGON, MELLANOX, NVIDIA, vendors_of
from tests.soak.kernel import BlockedFile, KernelLog, announce

_RELEASE = "6.8.0-soak"
_VERSION = "550.54.15"
_SOURCES = Path(__file__).parents[1] / "support/libraries"
_LIBRARIES = {"nvml": "libnvidia-ml.so.1", "cndev": "libcndev.so"}
_PEER_MODULES = {NVIDIA: "nvidia_peermem", CAMBRICON: "cambricon_peermem"}
_MAJORS = {NVIDIA: 195, CAMBRICON: 506, HYGON: 226, MELLANOX: 231}
_SHARED_NODES = {
    "dev/nvidiactl": (195, 255),
    "dev/nvidia-uvm": (509, 0),
    "dev/kfd": (240, 0),
    "dev/infiniband/rdma_cm": (10, 121),
}
_ATTRIBUTES = {
    "numa_node": "0",
    "driver_override": "(null)",
    "sriov_totalvfs": "8",
    "sriov_numvfs": "0",
    "current_link_speed": "32.0 GT/s PCIe",
    "max_link_speed": "32.0 GT/s PCIe",
    "current_link_width": "16",
    "max_link_width": "16",
    "aer_dev_correctable": "RxErr 0\nTOTAL_ERR_COR 0",
    "aer_dev_nonfatal": "DLP 0\nTOTAL_ERR_NONFATAL 0",
    "aer_dev_fatal": "DLP 0\nTOTAL_ERR_FATAL 0",
}
_INFORMATION = {
    NVIDIA: (
        "proc/driver/nvidia/gpus",
        "Model: \t NVIDIA H100 80GB HBM3\nGPU UUID: \t {card.id}\nDevice Minor: \t {card.number}",
    ),
    CAMBRICON: ("proc/driver/cambricon/mlus", "Device name: MLU590-M9\nDevice inode path: {card.node}"),
}


def mount(*arguments):
    subprocess.run(["mount", *arguments], check=True)


def write(path, content):
    """Writes atomically, because the agent may be reading."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}~")
    draft.write_bytes(content if isinstance(content, bytes) else f"{content}\n".encode())
    draft.replace(path)


def _link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


class Host:
    """Each change is made in the kernel's order, and announced as the kernel would."""

    def __init__(self, directory, cards):
        self.root = directory / "root"
        self.log = KernelLog(self.root / "dev/kmsg")
        self._sys = directory / "sys"
        self._cards = cards
        self._plugged, self._bound, self._kept_unbound = set(), set(), set()
        self._loaded = set(vendors_of(cards))
        self._garbage = {}  # by card and file name
        self._blocked, self._released, self._serials = {}, deque(maxlen=8), count()
        self.reuses_inodes = False  # as sysfs does on old kernels
        self._old_links = {}  # by card
        self._install()
        for card in cards:
            for name, text in _attributes(card).items():
                write(self._directory(card) / name, text)
            self.plug(card, True)
        self._list_modules()
        self._mount_sysfs()

    def plug(self, card, plugged):
        entry, before = self._sys / "bus/pci/devices" / card.address, self._directory(card)
        if plugged:
            self._plugged.add(card)
            self._directory(card).parent.mkdir(parents=True, exist_ok=True)
            before.rename(self._directory(card))
            _link(entry, self._directory(card))
            self.announce(card, "add")
            self._follow_binding(card)
        else:
            self._set_binding(card, False)
            entry.unlink()
            self._plugged.remove(card)
            before.rename(self._directory(card))
            self.announce(card, "remove")

    def bind(self, card, bound):
        (self._kept_unbound.discard if bound else self._kept_unbound.add)(card)
        self._follow_binding(card)

    def load(self, vendor, loaded):
        """A module binds its cards before it is live, and lets go of them before it is gone."""
        (self._loaded.add if loaded else self._loaded.discard)(vendor)
        for card in self._cards:
            self._follow_binding(card)
        self._list_modules()
        for module in vendor.modules:
            announce("add" if loaded else "remove", f"/module/{module}", "module")

    def garble_modules(self, garbage):
        """With None, restores the real module list."""
        self._list_modules(garbage)
        announce("change", "/module/nvidia", "module")

    def garble(self, card, name, garbage):
        """With None, restores the file's real content."""
        self._garbage[card, name] = garbage
        if name == "information":
            self._write_information(card)
        else:
            write(self._directory(card) / name, _attributes(card)[name] if garbage is None else garbage)
        self.announce(card)

    def block(self, card, name):
        fifo = self._sys / f"fifo-{next(self._serials)}"
        self._blocked[card, name] = BlockedFile(self._directory(card) / name, fifo)
        self.announce(card)  # or the agent would read the file only at its next full scan

    def unblock(self, card, name):
        write(self._directory(card) / name, _attributes(card)[name])
        self._released.append(self._blocked.pop((card, name)))
        self.wake_readers()

    def wake_readers(self):
        """Call this repeatedly: a reader may have looked up the FIFO and not yet blocked on it."""
        for file in self._released:
            file.wake_readers()

    def trouble_library(self, vendor, word):
        """See tests/support/libraries/trouble.h."""
        write(self.root / f"trouble-{vendor.library}", word)

    def announce(self, card, action="change"):
        if card in self._plugged or action == "remove":
            announce(action, f"/{_device_path(card)}", "pci", PCI_SLOT_NAME=card.address)

    def _directory(self, card):
        return self._sys / (_device_path(card) if card in self._plugged else f"unplugged/{card.address}")

    def _list_modules(self, garbage=None):
        names = [
            name for vendor in vendors_of(self._cards) if vendor in self._loaded for name in vendor.modules
        ]
        names += [name for vendor, name in _PEER_MODULES.items() if {vendor, MELLANOX} <= self._loaded]
        lines = "\n".join(f"{name} 16384 0 - Live 0x0000000000000000" for name in names)
        write(self.root / "proc/modules", lines if garbage is None else garbage)

    def _follow_binding(self, card):
        self._set_binding(card, card in self._plugged - self._kept_unbound and card.vendor in self._loaded)

    def _set_binding(self, card, bound):
        if bound == (card in self._bound):
            return
        directory, files = self._directory(card), _driver_files(card)
        if bound:
            self._bound.add(card)
            if self.reuses_inodes and card in self._old_links:
                self._old_links[card].rename(directory / "driver")
            else:
                _link(directory / "driver", self._sys / "bus/pci/drivers" / card.vendor.driver)
            for name, text in files.items():
                write(directory / name, text)
        else:
            self._bound.remove(card)
            for name in {name.partition("/")[0] for name in files}:
                shutil.rmtree(directory / name)
            # Move the link instead of deleting it, or the file system might reuse its inode.
            self._old_links[card] = (directory / "driver").rename(self._sys / f"link-{next(self._serials)}")
        self._write_information(card)
        self.announce(card, "bind" if bound else "unbind")

    def _write_information(self, card):
        if card.vendor in _INFORMATION:
            directory, text = _INFORMATION[card.vendor]
            path = self.root / directory / card.address / "information"
            garbage = self._garbage.get((card, "information"))
            if card in self._bound:
                write(path, text.format(card=card) if garbage is None else garbage)
            else:
                path.unlink(missing_ok=True)

    def _install(self):
        vendors = vendors_of(self._cards)
        modules = [*(name for vendor in vendors for name in vendor.modules), *_PEER_MODULES.values()]
        files = {
            "proc/sys/kernel/osrelease": _RELEASE,
            "proc/sys/kernel/random/boot_id": "00000000-0000-4000-8000-000000000000",
            "proc/devices": "Character devices:\n195 nvidia\n509 nvidia-uvm\n\nBlock devices:",
            "proc/kallsyms": "0000000000000000 T ib_register_peer_memory_client\t[ib_uverbs]",
            f"lib/modules/{_RELEASE}/modules.dep": "\n".join(f"updates/{name}.ko:" for name in modules),
            f"lib/modules/{_RELEASE}/modules.alias": "",
        }
        for path, text in files.items():
            write(self.root / path, text)
        write(self._sys / "module/nvidia/version", _VERSION)
        write(self._sys / "kernel/mm/memory_peers/nv_mem/version", "1.0")
        nodes = {card.node[1:]: (_MAJORS[card.vendor], card.number) for card in self._cards}
        for path, number in (nodes | _SHARED_NODES).items():
            (self.root / path).parent.mkdir(parents=True, exist_ok=True)
            os.mknod(self.root / path, stat.S_IFCHR | 0o600, os.makedev(*number))
        for library in filter(None, (vendor.library for vendor in vendors)):
            self._build(library)

    def _build(self, library):
        path = self.root / "usr/lib64" / _LIBRARIES[library]
        path.parent.mkdir(parents=True, exist_ok=True)
        options = "-shared", "-fPIC", "-w", f"-Wl,-soname,{path.name}", f'-DTROUBLE="/trouble-{library}"'
        subprocess.run(["cc", *options, "-o", path, _SOURCES / f"{library}.c"], check=True)

    def _mount_sysfs(self):
        """A root is live only if its `sys` is a sysfs, so mount one and bind our directories over it."""
        sysfs = self.root / "sys"
        sysfs.mkdir()
        mount("--read-only", "--types", "sysfs", "sysfs", sysfs)
        for directory in sysfs.iterdir():
            (self._sys / directory.name).mkdir(exist_ok=True)
            mount("--bind", self._sys / directory.name, directory)


def _device_path(card):
    return f"devices/pci{card.address[:7]}/{card.address}"


def _attributes(card):
    return dict(zip(("vendor", "device", "class"), card.vendor.ids, strict=True)) | _ATTRIBUTES


def _driver_files(card):
    """What a driver adds to the directory of a card that it binds."""
    node, rdma = os.path.basename(card.node), f"mlx5_{card.number}"
    return {
        HYGON: {f"drm/{node}/uevent": ""},
        MELLANOX: {f"infiniband/{rdma}/ports/1/state": "4: ACTIVE", f"infiniband_verbs/{node}/ibdev": rdma},
    }.get(card.vendor, {})
