"""What the bus scanner remembers between scans."""

import pytest

from probes.pci import DEVICES, BusScanner
from probes.root import HostRoot

SLOT = "0000:0f:00.0"


def scanner_of(host, *, live):
    scanner = BusScanner(HostRoot(str(host.root), live), {"10de"})
    return lambda: [str(function.address) for function in scanner.scan().functions]


@pytest.mark.parametrize(("live", "found"), [(True, []), (False, [SLOT])])
def test_another_vendors_function_is_read_once_unless_in_a_snapshot(host, live, found):
    path, scan = host.function(SLOT, "8086:1234", "030200"), scanner_of(host, live=live)
    assert scan() == []
    host.write(f"{path}/vendor", "0x10de")
    assert scan() == found


def test_a_card_in_the_place_of_another_vendors_is_found(host):
    host.function(SLOT, "8086:1234", "030200")
    scan = scanner_of(host, live=True)
    assert scan() == []
    # Move the link instead of deleting it: unlike sysfs, this file system would reuse its inode.
    (host.root / DEVICES[1:] / SLOT).rename(host.root / "removed")
    host.add_gpu(SLOT)
    assert scan() == [SLOT]


def test_a_function_that_could_not_be_read_is_tried_again(host):
    path, scan = host.add_gpu(SLOT), scanner_of(host, live=True)
    host.remove(f"{path}/vendor")
    assert scan() == []
    host.write(f"{path}/vendor", "0x10de")
    assert scan() == [SLOT]


def test_a_bound_functions_ids_are_read_once_and_what_can_change_every_time(host):
    path, scanner = host.add_gpu(SLOT, numa_node=-1), BusScanner(HostRoot(str(host.root), True), {"10de"})

    def scan():
        (function,) = scanner.scan().functions
        return function.device_id, function.driver, function.numa_node

    device_id = scan()[0]
    host.write(f"{path}/device", "0x0001")
    host.write(f"{path}/numa_node", "1")
    assert scan() == (device_id, "nvidia", 1)
    (host.root / path[1:] / "driver").rename(host.root / "unbound")
    host.link(f"{path}/driver", "/sys/bus/pci/drivers/vfio-pci")
    assert scan() == ("0001", "vfio-pci", 1)
