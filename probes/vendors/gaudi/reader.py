"""A Gaudi's number, slot and versions, from the files of the habanalabs driver."""

from __future__ import annotations

import re

from probes.pci import PciAddress
from probes.root import HostRoot
from probes.vendors.gaudi.accel_device import STARTING, find_accel_device, normal_status
from probes.vendors.reader import Description, VendorReader, small_number

_FIRMWARE = re.compile(r"hl-gaudi[0-9]-[0-9.]+-fw-[0-9]+\.[0-9]+\.[0-9]+")


class Reader(VendorReader):
    def survey(self, host: HostRoot) -> str | None:
        """The driver's version, such as 1.21.0-ca59b5a. The kernel's own build has none."""
        return host.text("/sys/module/habanalabs/version")

    def describe(self, function: HostRoot, address: PciAddress, survey: str | None) -> Description:
        device = find_accel_device(function)
        if device is None:
            return Description(pending="the driver has not made its node under /dev/accel yet")
        # The driver answers these from memory, also during a reset.
        status, slot, kind, system = device.files.texts(("status", "module_id", "device_type", "fw_os_ver"))
        release, _, commit = (survey or "").partition("-")
        firmware = _FIRMWARE.search(system or "")
        attributes = {
            "minor": str(device.minor),
            "moduleId": None if small_number(slot) is None else slot,
            "deviceType": kind and kind.replace(" ", "_"),
            "firmware": firmware and firmware[0],
            "driverRelease": release,
            "driverHash": commit,
        }
        return Description(
            {name: value for name, value in attributes.items() if value},
            pending="the driver is still starting it" if normal_status(status or "") == STARTING else None,
        )
