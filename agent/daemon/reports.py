"""The reports that a running agent gives to commands, and that a command makes itself where none runs."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Mapping

import msgspec
from msgspec import Struct

from agent.configuration.settings import Settings
from agent.reporting.documents import Json, diagnosis_json, labels_json, probe_json, topology_json
from agent.state import NodeState
from probes.facts import HostFacts
from probes.pci import DEVICES
from probes.topology import work_out


class Report(Struct, frozen=True):
    body: Json
    warnings: tuple[str, ...] = ()


def blind_spots(settings: Settings, facts: HostFacts) -> Iterator[str]:
    if not facts.bus_readable:
        yield f"{DEVICES} cannot be read under {settings.host.directory}"
    if facts.unreadable:
        yield f"could not identify {', '.join(facts.unreadable)}"
    for name, silence in {**facts.silent_parts, **facts.silent_cards}.items():
        shown = "old" if silence.answered else "incomplete"
        yield f"{name} does not answer, so what is shown of it is {shown}"


def _probe(settings: Settings, facts: HostFacts) -> Report:
    devices = [probe_json(settings.host, d, old=str(d.address) in facts.silent_cards) for d in facts.devices]
    return Report(
        {"devices": devices, "unreadable": list(facts.unreadable)}, (*blind_spots(settings, facts),)
    )


def _topo(settings: Settings, facts: HostFacts) -> Report:
    topology, warnings = work_out(facts, settings.stated_places), list(blind_spots(settings, facts))
    unlisted = [str(p.device.address) for p in (*topology.accelerators, *topology.nics) if not p.stated]
    if settings.topology_file and unlisted:
        warnings.append(f"the topology file does not list {', '.join(unlisted)}")
    return Report(topology_json(topology), tuple(warnings))


def _labels(settings: Settings, state: NodeState) -> Report:
    return Report(labels_json(state), (*blind_spots(settings, state.facts),))


def _check(settings: Settings, state: NodeState) -> Report:
    from agent.decide.acceptance.passive import passive_of

    passive = passive_of(state, settings.profiles, settings.config)
    return Report(msgspec.to_builtins(passive), (*blind_spots(settings, state.facts),))


OF_FACTS: Mapping[str, Callable[[Settings, HostFacts], Report]] = {"probe": _probe, "topo": _topo}
OF_STATE: Mapping[str, Callable[[Settings, NodeState], Report]] = {
    "labels": _labels,
    "check": _check,
    "doctor": lambda _, state: Report(diagnosis_json(state.diagnosis)),
}


def report_on(name: str, settings: Settings, state: NodeState) -> Report:
    return OF_FACTS[name](settings, state.facts) if name in OF_FACTS else OF_STATE[name](settings, state)


def inputs_of(settings: Settings) -> dict[str, list[str]]:
    """The inputs that a report depends on, keyed by command-line option."""
    kubelet = settings.kubelet
    paths = {
        "--host-root": None if settings.host.live else settings.host.directory,
        "--config": settings.config_path and settings.config_path.absolute(),
        "--topology-file": settings.topology_file,
        "--kubelet-dir": kubelet.root if kubelet and kubelet.root_given else None,
    }
    named = {option: [str(path)] for option, path in paths.items() if path}
    profiles = (msgspec.json.encode(each, order="deterministic") for each in settings.profiles)
    return named | {"--vendors-dir": [f"{zlib.crc32(each):x}" for each in profiles]}
