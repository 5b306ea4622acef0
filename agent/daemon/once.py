"""The daemon's loop for one-shot commands: run once, or until there is nothing left to do."""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Collection
from contextlib import closing
from itertools import chain

from msgspec.structs import replace

from agent.concurrency.threads import in_thread
from agent.configuration.settings import DEFAULT_STATE_DIR, Settings
from agent.daemon.act import Actor
from agent.daemon.situation import recall, situation_of
from agent.decide.actions import CheckFirmware
from agent.decide.node import Situation, decide
from agent.local.store import Store
from agent.persistence.memory import Memory
from agent.snapshot.context import read_context
from agent.state import KubeletFacts, NodeState, Sample, Scan
from agent.telemetry.log import LogFollower
from agent.telemetry.sampler import Sampler
from modules.firmware import check_firmware
from modules.modprobe import Load
from probes.facts import HostFacts, VendorFacts
from probes.root import HostRoot
from probes.unknown import Unreadable

_log = logging.getLogger(__name__)


def _store(settings: Settings) -> Store | None:
    """The state file to read. None means to use the memory recorded in the snapshot."""
    if not settings.host.live:
        store = Store(settings.state_dir) if settings.state_dir else None
        return store if store and store.path.exists() else None
    if settings.state_dir not in (None, DEFAULT_STATE_DIR) or os.path.isdir(DEFAULT_STATE_DIR):
        return Store(settings.state_dir or DEFAULT_STATE_DIR)
    return Store(settings.host.locate(str(DEFAULT_STATE_DIR)))  # a container with only the host's root


def remembered(settings: Settings) -> Memory:
    store = _store(settings)
    memory = store.recall() if store else read_context(settings.host).memory
    if isinstance(memory, Unreadable):
        _log.warning("%s, so holds and earlier faults are unknown", memory.why)
        return Memory()
    return memory


def as_last_chosen(settings: Settings) -> Settings:
    """The settings that the Node's labels chose when the agent last read them. A command reads no Node."""
    if settings.by_node is None:
        return settings
    choice = settings.by_node.recall(last := remembered(settings).choice)
    return settings.following(choice if choice.known else settings.by_node.without_cluster(last))


def _situation(
    settings: Settings, facts: HostFacts, memory: Memory, kubelet: KubeletFacts | None = None
) -> Situation:
    own = recall(settings, memory, kubelet)
    if settings.config_path is None and memory.choice:  # a snapshot's settings already reflect the choice
        settings = replace(settings, choice=memory.choice)
    return situation_of(settings, facts, own, kubelet=kubelet, as_recorded=_store(settings) is None)


def scan_once(settings: Settings, *, ask_kubelet: bool = False, opens_devices: bool = True) -> Scan:
    """Observes and decides, changing nothing. The state file and the kubelet stand in for a daemon."""
    facts = settings.observer().observe()
    memory = remembered(settings).in_boot(facts.kernel.boot_id)
    runs_tools = opens_devices and os.geteuid() == 0
    if facts.live and not runs_tools and not memory.boot.firmware:
        facts = replace(facts, vendors=tuple(replace(v, has_firmware_tool=False) for v in facts.vendors))
    situation = _situation(settings, facts, memory, _kubelet(settings, facts) if ask_kubelet else None)
    memory = _with_firmware(settings, situation, memory) if runs_tools else memory
    # A snapshot stores the samples and the log's incidents, so do not record the files they come from.
    host = replace(settings.host, recording=None)
    with closing(LogFollower(host, settings.profiles, memory.boot.log)) as log:
        log.read()
        first = decide(replace(situation, log=log.take(), samples={}), memory)
        samples = asyncio.run(_sample(settings, host, first.state, opens_devices))
        log.read()  # a card that cannot initialise logs that when first opened, which sampling just did
        situation = replace(situation, log=log.take())
    if situation.kubelet and settings.kubelet:
        situation = replace(situation, kubelet=_with_registrations(situation.kubelet, first.state, memory))
    memory = memory.with_boot(faults=first.memory.boot.faults, log=first.memory.boot.log)
    last = decide(replace(situation, samples=samples), memory)
    return Scan(last.state, memory, situation.kubelet, samples, last.memory)


