"""The interfaces that the node itself depends on."""

from __future__ import annotations

import socket
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from probes.root import HostRoot

_NET = "/sys/class/net"


def essential_interfaces(
    host: HostRoot, api_server: str | None, own_addresses: Collection[str]
) -> dict[str, str]:
    """Interface -> what it carries. Routes are those of our network namespace, the host's. Raises OSError."""
    from pyroute2 import IPRoute, NetlinkError  # imported late: it takes 25 MiB, which an idle agent saves

    try:
        with IPRoute() as netlink:
            names = {link["index"]: link.get("ifname") for link in netlink.get_links()}
            homes = [each["index"] for each in netlink.get_addr() if each.get("address") in own_addresses]
            families = socket.AF_INET, socket.AF_INET6
            defaults = [
                r for family in families for r in netlink.get_routes(family=family) if not r["dst_len"]
            ]
            addresses = (
                {str(info[4][0]) for info in socket.getaddrinfo(api_server, None)} if api_server else ()
            )
            to_server = [
                route for address in addresses for route in _route_to(netlink, address, NetlinkError)
            ]
    except NetlinkError as error:
        raise OSError(*error.args) from None
    purposes = {
        "the Node's address": homes,
        "the API server's traffic": list(_exits(to_server)),
        "the default route": list(_exits(defaults)),
    }
    direct = {names[index]: purpose for purpose, some in purposes.items() for index in some if index in names}
    return with_members(host, direct)


def _route_to(netlink: Any, address: str, unreachable: type[Exception]) -> list[Any]:
    try:
        return list(netlink.route("get", dst=address))
    except unreachable:  # such as the IPv6 address of a server, from a host without IPv6
        return []


def _exits(routes: Iterable[Any]) -> Iterator[int]:
    for route in routes:
        yield from (hop["oif"] for hop in route.get("multipath") or ())
        if route.get("oif"):
            yield route.get("oif")


def with_members(host: HostRoot, direct: dict[str, str]) -> dict[str, str]:
    """Adds the member interfaces of each bond, VLAN and bridge."""
    found = dict(direct)
    for top, purpose in direct.items():
        pending = [top]
        while pending:
            interface = host.at(f"{_NET}/{pending.pop()}")
            members = interface.names(".", "lower_*")
            if not members and not interface.exists("device") and top != "lo":
                # An Open vSwitch bridge does not say which ports are its own.
                members = host.names(f"{_NET}/ovs-system", "lower_*")
            for name in {each.removeprefix("lower_") for each in members or ()} - found.keys():
                found[name] = f"{purpose}, as part of {top}"
                pending.append(name)
    return found
