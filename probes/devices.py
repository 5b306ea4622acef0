"""From a vendor's PCI functions to its devices: role, identity and nodes."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Annotated, BinaryIO

from msgspec import Struct
from msgspec.structs import asdict, replace

from probes.attributes import completed, describe_cards, minors_in
from probes.card_nodes import minors_named, nodes_in, own_nodes, units_of
from probes.card_reads import CardReads
from probes.display import display_cards
from probes.document import Section, shaped
from probes.facts import Device, Unit, is_reserved
from probes.imex import Imex
from probes.kernel import Kernel
from probes.nodes import DeviceNode, listed_nodes
from probes.pci import PciAddress, PciFunction
from probes.profile import Node, Profile, Role
from probes.rdma import RdmaPort, read_ports
from probes.root import HostRoot
from probes.shapes import HostPath, NodePath
from probes.slow_reads import SlowReads
from probes.vendors.profiles import reader_for
from probes.vendors.reader import Description, Identity
from probes.vm_ports import carries_vm_network, is_on_hyper_v, may_be_vm_port
from probes.vpd import digest_of

_ADDRESS = r"([0-9a-f]{1,8}:)?[0-9a-f]{2}:[01][0-9a-f]\.[0-7]"
_UUID = r"([a-z]+-)?[0-9a-f]{8}(-[0-9a-z]{4}){3}-[0-9a-z]{12}"
_VPD_BYTES = 4096
_VPD_DEADLINE = 15.0  # even a healthy card can take seconds; the scan goes on meanwhile

AddressText = Annotated[str, shaped(_ADDRESS, "a PCI address, such as 0000:3b:00.0", lower=True)]
CardName = Annotated[str, shaped(f"{_ADDRESS}|{_UUID}", "a PCI address or a UUID", lower=True)]
IncludedCard = Annotated[
    str, shaped(f"{_ADDRESS}|[0-9a-f]{{4}}", "a PCI address or a device id", lower=True, prefix="0x")
]
ImageName = Annotated[str, shaped(r"(?a)\w[-\w./:@]{0,254}", "a container image's name")]


class SiteFacts(Section, frozen=True, kw_only=True):
    """What an administrator knows of a vendor's hardware here, and the host cannot tell."""

    enabled: bool = True
    exclude: tuple[CardName, ...] = ()
    driver_root: HostPath | None = None
    driver_image: ImageName | None = None
    device_nodes: dict[AddressText, tuple[NodePath, ...]] = {}
    shared_nodes: tuple[NodePath, ...] = ()
    cdi_hooks: bool = False
    include: tuple[IncludedCard, ...] = ()
    imex: Imex = Imex()

    def includes(self, function: PciFunction) -> bool:
        """Whether `include` lists the function, which overrides taking it for a display card or a VM port."""
        return any(
            name == function.device_id or PciAddress.parse(name) == function.address for name in self.include
        )

    def role_of(self, profile: Profile, function: PciFunction) -> Role | None:
        if function.vendor_id != profile.pci.vendor:
            return None
        ids = function.class_code, function.device_id, function.subsystem_id
        return profile.role_of(*ids, included=self.includes(function))

    def nodes_of(self, address: PciAddress) -> list[Node] | None:
        listed = (paths for name, paths in self.device_nodes.items() if PciAddress.parse(name) == address)
        return next((list(map(Node, paths)) for paths in listed), None)

    def excludes(self, address: str, uuid: str | None) -> bool:
        place = PciAddress.parse(address)
        return any(PciAddress.parse(name) == place or name == (uuid or "").lower() for name in self.exclude)


def is_sought(profile: Profile, sites: Mapping[str, SiteFacts]) -> bool:
    return not profile.opt_in or (profile.name in sites and sites[profile.name].enabled)


class _Layout(Struct, frozen=True):
    """What the driver has made for a function."""

    rdma_devices: tuple[str, ...] = ()
    interfaces: tuple[str, ...] = ()
    nodes: tuple[DeviceNode, ...] = ()
    partitions: Mapping[str, tuple[DeviceNode, ...]] = {}
    units: tuple[Unit, ...] = ()


