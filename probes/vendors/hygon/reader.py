"""Hygon's installation directory, and the files in which its tools record a card's virtual devices."""

from __future__ import annotations

import stat

from probes.kernel import Kernel
from probes.pci import PciAddress
from probes.root import HostRoot
from probes.vendors.reader import Description, DriverInfo, Identity, VendorReader

# File glob -> the key that names its card. For `hy-smi virtual` or HAMi's plugin, and for MIG instances.
_RECORDS = {"/etc/vdev/vdev*.conf": "PciBusId", "/etc/dmi_mig_config/ci/*.conf": "pci"}


class Reader(VendorReader):
    def survey(self, host: HostRoot) -> dict[str, PciAddress | None]:
        """By virtual device's file, the address of its card."""
        return {
            path: PciAddress.parse(host.fields(path, ":", needed=True).get(key, ""))
            for pattern, key in _RECORDS.items()
            for path in host.glob(pattern)
            # Docker leaves a directory where it was told to mount a file that had gone.
            if (found := host.stat(path)) and stat.S_ISREG(found.st_mode)
        }

    def describe(
        self, function: HostRoot, address: PciAddress, survey: dict[str, PciAddress | None]
    ) -> Description:
        if own := [path for path, card in survey.items() if card == address]:
            return Description(virtual=f"{address} has virtual devices, such as {own[0]}")
        if unclear := [path for path, card in survey.items() if card is None]:
            return Description(virtual=f"{address} may have virtual devices: {unclear[0]} names no card")
        return Description()

    def driver(self, host: HostRoot, kernel: Kernel, cards: list[Identity]) -> DriverInfo:
        # Some builds leave the version out of /sys/module.
        words = (host.text("/opt/hyhal/.info/version") or "").split()
        return DriverInfo(words[0] if words else None)
