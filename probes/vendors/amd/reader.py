"""amdgpu's sysfs: a card's partitions, its XGMI hive and its GPUDirect support."""

from __future__ import annotations

import re
from collections.abc import Sequence

from probes.kernel import Kernel
from probes.pci import PciAddress
from probes.root import HostRoot
from probes.vendors.amd import gpudirect, kfd
from probes.vendors.amd.kfd import KfdNode, KfdTopology
from probes.vendors.amd.labeller import label_values
from probes.vendors.reader import Description, DriverInfo, Identity, Partition, VendorReader

_MODES = ("current_compute_partition", "current_memory_partition")
_MOST_PARTITIONS = 8


class Reader(VendorReader):
    def identity(self, host: HostRoot, address: PciAddress) -> Identity:
        function = host.at(f"/sys/bus/pci/devices/{address}")
        # The `driver` link exists throughout a probe, which takes seconds. The DRM nodes mark its end.
        probed = bool(kfd.render_minors(function, "."))
        product, firmware = function.texts(["product_name", "vbios_version"])
        return Identity(product=product or None, firmware=firmware or None, final=probed)

    def survey(self, host: HostRoot) -> KfdTopology:
        return kfd.read_topology(host)

    def describe(self, function: HostRoot, address: PciAddress, survey: KfdTopology) -> Description:
        own = kfd.render_minors(function, ".")
        others = kfd.render_minors(function, f"../{str(address)[:-1]}[!{address.function}]")
        nodes = kfd.nodes_of(survey, address, own, others)
        # Both fail with EPERM while the card is being reset.
        compute, memory = ((mode or "").lower() for mode in function.texts(_MODES, needed=_MODES))
        if pending := _why_unusable(survey, nodes, compute):
            return Description(pending=pending)
        first, *further = nodes
        total, share = function.integer("mem_info_vram_total"), kfd.memory_bytes(function, first)
        if not further:
            total, share = total or share, share or total
        shape = f"{compute}_{memory}"
        attributes = {
            "shape": shape if re.fullmatch("[a-z0-9]{1,16}_[a-z0-9]{1,16}", shape) else None,
            "peers": " ".join(map(str, survey.peers(first))),
            "memory": str(total >> 20) if total else None,
            **label_values(function, first, share),
        }
        directories = [survey.platform_devices[node.render_minor] for node in further]
        partitions = [Partition(path.rpartition("/")[2], path) for path in directories]
        return Description(
            attributes={name: value for name, value in attributes.items() if value},
            partitions=(Partition(), *partitions) if partitions else (),
        )

    def driver(self, host: HostRoot, kernel: Kernel, cards: list[Identity]) -> DriverInfo:
        return DriverInfo(
            dmabuf=gpudirect.has_dmabuf(host, kernel), peer_client=gpudirect.peer_client(host, kernel)
        )


def _why_unusable(topology: KfdTopology, nodes: Sequence[KfdNode], compute_mode: str) -> str | None:
    unreadable = topology.unreadable
    if nodes:  # only a node that could be one of its partitions matters
        most = 1 if compute_mode in ("", "spx") else min(len(nodes) + 1, _MOST_PARTITIONS)
        unreadable = {n: why for n, why in unreadable.items() if 0 < n - nodes[0].number < most}
    if unreadable:
        number = min(unreadable)
        return f"{kfd.NODES}/{number}/properties cannot be read ({unreadable[number]})"
    if not nodes:
        return "KFD does not list it, so ROCm cannot use it; the kernel's `kfd` lines may say why"
    if compute_mode == "unknown":
        return "its partition mode is being changed"
    for node in nodes[1:]:
        if node.render_minor not in topology.platform_devices:
            return f"KFD lists a partition with renderD{node.render_minor}, which no amdgpu_xcp device has"
    return None
