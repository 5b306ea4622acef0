"""The daemon's one loop."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection, Coroutine, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from agent.cluster.service import ClusterService
from agent.concurrency.tasks import Broadcast, until_next_tick, wait_for_event
from agent.concurrency.threads import in_thread
from agent.configuration.settings import Settings
from agent.daemon.act import Actor
from agent.daemon.change_log import log_changes
from agent.daemon.config_file import ConfigFile
from agent.daemon.once import involved
from agent.daemon.outputs import FileOutputs
from agent.daemon.services import Services
from agent.daemon.situation import AgentFacts, situation_of
from agent.daemon.wakeups import Wakeups
from agent.decide.actions import Action
from agent.decide.ids import unit_ids
from agent.decide.intents import remember_node
from agent.decide.node import Decision, decide
from agent.decide.unbound import newly_unbound
from agent.local.store import Store
from agent.local.under_test import cards_under_test
from agent.maintenance.reload import Reloader
from agent.metrics.registry import Metrics
from agent.persistence.memory import Memory, NodeChoice, uptime
from agent.reporting.documents import Json, labels_json, status_json
from agent.snapshot.context import read_context, resume
from agent.state import OWN_FAMILY, NodeState
from modules.verdict import Verdict
from probes.kernel import read_boot_id

if TYPE_CHECKING:
    from agent.maintenance.layout.walk import Repartitioner

log = logging.getLogger(__name__)

RESCAN_AT_REST = 30.0
RESCAN_WITHOUT_EVENTS = 5.0
RESCAN_WHILE_WAITING = 2.0  # installers and firmware send no events
RESCAN_SNAPSHOT = 1.0
_FILE_POLL = 2.0
_STALLED_AFTER = 90.0
_FIRST_NODE_PATIENCE = 10.0

Amendment = Callable[[Memory], Memory]


class Daemon:
    def __init__(
        self, settings: Settings, state_dir: Path, run_dir: Path, only: Collection[str] = ()
    ) -> None:
        """With `only`, it is a temporary agent that acts for those vendors and for what `_involved` adds."""
        self.state: NodeState | None = None
        self.metrics = Metrics()
        self.cycles = Broadcast()
        self.settled = False  # the first pass of loading is over, whether or not it succeeded
        self.systemd_stops = False
        self._only = only
        self._config_file = ConfigFile(settings.as_written)
        self.wakeups = Wakeups()
        self.more_outputs: dict[str, Verdict] = {}  # verdicts that the process around the loop adds
        # Called at each file poll, so that the process needs no timer of its own.
        self.on_poll: Callable[[], None] = lambda: None
        self._poll_now, self._config_asked = asyncio.Event(), False
        self._started = self._last_cycle = self._last_scan = time.monotonic()
        store = Store(state_dir)
        recorded = read_context(settings.host)
        memory = store.load() if store.path.exists() else resume(settings.host, recorded.memory, uptime())
        self.memory = memory.in_boot(read_boot_id(settings.host))
        self.cluster: ClusterService | None = None
        # The settings as the file has them, before the Node's labels choose among them.
        self._written = self._config_file.settings
        self.settings = settings = self._written.following(self._choice())
        self._observer = settings.observer(hurried=True)
        self._changes: list[tuple[Amendment, asyncio.Future[bool]]] = []
        self._others_gone: Mapping[str, float] = {}
        self._run_dir, self._under_test = run_dir, frozenset[str]()
        self._files = FileOutputs(store, run_dir, settings.cdi_dir)
        self.actor = Actor(
            settings.host,
            settings.config.modules.timeout_seconds,
            self.wakeups.rescan,
            self.metrics.count_load,
        )
        if settings.cluster:
            self.cluster = ClusterService(
                settings.cluster, settings.config, self.wakeups.rescan, self.metrics.count_request
            )
        self.services = Services(
            self, state_dir, recorded.samples, self.metrics, self.wakeups.rescan, self.wakeups
        )

    @property
    def alive(self) -> bool:
        return time.monotonic() - self._last_cycle < _STALLED_AFTER

    @property
    def shutting_down(self) -> bool:
        """Whether the host is shutting down. A graceful node shutdown ends our pod before systemd begins."""
        ending = self.cluster and self.cluster.node and self.cluster.node.ending_boot
        return self.systemd_stops or (bool(ending) and ending == self.memory.boot.id)

    @property
    def outputs(self) -> dict[str, Verdict]:
        return {
            "config": self._config_file.verdict,
            **self._files.verdicts,
            **self.services.verdicts,
            **self.more_outputs,
        }

    def status(self) -> Json | None:
        return status_json(self.state, self.outputs, self.services.telemetry.samples) if self.state else None

    def page(self) -> bytes:
        from agent.metrics.page import node_page  # the Prometheus client is not needed for a start

        if self.state is None:
            return self.metrics.page()
        telemetry = self.services.telemetry
        return self.metrics.page() + node_page(
            self.state,
            outputs=self.outputs,
            samples=telemetry.samples,
            read_errors=dict(telemetry.read_errors),
            counters=self.services.counters.counters,
            config=self.settings.config.metrics,
            node=self.settings.node_name,
        )

    def hands_off(self, vendor: str) -> bool:
        """Whether no check, library worker or action of ours is using the vendor's driver."""
        cards = (self.memory.cards.get(address) for address in self._under_test)
        nics = [each.name for each in self.state.facts.rdma_vendors] if self.state else []
        tested = any(card and vendor in (card.vendor, *nics) for card in cards)
        return not (tested or vendor in self.services.telemetry.open or self.actor.works_on(vendor))

    async def commit(self, change: Amendment) -> bool:
        """Applies `change` to memory in the next cycle, waits for it, and returns whether it is on disk."""
        done: asyncio.Future[bool] = asyncio.get_running_loop().create_future()
        self._changes.append((change, done))
        self.wakeups.rescan()
        return await asyncio.shield(done)

    @property
    def is_stored(self) -> bool:
        return self._files.works("state-file")

    async def refreshed(self) -> NodeState:
        """The node state after a scan that leaves nothing out, as fresh as a command's own would be."""
        self._observer.expire()
        if self.services.kubelet:
            await self.services.kubelet.scan()
        await self.commit(lambda memory: memory)
        assert self.state
        return self.state

    def reread_config(self) -> None:
        self._config_asked = True
        self._poll_now.set()

    async def jobs(self) -> list[Coroutine[Any, Any, None]]:
        """The daemon's tasks, none of which ever returns."""
        reloader = Reloader(self)
        others = await self.services.jobs()
        others += [self._follow_layouts(), *([] if self._only else [self._check_cards()])]
        return [self._loop(), self._follow_files(), reloader.run(), reloader.renew_lease(), *others]

    @cached_property
    def repartitioner(self) -> Repartitioner:
        from agent.maintenance.layout.walk import Repartitioner  # few hosts need it

        return Repartitioner(self, self._only)

    async def _follow_layouts(self) -> None:
        await self.cycles.until(lambda: self.state and (self.memory.boot.layouts or self.memory.layouts))
        await self.repartitioner.run()

    async def _check_cards(self) -> None:
        await self.cycles.until(lambda: self.state and self.state.checks_due)
        from agent.daemon.automatic_check import check_when_due

        await check_when_due(self, self._run_dir)

    async def _follow_files(self) -> None:
        while True:
            await wait_for_event(self._poll_now, until_next_tick(_FILE_POLL))
            asked, self._config_asked = self._config_asked, False
            if await self._config_file.refresh(force=asked) or asked:
                self.wakeups.rescan()
            await self.services.follow_counters()
            self.on_poll()
            if self._files.state_file_lost or cards_under_test(self._run_dir) != self._under_test:
                self.wakeups.decide()

    def _choice(self) -> NodeChoice:
        by_node, last = self._written.by_node, self.memory.choice
        if by_node is None:
            return NodeChoice()
        if self.cluster and self.cluster.node and self.state:
            # With our own labels as they are about to be, so that a new Node does not pass through the base.
            labels = labels_json(self.state) | {**self.cluster.node.labels, **self.state.labels[OWN_FAMILY]}
            return by_node.choose(labels, last)
        # A temporary agent without credentials uses the daemon's last choice, if that was made in a cluster.
        if self._written.cluster or (self._only and self.memory.node_labels is not None):
            return by_node.recall(last if self.memory.node_labels is not None else None)
        return by_node.without_cluster(last)

    def _adopt(self, settings: Settings) -> None:
        if (group := settings.choice.group) != self.settings.choice.group:
            log.info("this node is now in %s", f"the group {group}" if group else "no group")
        before, self.settings = self.settings.config, settings
        config = settings.config
        if (before.vendors, before.rdma, before.allocation) != (
            config.vendors,
            config.rdma,
            config.allocation,
        ):
            self._observer = settings.observer(hurried=True)
        self.actor.deadline = config.modules.timeout_seconds
        self.services.configure(config)
        self.wakeups.rescan()

    async def _loop(self) -> None:
        while True:
            edited = self._config_file.settings is not self._written
            self._written = self._config_file.settings
            if (choice := self._choice()) != self.settings.choice or edited:
                self._adopt(self._written.following(choice))
            changes, self._changes = self._changes, []
            decision = await self._cycle([change for change, _ in changes], self.wakeups.take())
            self._last_cycle = time.monotonic()
            for _, done in changes:
                done.set_result(self._files.works("state-file", "cdi"))
            self.cycles.notify()
            await self.wakeups.wait(self._next_scan(decision))

    async def _cycle(self, changes: list[Amendment], changed: Collection[str] | None) -> Decision:
        """One cycle of the loop. It rereads the devices in `changed`, or the whole host if that is None."""
        settings, services, before = self.settings, self.services, self.memory
        memory, samples = self.actor.absorb(before) if changed is None else before, services.telemetry.samples
        for change in changes:
            memory = change(memory)
        if self.state and changed is not None and not changed:
            facts = self.state.facts
        else:
            facts = await in_thread(partial(self._observer.observe, changed))
        if self.state and (unbound := newly_unbound(self.state.facts, facts)):
            services.withdraw(self.state, unbound)
            await asyncio.sleep(0)  # let the kubelet's streams send it now, as a decision takes milliseconds
        kubelet = services.kubelet_facts
        cdi_directory = settings.host_cdi_dir if self._files.works("cdi") else None
        self._under_test = cards_under_test(self._run_dir)
        own = AgentFacts(
            cdi_directory,
            services.toolkit.verdict,
            services.dra_trouble,
            self._others_gone,
            self.shutting_down,
            self._under_test,
        )
        situation = situation_of(
            settings, facts, own, kubelet=kubelet, samples=samples, log=services.log.take()
        )
        decision = decide(situation, self._with_node(memory))
        state, memory, self._others_gone = decision.state, decision.memory, decision.rivals_gone

        # A new id or CDI spec must be on disk before the kubelet hears of it. Any other change, such as a
        # device turning unhealthy, is published without waiting for the disk.
        write_files = partial(self._files.write, state, memory, settings.config.labels)
        old_specs = self.state.specs if self.state else {}
        files_first = _ids(memory) != _ids(before) or any(
            spec and not old_specs.get(name) for name, spec in state.specs.items()
        )
        if files_first:
            await in_thread(write_files)
        services.publish(state, decision.changes, kubelet)
        actions = {name: decision.actions.get(name, ()) for name in self._involved(state, memory)}
        if changed is None:
            self._last_scan = time.monotonic()
        if not self._awaits_node(memory):
            self._act(actions, on_fresh_facts=changed is None)
        if not files_first:
            await asyncio.sleep(0)  # the kubelet's streams go first: a thread would keep the GIL from them
            await in_thread(write_files)
        if self._files.works("cdi") != (situation.cdi_directory is not None) and settings.cdi_dir:
            self.wakeups.decide()
        log_changes(self.state, state, decision.changes)
        self.state, self.memory = state, memory
        return decision

    def _act(self, actions: Mapping[str, Sequence[Action]], *, on_fresh_facts: bool) -> None:
        if on_fresh_facts:
            self.actor.start(actions)
            self.settled |= not self.actor.busy
        elif self.actor.due(actions):
            self.wakeups.rescan()

    def _involved(self, state: NodeState, memory: Memory) -> list[str]:
        """The vendors to act for. A temporary agent adds those whose peer memory its reload has unloaded."""
        removed = memory.reload.modules if memory.reload and self._only else ()
        return involved(
            state, {*self._only, *(step.vendor for step in state.steps if step.module in removed)}
        )

    def _with_node(self, memory: Memory) -> Memory:
        if (choice := self.settings.choice).known:
            memory = replace(memory, choice=choice if self.settings.by_node else None)
        if self.cluster is None:  # a temporary agent without credentials must keep what the daemon knew
            return memory if self._only else replace(memory, node_labels=None, node_annotations={})
        node = self.cluster.node
        return (
            remember_node(memory, self.settings.profiles, node.labels, node.annotations) if node else memory
        )

    def _awaits_node(self, memory: Memory) -> bool:
        """Whether a first start still waits for the Node, which may say to keep off a driver."""
        return self.settings.lacks_node(memory) and time.monotonic() - self._started < _FIRST_NODE_PATIENCE

    def _next_scan(self, decision: Decision) -> float:
        waiting = any(verdict.state == "waiting" for verdict in decision.state.components.values())
        if not self.settings.host.live:
            rest = RESCAN_SNAPSHOT
        elif waiting or not decision.state.facts.is_complete or self._awaits_node(decision.memory):
            rest = RESCAN_WHILE_WAITING
        elif self.services.events.listening and decision.state.drivers.done:
            rest = RESCAN_AT_REST
        else:
            rest = RESCAN_WITHOUT_EVENTS
        due = math.inf if decision.wake_at is None else time.monotonic() + decision.wake_at - uptime()
        return min(self._last_scan + rest, due)


def _ids(memory: Memory) -> dict[str, tuple[str | None, ...]]:
    return {address: (card.id, *unit_ids(card)) for address, card in memory.cards.items()}
