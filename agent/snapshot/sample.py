"""A small made-up host, as a snapshot, for trying the agent on a machine without cards."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

import msgspec

from agent.snapshot.context import CONTEXT, Context
from agent.state import Sample
from modules.verdict import ready
from probes.readings import Readings

RELEASE = "6.8.0-sample"


class SnapshotWriter:
    def __init__(self, root: Path) -> None:
        self.root = root

    def write(self, path: str, text: str = "") -> None:
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text + "\n" if text else "")

    def link(self, path: str, target: str) -> None:
        file = self.root / path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.unlink(missing_ok=True)
        file.symlink_to(os.path.relpath(target, os.path.dirname(path)))

    def function(
        self,
        address: str,
        ids: str,
        class_code: str,
        *,
        driver: str | None = None,
        above: Iterable[str] = (),
        **attributes: object,
    ) -> str:
        """Adds a PCI function, and returns its sysfs directory.

        `ids` is `vendor:device`, and `above` lists the bridges from the root port down.
        """
        chain = [*above, address]
        path = f"/sys/devices/pci{chain[0].rpartition(':')[0]}/{'/'.join(chain)}"
        vendor, device = ids.split(":")
        upper = class_code.upper()
        modalias = f"pci:v0000{vendor.upper()}d0000{device.upper()}sv00000000sd00000000"
        files: Mapping[str, object] = {
            "vendor": f"0x{vendor}",
            "device": f"0x{device}",
            "class": f"0x{class_code}",
            "modalias": f"{modalias}bc{upper[:2]}sc{upper[2:4]}i{upper[4:]}",
            **attributes,
        }
        for name, value in files.items():
            self.write(f"{path}/{name}", str(value))
        self.link(f"/sys/bus/pci/devices/{address}", path)
        if driver:
            self.link(f"{path}/driver", f"/sys/bus/pci/drivers/{driver}")
        return path

    def rdma_device(self, function: str, number: int) -> None:
        self.write(f"{function}/infiniband/mlx5_{number}/ports/1/state", "4: ACTIVE")
        for kind, name in (("verbs", f"uverbs{number}"), ("mad", f"umad{number}")):
            self.write(f"{function}/infiniband_{kind}/{name}/ibdev", f"mlx5_{number}")
            self.write(f"/dev/infiniband/{name}")
        self.write("/dev/infiniband/rdma_cm")

    def nvidia_gpu(self, address: str, minor: int, model: str, uuid: str) -> None:
        fields = {"Model": model, "GPU UUID": uuid, "Bus Location": address, "Device Minor": minor}
        text = "\n".join(f"{key}: \t {value}" for key, value in fields.items())
        self.write(f"/proc/driver/nvidia/gpus/{address}/information", text)
        for name in (f"nvidia{minor}", "nvidiactl", "nvidia-uvm", "nvidia-uvm-tools"):
            self.write(f"/dev/{name}")


def write_sample(root: Path) -> None:
    """Two GPUs, each beside its NIC under a PCIe switch, with every module loaded."""
    host = SnapshotWriter(root)
    host.write("/proc/sys/kernel/osrelease", RELEASE)
    host.write("/proc/sys/kernel/random/boot_id", "00000000-0000-4000-8000-000000000000")
    modules = (
        "mlx5_core",
        "mlx5_ib",
        "ib_uverbs",
        "ib_umad",
        "rdma_ucm",
        "nvidia",
        "nvidia_uvm",
        "nvidia_peermem",
    )
    host.write("/proc/modules", "\n".join(f"{name} 16384 0 - Live 0x0000000000000000" for name in modules))
    host.write(f"/lib/modules/{RELEASE}/modules.dep", "\n".join(f"updates/{name}.ko:" for name in modules))
    host.write("/proc/kallsyms", "0000000000000000 T ib_register_peer_memory_client\t[ib_uverbs]")
    host.write("/sys/module/nvidia/version", "570.133.20")
    host.write("/sys/kernel/mm/memory_peers/nv_mem/version", "1.0")
    readings = {}
    for index, bus in enumerate("19"):
        port, switch = f"0000:{bus}0:01.0", f"0000:{bus}1:00.0"
        to_gpu, to_nic, gpu, nic = (f"0000:{bus}{rest}" for rest in ("2:00.0", "2:01.0", "3:00.0", "4:00.0"))
        for bridge, above in (
            (port, []),
            (switch, [port]),
            (to_gpu, [port, switch]),
            (to_nic, [port, switch]),
        ):
            host.function(bridge, "1000:c030", "060400", above=above, numa_node=index, config="\0" * 4095)
        host.function(
            gpu, "10de:2330", "030200", driver="nvidia", above=[port, switch, to_gpu], numa_node=index
        )
        host.nvidia_gpu(
            gpu, index, "NVIDIA H100 80GB HBM3", f"GPU-00000000-0000-4000-8000-00000000000{index}"
        )
        path = host.function(
            nic, "15b3:1021", "020700", driver="mlx5_core", above=[port, switch, to_nic], numa_node=index
        )
        host.rdma_device(path, index)
        values = {"utilization": 0.97 * index, "temperature": 34 + 37 * index, "power": 72 + 570 * index}
        readings[gpu] = Readings(values | {"memory_total": 80 << 30, "memory_used": (61 << 30) * index})
    context = Context(samples={"nvidia": Sample(ready("sampling", "made-up readings"), readings)})
    host.write(CONTEXT, msgspec.json.encode(context).decode())
