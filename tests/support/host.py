"""Made-up hosts, as snapshots."""

import shutil

import zstandard
from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.decide.node import Situation, decide
from agent.persistence.memory import Memory
from agent.snapshot.sample import RELEASE, SnapshotWriter
from probes.document import Document
from probes.observer import Observer
from probes.root import HostRoot
from probes.vendors import load_profiles

RDMA = ("mlx5_core", "mlx5_ib", "ib_uverbs", "ib_umad", "rdma_ucm")
NVIDIA = ("nvidia", "nvidia_uvm")
PROFILES = load_profiles()


def uuid_of(minor):
    return f"GPU-aaaaaaaa-0000-4000-8000-{minor:012x}"


def parse_config(text):
    return Document("config.yaml", text.encode()).decode(Config)


class FakeHost(SnapshotWriter):
    def __init__(self, root):
        super().__init__(root)
        self.loaded, self.installed, self.memory, self.rivals_gone = {}, {}, Memory(), {}
        self.write("/proc/sys/kernel/osrelease", RELEASE)
        self.write("/proc/devices", "Character devices:\n195 nvidia\n509 nvidia-uvm\n\nBlock devices:\n8 sd")
        self.write("/dev/null")
        self.write(f"/lib/modules/{RELEASE}/modules.alias")
        (root / "sys/bus/pci/devices").mkdir(parents=True, exist_ok=True)
        self.boot("first")
        self.peer_api(True)
        self.install()
        self.load()

    def write(self, path, text=""):
        """Writes atomically, because an agent may be reading."""
        super().write(path + "~", text)
        (self.root / f"{path.lstrip('/')}~").replace(self.root / path.lstrip("/"))

    def remove(self, path):
        target = self.root / path.lstrip("/")
        shutil.rmtree(target) if target.is_dir() and not target.is_symlink() else target.unlink()

    def boot(self, boot_id):
        self.write("/proc/sys/kernel/random/boot_id", boot_id)

    def peer_api(self, exported):
        symbol = "ib_register_peer_memory_client" if exported else "ib_register_client"
        self.write("/proc/kallsyms", f"0000000000000000 T _text\n0000000000000000 t {symbol}\t[ib_core]")

    def install(self, *names, needs=(), root=""):
        """Lists modules in modules.dep. Their file names have dashes, as vendors ship them."""
        self.installed.setdefault(root, {}).update(dict.fromkeys(names, needs))
        lines = [
            f"updates/{name.replace('_', '-')}.ko.zst:" + "".join(f" kernel/{each}.ko" for each in needed)
            for name, needed in self.installed[root].items()
        ]
        self.write(f"{root}/lib/modules/{RELEASE}/modules.dep", "\n".join(lines))

    def module_files(self, *names, version="580.82.07", kernel=RELEASE):
        """Writes the module files that `install` has listed."""
        content = zstandard.compress(f"\x7fELF\0version={version}\0vermagic={kernel} SMP\0".encode())
        for name in names:
            path = self.root / f"lib/modules/{RELEASE}/updates/{name.replace('_', '-')}.ko.zst"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(content)

    def load(self, *names, state="Live"):
        self.loaded |= dict.fromkeys(names, state)
        lines = (f"{name} 16384 0 - {state} 0x0000000000000000 (OE)" for name, state in self.loaded.items())
        self.write("/proc/modules", "\n".join(lines))

    def unload(self, *names):
        for name in names:
            del self.loaded[name]
        self.load()

    def add_nic(self, address="0000:0c:00.0", number=0, *, ready=True, **attributes):
        self.install(*RDMA)
        path = self.function(
            address, "15b3:1021", "020700", driver="mlx5_core" if ready else None, **attributes
        )
        if ready:
            self.load(*RDMA)
            self.rdma_device(path, number)
        return path

    def add_gpu(
        self, address="0000:0f:00.0", minor=0, *, ready=True, model="NVIDIA A100-SXM4-40GB", **attributes
    ):
        self.install(*NVIDIA, "nvidia_peermem")
        if ready:
            self.load(*NVIDIA)
            self.nvidia_gpu(address, minor, model, uuid_of(minor))
            self.nvidia_version("550.54.15")
        return self.function(address, "10de:20b0", "030200", driver="nvidia" if ready else None, **attributes)

    def nvidia_version(self, version, *, open_module=False):
        kind = "Open Kernel Module for x86_64" if open_module else "x86_64 Kernel Module"
        self.write(
            "/proc/driver/nvidia/version", f"NVRM version: NVIDIA UNIX {kind}  {version}  Tue Mar  5 2024"
        )

    def add_mlu(self, address="0000:4f:00.0", number=0, *, ready=True, **attributes):
        self.install("cambricon_drv", "cambricon_peermem")
        if ready:
            self.load("cambricon_drv")
            lines = f"Device name: MLU590-M9\nDevice inode path: /dev/cambricon_dev{number}\n"
            lines += "Driver Version: v6.5.52"
            self.write(f"/proc/driver/cambricon/mlus/{address}/information", lines)
            for name in (f"dev{number}", f"ipcm{number}", "ctl"):
                self.write(f"/dev/cambricon_{name}")
        driver = "cambricon-pci-drv_s1m1" if ready else None
        return self.function(address, "cabc:0590", "120000", driver=driver, **attributes)

    def add_dcu(self, address="0000:37:00.0", number=0, **attributes):
        self.load("hycu")
        path = self.function(address, "1d94:6210", "0b4000", driver="hycu", **attributes)
        for name in (f"card{number + 1}", f"renderD{number + 128}", f"controlD{number + 65}"):
            self.write(f"{path}/drm/{name}/uevent")
            self.write(f"/dev/dri/{name}")
        self.write("/dev/kfd")
        self.write("/opt/hyhal/.info/version", "6.3.8")
        return path

    def add_spu(self, address="0000:3a:00.0", node=None, *, ready=True, **attributes):
        self.install("some_name")
        self.write(
            f"/lib/modules/{RELEASE}/modules.alias", "alias pci:v00001F36d00007030sv*sd*bc*sc*i* some_name"
        )
        path = self.function(
            address, "1f36:7030", "120000", driver="some-pci" if ready else None, **attributes
        )
        if ready:
            self.load("some_name")
        if node:
            self.write(
                f"{path}/some_class/{node.replace('/', '!')}/uevent", f"MAJOR=240\nMINOR=0\nDEVNAME={node}"
            )
            self.write(f"/dev/{node}")
        return path

    def observe(self, config=""):
        return Observer(HostRoot.open(self.root), PROFILES, parse_config(config).vendors).observe()

    def decide(self, config="", now=1000.0, *, live=True, facts=None, **situation):
        """One cycle of the loop, on the last cycle's memory. `live` decides as if modules could be loaded."""
        facts = replace(facts or self.observe(config), live=live)
        situation = {"profiles": PROFILES, **situation}
        situation = Situation(facts, parse_config(config), now, rivals_gone=self.rivals_gone, **situation)
        decision = decide(situation, self.memory)
        self.memory, self.rivals_gone = decision.memory, decision.rivals_gone
        return decision
