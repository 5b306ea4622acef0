"""Plans which cards and RDMA ports to test, through which library, and which to skip and why."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from agent.configuration.expect import Expect, ExpectedCards
from agent.configuration.schema import Config
from agent.decide.acceptance import results
from agent.decide.acceptance.expectation import assign
from agent.decide.acceptance.inventory import inventory_of
from agent.decide.affinity import affinity_of
from agent.persistence.memory import Check
from agent.state import NodeState
from probes.cpus import cpus_near
from probes.facts import Device, VendorFacts
from probes.gpudirect import limit_of, peer_route, uses_peer_api
from probes.libraries import loader_directories
from probes.rdma import RDMA_DEVICES, read_ports
from probes.root import HostRoot
from probes.topology import Place
from probes.versions import Library, find_library

_VERBS = "libibverbs.so.1"
_NO_VERBS = "Install rdma-core on the host: libibverbs1 and ibverbs-providers, or libibverbs."


class PortPlan(Struct, frozen=True):
    library: str
    device: str
    number: int
    kind: tuple[object, ...]  # rates are compared among ports of the same kind
    cpus: tuple[int, ...] = ()
    address: str | None = None  # the NIC's PCI address


class PathPlan(Struct, frozen=True):
    subject: str
    port: PortPlan
    routes: tuple[str, ...]
    kind: tuple[object, ...]
    promised: str | None = None  # the GPUDirect route that the node's labels advertise for this port


class CardPlan(Struct, frozen=True):
    address: str
    vendor: str
    api: str
    library: Library
    kind: tuple[object, ...]
    uuid: str | None = None
    cpus: tuple[int, ...] = ()
    path: PathPlan | None = None
    nearness: Mapping[str, int] = {}  # by address, the affinity score to each other card of the vendor
    expected: ExpectedCards | None = None


class Plan(Struct, frozen=True):
    root: str  # the host root's directory
    cards: tuple[CardPlan, ...]
    untried: tuple[Check, ...] = ()

    @property
    def ports(self) -> dict[str, PortPlan]:
        """The ports that a GPUDirect transfer test will use, by RDMA device."""
        return {c.path.port.device: c.path.port for c in self.cards if c.path and c.path.routes}

    @property
    def addresses(self) -> set[str]:
        """The PCI addresses of the accelerators and NICs that the tests will open."""
        nics = (port.address for port in self.ports.values() if port.address)
        return {*(card.address for card in self.cards), *nics}


class _UntriedError(Exception):
    def __init__(self, why: str, remedy: str = "", *, unknown: bool = False) -> None:
        self._why, self._remedy, self._unknown = why, remedy, unknown

    def check(self, name: str, subject: str) -> Check:
        return Check(
            name, subject, "unknown" if self._unknown else "skipped", None, None, self._why, self._remedy
        )


class Planner(Struct):
    host: HostRoot
    state: NodeState
    config: Config
    expect: Expect
    reasons: Mapping[str, str]  # by address, why a card must not be opened
    rdma_device: str | None = None  # test every accelerator with this device, not with its paired NIC
    _untried: list[Check] = []

    def plan(self, chosen: Collection[str]) -> Plan:
        """Plans the tests of the accelerators at the `chosen` PCI addresses."""
        self._untried = []
        places = [each for each in self.state.diagnosis.topology.accelerators if _address(each) in chosen]
        cards = [
            card
            for vendor in self.state.facts.vendors
            for card in self._cards(vendor, [each for each in places if each.device.vendor == vendor.name])
        ]
        return Plan(self.host.directory, tuple(cards), tuple(self._untried))

    def _cards(self, vendor: VendorFacts, places: Sequence[Place]) -> Iterator[CardPlan]:
        rules, state = vendor.profile.check, self.state
        library = self._library(vendor) if places else None
        entries = self._expected(vendor) if places else {}
        affinity = affinity_of(vendor.name, state.diagnosis.topology, state.cards)
        for place in places:
            address, card = _address(place), place.device
            if address in self.reasons:
                untried = _UntriedError(self.reasons[address])
            elif rules.api is None:
                untried = _UntriedError(rules.skipped or f"no driver library is known for {vendor.name}")
            elif library is None:
                where = " or ".join(rules.libraries) or "its driver library"
                untried = _UntriedError(f"{where} is not installed", "Install it on the host.", unknown=True)
            else:
                remembered = state.cards.get(address)
                yield CardPlan(
                    *(address, vendor.name, rules.api, library, (vendor.name, card.function.device_id)),
                    uuid=card.identity.uuid or (remembered and remembered.traits.get("uuid")) or None,
                    cpus=self._cpus(place),
                    path=self._path(vendor, card),
                    nearness=affinity.get(address, {}),
                    expected=entries.get(address),
                )
                continue
            self._untried.append(untried.check(results.CONTEXT, address))

    def _library(self, vendor: VendorFacts) -> Library | None:
        rules, root = vendor.profile.check, vendor.root.root.path if vendor.root else None
        directories = (*rules.directories, *loader_directories(self.host))
        found = (find_library(self.host, root, name, directories) for name in rules.libraries)
        return next(filter(None, found), None)

    def _expected(self, vendor: VendorFacts) -> dict[str, ExpectedCards]:
        entries = next((each.cards for each in self.expect.vendors if each.name == vendor.name), ())
        inventory = inventory_of(self.state, (), self.config)
        seen = next((each.cards for each in inventory.vendors or () if each.name == vendor.name), ())
        return {address: entries[index] for address, index in assign(entries, seen).items()}

    def _cpus(self, place: Place | None) -> tuple[int, ...]:
        return tuple(sorted(cpus_near(self.host, place.device.function, place.numa_node))) if place else ()

    def _path(self, vendor: VendorFacts, card: Device) -> PathPlan | None:
        facts, pair = self.state.facts, self.state.diagnosis.topology.pair_of(card)
        own = results.rdma_device_of(pair, self.config)
        device = self.rdma_device or own
        subject = results.path_name(card, device) if device else str(card.address)
        nics = (each for each in self.state.diagnosis.topology.nics if device in each.device.rdma_devices)
        nic = next(nics, None)
        cards = (card, nic.device) if nic else (card,)
        try:
            if device is None and vendor.profile.gpudirect.own_ports:
                raise _UntriedError("it uses no NIC of the host")
            if device is None:
                hint = "Name a device with --rdma-device." if self.host.names(RDMA_DEVICES) else ""
                raise _UntriedError("it has no RDMA NIC", hint)
            if limit := limit_of(facts, "none", *cards):
                raise _UntriedError(limit.why)
            port = self._port(device, nic)
        except _UntriedError as untried:
            self._untried += (untried.check(name, subject) for name in results.TRANSFERS.values())
            return None
        verdicts = next(each for each in self.state.vendors if each.name == vendor.name)
        no_dmabuf = limit_of(facts, "no-dmabuf", *cards)
        unreached = verdicts.components["peermem"].message
        if nic and not uses_peer_api(facts.vendor_of(nic.device)):
            unreached = f"the driver of {device} does not reach its memory by address"
        obstacles = {
            "peermem": None if peer_route(facts, vendor, nic.device if nic else None) else unreached,
            "dmabuf": no_dmabuf and no_dmabuf.why,
        }
        for route, why in obstacles.items():
            self._untried += [_UntriedError(why).check(results.TRANSFERS[route], subject)] if why else []
        is_pair = pair is not None and pair.nic is nic
        promises = (path.promise for path in self.state.diagnosis.paths if path.accelerator is card)
        return PathPlan(
            subject,
            port,
            routes=tuple(route for route, why in obstacles.items() if not why),
            kind=(vendor.name, card.function.device_id, *port.kind, pair and is_pair and pair.distance),
            promised=next(promises, None) if is_pair else None,
        )

    def _port(self, device: str, nic: Place | None) -> PortPlan:
        if nic and (why := self.reasons.get(_address(nic))):
            raise _UntriedError(f"{device}: {why}")
        ports = nic.device.ports if nic else read_ports(self.host.at(RDMA_DEVICES), device)
        if not ports:
            raise _UntriedError(f"this host has no RDMA device {device}", unknown=True)
        port = next((p for p in ports if p.device == device and p.up and p.number.isdecimal()), None)
        if port is None:
            raise _UntriedError(f"no port of {device} is active", "Check its cable and `ip link`.")
        library = find_library(self.host, None, _VERBS, loader_directories(self.host))
        if library is None:
            raise _UntriedError(f"{_VERBS} is not installed", _NO_VERBS, unknown=True)
        kind = nic.device.function.device_id if nic else device, port.gigabits
        return PortPlan(
            library.path, device, int(port.number), kind, self._cpus(nic), _address(nic) if nic else None
        )


def _address(place: Place) -> str:
    return str(place.device.address)