def read_devices(
    host: HostRoot,
    kernel: Kernel,
    profile: Profile,
    functions: tuple[PciFunction, ...],
    site: SiteFacts,
    slow: SlowReads,
    reads: CardReads | None = None,
) -> tuple[Device, ...]:
    reads = reads or CardReads(slow)
    roles, digests = _roles(host, profile, functions, site, reads)
    if not roles:
        return ()
    reader = reader_for(profile)
    named = {str(function.address): function for function in roles}
    ours = {name: function for name, function in named.items() if not is_reserved(function)}
    driven = {name: f for name, f in ours.items() if roles[f] == "accelerator" and f.driver}
    identities = dict.fromkeys(driven, Identity(final=False)) | reads.gather(
        "identity",
        {name: partial(reader.identity, host, function.address) for name, function in driven.items()},
        final=lambda identity: identity.final,
        versions={name: function.binding for name, function in driven.items()},
        takes_lock=False,  # the device's lock is not involved, and the card's nodes depend on this read
    )
    cards = {name: f for name, f in ours.items() if roles[f] in ("accelerator", "nic")}
    descriptions = describe_cards(
        host, profile, reader, {n: f for n, f in cards.items() if f.driver}, driven, reads
    )
    for name, description in descriptions.items():
        if (given := site.nodes_of(named[name].address)) is not None and "minor" in profile.attributes:
            numbers = {"minor": " ".join(map(str, minors_named(profile, (node.path for node in given))))}
            descriptions[name] = replace(description, attributes={**description.attributes, **numbers})
    identities |= {n: completed(identities.get(n, Identity()), each) for n, each in descriptions.items()}
    networked = {name: f for name, f in cards.items() if roles[f] == "nic" or profile.gpudirect.own_ports}
    ports = reads.gather("ports", {name: partial(_ports, host, f) for name, f in networked.items()})

    def read_layout(name: str) -> _Layout:
        function, identity = named[name], identities.get(name, Identity())
        entry, role = host.inside(function.path), roles[function]
        description, given = descriptions.get(name, Description()), site.nodes_of(function.address)
        nodes: tuple[DeviceNode, ...] = ()
        units: tuple[Unit, ...] = ()
        listed, minors = profile.nodes.per_device, minors_in(description.attributes.get("minor"))
        if name in cards and given is not None and len(minors) < 2:
            nodes = tuple(listed_nodes(entry, kernel, given, identity.minor))
        elif name in cards:
            units = units_of(entry, kernel, listed, minors, description.partitions)
            nodes = nodes_in(units) if units else own_nodes(entry, kernel, listed, identity.minor)
        return _Layout(
            rdma_devices=tuple(entry.names("infiniband") or ()),
            interfaces=tuple(entry.names("net") or ()) if role == "nic" else (),
            nodes=nodes,
            units=units,
            partitions={
                partition: tuple(
                    node
                    for minor in minors
                    for node in listed_nodes(entry, kernel, profile.nodes.per_partition, minor)
                )
                for partition, minors in reader.partitions(host, identity).items()
            },
        )

    layouts = reads.gather("layout", {name: partial(read_layout, name) for name in named}, takes_lock=False)
    devices = []
    for name, function in named.items():
        identity, layout = identities.get(name, Identity()), layouts.get(name, _Layout())
        description = descriptions.get(name, Description())
        devices.append(
            Device(
                function=function,
                vendor=profile.name,
                role=roles[function],
                model=identity.product or profile.models.get(function.device_id or ""),
                identity=identity,
                ports=ports.get(name, ()),
                excluded=site.excludes(name, identity.uuid),
                vpd_digest=digests.get(name, b""),
                attributes=description.attributes,
                pending=description.pending,
                virtual=description.virtual,
                **asdict(layout),
            )
        )
    guessed: dict[PciAddress, Role] = dict.fromkeys(display_cards(profile, devices), "display")
    guessed |= dict.fromkeys(_vm_ports(host, profile, devices, reads), "vm-network")
    return tuple(
        replace(d, role=guessed[d.address]) if d.address in guessed and not site.includes(d.function) else d
        for d in devices
    )


def _vm_ports(host: HostRoot, profile: Profile, devices: list[Device], reads: CardReads) -> list[PciAddress]:
    functions = {
        str(d.address): d.function
        for d in devices
        if d.role == "nic" and may_be_vm_port(profile, d.function) and "infiniband" not in d.link_types
    }
    if not functions:
        return []
    asked = {
        name: partial(carries_vm_network, host, f) for name, f in functions.items() if not is_on_hyper_v(f)
    }
    answers = reads.gather("network", asked, takes_lock=False)
    return [f.address for name, f in functions.items() if name not in asked or answers.get(name)]


def _ports(host: HostRoot, function: PciFunction) -> tuple[RdmaPort, ...]:
    return read_ports(host.inside(function.path).at("infiniband"))


def _roles(
    host: HostRoot, profile: Profile, functions: tuple[PciFunction, ...], site: SiteFacts, reads: CardReads
) -> tuple[Mapping[PciFunction, Role], Mapping[str, bytes]]:
    """Each function's role, and the VPD digests that tie NICs to their Data Direct functions."""
    roles = {function: role for function in functions if (role := site.role_of(profile, function))}
    marker, rules = (profile.pci.fabric_management_vpd or "").encode(), profile.gpudirect.data_direct
    keyword = rules.vpd_keyword if rules and "data-direct" in roles.values() else None
    if not (marker or keyword):
        return roles, {}
    # Reading VPD queries the card's firmware, so do it once, and never for a card that a VM has.
    askable = {
        str(f.address): f
        for f, role in roles.items()
        if role in ("nic", "data-direct") and not (f.physical_function or is_reserved(f))
    }

    def reduce(file: BinaryIO) -> bytes:
        vpd = file.read()
        return marker if marker and marker in vpd else digest_of(vpd, keyword) if keyword else b""

    found = reads.gather(
        "vpd",
        {
            name: partial(host.excerpt, f"{f.path}/vpd", reduce, _VPD_BYTES, _VPD_DEADLINE)
            for name, f in askable.items()
        },
        final=lambda _: True,
        versions=dict.fromkeys(askable, keyword),
    )
    # Only some functions of a management slot carry the mark.
    slots = {askable[name].address.slot for name, each in found.items() if marker and each == marker}
    return (
        {f: "fabric-management" if f.address.slot in slots else role for f, role in roles.items()},
        {name: each for name, each in found.items() if each and each != marker},
    )