def _with_firmware(settings: Settings, situation: Situation, memory: Memory) -> Memory:
    """Adds the firmware checks' results to memory. As in the daemon, no tool runs on a held card."""
    if not any(vendor.has_firmware_tool for vendor in situation.facts.vendors):
        return memory
    for action in chain.from_iterable(decide(situation, memory).actions.values()):
        if isinstance(action, CheckFirmware):
            answers = asyncio.run(check_firmware(settings.host, action.facts))
            memory = memory.with_boot(firmware={**memory.boot.firmware, **answers})
    return memory


async def _sample(settings: Settings, host: HostRoot, state: NodeState, opens: bool) -> dict[str, Sample]:
    recorded = read_context(host).samples

    async def sample(vendor: VendorFacts) -> Sample:
        sampler = Sampler(host, opens_devices=opens)
        try:
            return recorded.get(vendor.name) or await sampler.sample(
                vendor, settings.config.metrics.timeout_seconds
            )
        finally:
            await sampler.close()

    vendors = state.readable
    return dict(zip(vendors, await asyncio.gather(*map(sample, vendors.values())), strict=True))


def _kubelet(settings: Settings, facts: HostFacts) -> KubeletFacts | None:
    if settings.kubelet is None:
        return read_context(settings.host).kubelet
    if not facts.vendors or (facts.live and os.geteuid() != 0):
        return None
    from agent.kubelet.scan import locate, scan_kubelet

    host = replace(settings.host, recording=None)
    return asyncio.run(
        scan_kubelet(locate(settings.kubelet, host), host, settings.config.container_toolkit.socket)
    )


def _with_registrations(seen: KubeletFacts, state: NodeState, memory: Memory) -> KubeletFacts:
    """Infers the agent's registrations from its sockets, its state file and the kubelet's device counts."""
    engaged, registered, errors = set(), set(), dict(seen.errors)
    for vendor, offer in ((each, offer) for each in state.vendors for offer in each.offers):
        resource, last = offer.resource, memory.boot.reported.get(f"{vendor.name}.device-plugin")
        if offer.name not in seen.own_sockets:
            errors[resource] = "no agent listens for it"
            continue
        engaged.add(resource)
        if last and last.reason == "not-registered":
            errors[resource] = memory.boot.unregistered.get(resource) or "the agent's last attempt failed"
        elif (
            seen.allocatable is None
            or resource in seen.allocatable
            or (last and last.reason == "withholding")
        ):
            registered.add(resource)
        else:
            errors[resource] = "the agent listens, but the kubelet counts no such device"
    return replace(seen, engaged=frozenset(engaged), registered=frozenset(registered), errors=errors)


async def load_once(settings: Settings, vendors: Collection[str], *, force: bool, dry_run: bool) -> NodeState:
    """Tries each module once, despite past failures. `vendors` limits it to those and their RDMA stack."""
    observer = settings.observer(hurried=True)
    memory = remembered(settings).with_boot(modules={}, firmware={})
    actor = Actor(settings.host, settings.config.modules.timeout_seconds, lambda: None, lambda *_: None)
    tried: set[object] = set()
    while True:
        memory = actor.absorb(memory)
        facts = await in_thread(observer.observe)
        decision = decide(replace(_situation(settings, facts, memory), force_peermem=force), memory)
        memory, actions = decision.memory, {}
        for vendor in involved(decision.state, vendors):
            for action in decision.actions.get(vendor, ()):
                key = (vendor, action.module if isinstance(action, Load) else type(action))
                if key not in tried:
                    tried.add(key)
                    actions[vendor] = [action]
                    break
        if dry_run or not actions:
            return decision.state
        actor.start(actions)
        await actor.finish()


def involved(state: NodeState, asked: Collection[str]) -> list[str]:
    """The vendors asked for, or all, plus the RDMA vendors if their peer memory needs them."""
    needs_rdma = any(s.vendor in asked and s.part == "peermem" and s.state != "skipped" for s in state.steps)
    return [
        vendor.name
        for vendor in state.facts.vendors
        if not asked or vendor.name in asked or (needs_rdma and vendor.profile.provides_rdma)
    ]
