"""Tells a VM's own network port from a NIC that was passed through for RDMA.

Clouds speed up a VM's ordinary network with a virtual function, and take it away to service the host.
"""

from __future__ import annotations

import re
from typing import BinaryIO

from probes.globs import matches
from probes.pci import PciFunction
from probes.profile import Profile
from probes.root import HostRoot, text_of

_ETHERNET = "0200"
_PARAVIRTUAL_DRIVERS = ("hv_netvsc", "virtio_net")  # they carry the traffic while the function is away
_BELOW_VMBUS = re.compile(r"(?i)/[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}/pci")
_ORACLE = b"OracleCloud.com"
_ROUTE_BYTES = 16 << 10  # default routes come first


def may_be_vm_port(profile: Profile, function: PciFunction) -> bool:
    """Whether it is an Ethernet virtual function without a parent, which only a guest sees."""
    return (
        function.physical_function is None
        and function.class_code.startswith(_ETHERNET)
        and matches(function.device_id or "", profile.pci.virtual_functions)
    )


def is_on_hyper_v(function: PciFunction) -> bool:
    """Whether it is below VMBus, where each Ethernet function has a synthetic interface, enslaved or not."""
    return bool(_BELOW_VMBUS.search(function.path))


def carries_vm_network(host: HostRoot, function: PciFunction) -> bool:
    net = host.inside(function.path).at("net")
    interfaces = net.names() or []
    if any(net.link_name(f"{name}/master/device/driver") in _PARAVIRTUAL_DRIVERS for name in interfaces):
        return True
    # Oracle's cloud has RDMA networks on bare metal only.
    if host.excerpt("/sys/class/dmi/id/chassis_asset_tag", _oracle_tag):
        return True
    masters = (net.link_name(f"{name}/master") for name in interfaces)
    route = text_of(host.excerpt("/proc/net/route", _default_route, _ROUTE_BYTES)) or ""
    return route.partition("\t")[0] in {*interfaces, *masters}


def _oracle_tag(file: BinaryIO) -> bytes:
    """Keeps only Oracle's asset tag. Any other may identify the machine, so it stays out of snapshots."""
    return _ORACLE if file.read(64).strip() == _ORACLE else b""


def _default_route(file: BinaryIO) -> bytes:
    """The default route of lowest metric, without its gateway. Fabric NICs may have others, from DHCP."""
    rows = (line.split() for line in file.read().splitlines())
    defaults = [row for row in rows if len(row) > 7 and row[1] == row[7] == b"00000000" and row[6].isdigit()]
    best = min(defaults, key=lambda row: int(row[6]), default=None)
    return best[0] + b"\t00000000\t00000000\t0003\t0\t0\t0\t00000000\n" if best else b""
