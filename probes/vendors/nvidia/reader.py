"""NVIDIA's procfs."""

from __future__ import annotations

import re

from probes.kernel import Kernel
from probes.pci import PciAddress
from probes.root import HostRoot
from probes.vendors.reader import DriverInfo, Identity, NodeOwner, VendorReader, small_number

_UUID = re.compile(r"GPU-[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")
_VERSION = re.compile(r"(?<!\S)[0-9]+\.[0-9]+(\.[0-9]+)?(?!\S)")
_VBIOS = re.compile(r"[0-9A-F]{2}(\.[0-9A-F]{2}){4}")
_DMABUF_KERNEL = (5, 12)


class Reader(VendorReader):
    def identity(self, host: HostRoot, address: PciAddress) -> Identity:
        fields = host.fields(f"/proc/driver/nvidia/gpus/{address}/information", ":")
        # Until something has opened the GPU, the UUID can be absent or all question marks.
        uuid = _UUID.fullmatch(fields.get("GPU UUID", ""))
        product = fields.get("Model", "Unknown")
        firmware = _VBIOS.fullmatch(fields.get("Video BIOS", "").upper())  # in NVML's spelling
        return Identity(
            uuid=uuid[0] if uuid else None,
            minor=small_number(fields.get("Device Minor")),
            product=None if product == "Unknown" else product,
            refusal="NVreg_ExcludedGpus lists it" if fields.get("GPU Excluded") == "Yes" else None,
            final=uuid is not None and product != "Unknown",
            firmware=firmware[0] if firmware else None,
        )

    def driver(self, host: HostRoot, kernel: Kernel, cards: list[Identity]) -> DriverInfo:
        banner = (host.text("/proc/driver/nvidia/version", needed=True) or "").partition("\n")[0]
        version = _VERSION.search(banner)
        # The open module implies the other two needs of DMA-BUF: Turing and a CUDA 11.7 driver.
        dmabuf = "Open Kernel Module" in banner and kernel.version >= _DMABUF_KERNEL
        fields = host.fields("/proc/driver/nvidia/params", ":", needed=True)
        params = {key: small_number(value) for key, value in fields.items()}
        owner, channels = _node_owner(params), params.get("ImexChannelCount")
        return DriverInfo(version[0] if version else None, dmabuf, owner, imex_channels=channels)

    def partitions(self, host: HostRoot, card: Identity) -> dict[str, tuple[int, ...]]:
        """Each MIG device's two capability minors: those of its GPU instance and of its compute instance."""
        mig = host.at(f"/proc/driver/nvidia/capabilities/gpu{card.minor}/mig")
        partitions: dict[str, tuple[int, ...]] = {}
        for path in mig.glob("gi*/ci*"):
            files = (
                mig.fields(f"{each}/access", ":", needed=True) for each in (path.partition("/")[0], path)
            )
            outer, inner = (small_number(file.get("DeviceFileMinor")) for file in files)
            if outer is not None and inner is not None:
                partitions[path] = outer, inner
        return partitions


def _node_owner(params: dict[str, int | None]) -> NodeOwner | None:
    if params.get("ModifyDeviceFiles") == 0:
        return None
    mode = params.get("DeviceFileMode")  # printed in decimal
    return NodeOwner(
        uid=params.get("DeviceFileUID") or 0,
        gid=params.get("DeviceFileGID") or 0,
        mode=0o666 if mode is None else mode & 0o777,
    )
