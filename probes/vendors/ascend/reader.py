"""Which /dev/davinciN is on which PCI function, from the driver's sysfs. The bus's order says nothing."""

from __future__ import annotations

import re
from typing import ClassVar

from probes.kernel import Kernel
from probes.pci import PciAddress
from probes.root import HostRoot
from probes.vendors.reader import Description, DriverInfo, Identity, VendorReader, small_number

_TABLE = "devdrv_sysfs_bdf_to_devid"
_ROW = re.compile(r"(?im)^\s*((?:[0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]) *-+> *([0-9]{1,4})\s*$")
_MOST_CHIPS = 8
# By device id, as in the names of the resources.
_SERIES = {"0xd1": "Ascend310", "0xd5": "Ascend310P", "0xd80[1-5]": "Ascend910", "0xd2|0xd80[6-9]": "npu"}


class Reader(VendorReader):
    # Host root and function -> the table's stamp and chips. Class-level, as a reader lasts one scan.
    _listed: ClassVar[dict[tuple[str, PciAddress], tuple[str | None, list[int]]]] = {}

    def describe(self, function: HostRoot, address: PciAddress, survey: object) -> Description:
        device_id = function.text("device") or ""
        attributes = {
            "minor": " ".join(map(str, self._chips(function, address))),
            "series": next((name for ids, name in _SERIES.items() if re.match(ids, device_id)), ""),
        }
        return Description({name: value for name, value in attributes.items() if value})

    def driver(self, host: HostRoot, kernel: Kernel, cards: list[Identity]) -> DriverInfo:
        """The installed package's version, since the modules carry none."""
        home = host.fields("/etc/ascend_install.info", "=").get("Driver_Install_Path_Param")
        fields = host.fields(f"{home or '/usr/local/Ascend'}/driver/version.info", "=")
        return DriverInfo(fields.get("Version") or fields.get("package_version"))

    def _chips(self, function: HostRoot, address: PciAddress) -> list[int]:
        # `dev_id` shows the chip that `davinci_dev_id` selects, which is one setting for the whole host.
        files = "dev_id", "davinci_dev_num", "davinci_dev_id"
        number, count, selected = map(small_number, function.texts(files))
        if number is not None and count == 1:
            return [number]
        listed = self._from_table(function, address, count)
        if listed and len(listed) == (count or len(listed)) and number in (None, *listed):
            return listed
        if number is None:
            return []
        # The driver numbers a function's chips consecutively.
        first = number - (selected or 0)
        return (
            list(range(first, first + count)) if count and count <= _MOST_CHIPS and first >= 0 else [number]
        )

    def _from_table(self, function: HostRoot, address: PciAddress, count: int | None) -> list[int]:
        """The function's chips in the driver's table. Each read is logged, so it is cached until a rebind."""
        key, stamp = (function.directory, address), function.stamp(_TABLE)
        lasts = stamp is not None and function.live and not function.recording
        if lasts and (known := self._listed.get(key)) and known[0] == stamp:
            return known[1]
        # Every function has the table of the whole host, and the rows have no PCI domain.
        tables = function.glob(f"/sys/bus/pci/devices/*/{_TABLE}")
        short = str(address).partition(":")[2]
        alike = sum(path.endswith(f":{short}/{_TABLE}") for path in tables)
        names = {str(address)} if alike > 1 else {str(address), short}
        text = function.text(_TABLE if stamp or not tables else tables[0])
        listed = chips_in(text or "", names)
        if listed and len(listed) >= (count or 1):
            self._listed[key] = stamp, listed
        return listed


def chips_in(table: str, addresses: set[str]) -> list[int]:
    """The chip numbers that the table gives for these addresses. A row is `c1:00.0 ---> 0`."""
    return sorted({int(number) for place, number in _ROW.findall(table) if place.lower() in addresses})
