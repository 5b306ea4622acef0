"""Describes the accelerators as Slurm's generic resources (GRES). No I/O."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from agent.decide.affinity import links_between
from agent.decide.offers import model_of
from agent.decide.partitions import partitions_of
from agent.persistence.memory import Card
from agent.state import NodeState
from probes.cpus import Socket
from probes.document import Section
from probes.facts import Device
from probes.nodes import DeviceNode

_USUAL_NAME = "gpu"  # the only one for which Slurm has --gpus and sets variables
_NO_VARIABLES = "no_gpu_env"  # without a flag, Slurm sets every vendor's environment variables


class Gres(Section, frozen=True):
    address: str
    name: str
    type: str
    files: tuple[str, ...]
    cores: str | None  # None: unknown, so Slurm may use any core
    links: tuple[int, ...]
    flags: tuple[str, ...]

    def line(self, node: str | None) -> str:
        """The gres.conf line. Several device nodes go in MultipleFiles: `File=a,b` would be two devices."""
        fields = {
            "NodeName": node,
            "Name": self.name,
            "Type": self.type,
            "MultipleFiles" if len(self.files) > 1 else "File": ",".join(self.files),
            "Cores": self.cores,
            "Links": ",".join(map(str, self.links)),
            "Flags": ",".join(self.flags),
        }
        return " ".join(f"{key}={value}" for key, value in fields.items() if value)


def left_out(state: NodeState) -> dict[str, str]:
    """By address, why a card has no line."""
    reasons = {}
    for card in (place.device for place in state.diagnosis.topology.accelerators):
        address, nodes = str(card.address), [node for node in card.nodes if node.required]
        if not nodes or not all(node.usable for node in nodes):
            reasons[address] = "its device node is missing, and slurmd would not start; run `accelnode load`"
        elif partitions_of(card, state.cards.get(address, Card(card.vendor))) is not None:
            reasons[address] = "it is partitioned, which Slurm handles only with its own AutoDetect"
        elif why := card.pending or card.virtual:
            reasons[address] = why
    return reasons


def resources(
    state: NodeState, sockets: Sequence[Socket], near: Mapping[str, frozenset[int]]
) -> Iterator[Gres]:
    """A Gres for each usable card or chip, in bus order. `near` has each card's local CPUs, by address."""
    unusable, places = left_out(state), state.diagnosis.topology.accelerators
    cards = {str(p.device.address): p.device for p in places if str(p.device.address) not in unusable}
    several = len({place.device.vendor for place in places}) > 1
    names = {address: _name(state, card) if several else _USUAL_NAME for address, card in cards.items()}
    types = {address: _type(card, state.cards.get(address)) for address, card in cards.items()}
    order = list(types.values())
    for address, card in cards.items():
        # Slurm numbers the devices of one name, and groups them by type first.
        alike = sorted(
            (at for at in cards if names[at] == names[address]), key=lambda at: order.index(types[at])
        )
        flags = {flag for at in alike for flag in state.facts.profile_of(cards[at]).slurm_flags}
        chips = [(at, chip) for at in alike for chip in _chips(cards[at])]
        for own in _chips(card):
            yield Gres(
                *(address, names[address], types[address]),
                files=tuple(node.path for node in own if node.required),
                cores=_cores(sockets, near.get(address, frozenset())),
                links=tuple(
                    -1
                    if (at, chip) == (address, own)
                    else int(at == address) or links_between(address, at, state.cards)
                    for at, chip in chips
                ),
                flags=tuple(sorted(flags or [_NO_VARIABLES])) if names[address] == _USUAL_NAME else (),
            )


def _chips(card: Device) -> list[tuple[DeviceNode, ...]]:
    """The device nodes of each chip of the card, or of the whole card if it has no separate chips."""
    return [unit.nodes for unit in card.units] or [card.nodes]


def slurm_conf(lines: Sequence[Gres]) -> dict[str, str]:
    """The values of GresTypes and Gres that slurm.conf needs for these lines."""
    counts = Counter(f"{each.name}:{each.type}" for each in lines)
    return {
        "GresTypes": ",".join(dict.fromkeys(each.name for each in lines)),
        "Gres": ",".join(f"{kind}:{count}" for kind, count in counts.items()),
    }


def _name(state: NodeState, card: Device) -> str:
    """The GRES name on a host with several vendors. Sharing a name would mix their device numbers."""
    # If two vendors want the same name, the older one keeps it: the one whose profile is not replaceable.
    profiles = sorted(
        (v.profile for v in state.facts.vendors if not v.profile.provides_rdma), key=lambda p: p.replaceable
    )
    words = {p.name: _word(p.resource.name.rpartition("/")[2] if p.resource else p.name) for p in profiles}
    word = words.get(card.vendor)
    first = next((name for name, each in words.items() if each == word), None)
    return word if word and first == card.vendor else _word(card.vendor)


def _type(device: Device, card: Card | None) -> str:
    """The GRES type, spelt as Slurm's AutoDetect does. Slurm would read a leading digit as a count."""
    word = _word(f"{model_of(card, device)} {device.attributes.get('shape', '') if device.units else ''}")
    return word if word[:1].isalpha() else _word(f"{device.vendor} {word}")


def _word(text: str) -> str:
    return re.sub("[^-a-z0-9]+", "_", text.lower()).strip("_")[:64]


def _cores(sockets: Sequence[Socket], cpus: frozenset[int]) -> str | None:
    """The Cores value, in Slurm's indices. It covers whole sockets, or slurmctld would drain the node."""
    shapes = {(len(socket), len(core)) for socket in sockets for core in socket}
    if len(shapes) != 1:
        return None
    size, ranges = len(sockets[0]), list[list[int]]()
    for index, socket in enumerate(sockets):
        if len(sockets) == 1 or any(cpus & core for core in socket):
            if not ranges or ranges[-1][1] != index * size - 1:
                ranges.append([index * size, 0])
            ranges[-1][1] = (index + 1) * size - 1
    return ",".join(f"{first}-{last}" if last > first else str(first) for first, last in ranges) or None
