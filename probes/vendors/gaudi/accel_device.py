"""Where the driver keeps a card's number and its files."""

from __future__ import annotations

import re
from typing import NamedTuple

from probes.root import HostRoot

_CLASS = "/sys/class/accel"
_NAME = re.compile(r"accel([0-9]{1,4})")
STARTING = "in device creation"


class AccelDevice(NamedTuple):
    minor: int  # of /dev/accel/accel<minor>
    files: HostRoot  # the directory with `status` and `module_id`


def find_accel_device(function: HostRoot) -> AccelDevice | None:
    """The card's accel device. None until the driver has started it, up to a minute after binding.

    The accel device is a child of the PCI function, which has the files. But on old kernels, Habana's
    driver makes a virtual device, whose file `pci_addr` is the only tie to the function.
    """
    for name, minor in _accel_devices(function, "accel"):
        places = map(function.at, (".", f"accel/{name}", f"{_CLASS}/{name}/device"))
        return AccelDevice(minor, next((each for each in places if each.exists("status")), function))
    for name, minor in _accel_devices(function, _CLASS):
        files = function.at(f"{_CLASS}/{name}/device")
        if files.text("pci_addr") == function.path.rpartition("/")[2]:
            return AccelDevice(minor, files)
    return None


def normal_status(text: str) -> str:
    """Normalises a status to lower case, as in the driver's documentation. The file has a capital."""
    return " ".join(text.lower().split())


def _accel_devices(function: HostRoot, directory: str) -> list[tuple[str, int]]:
    return [(name, int(n[1])) for name in function.names(directory) or () if (n := _NAME.fullmatch(name))]
