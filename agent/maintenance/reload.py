"""Runs a driver reload step by step from its journal, and rolls back when a step fails.

The first step, stored as "turn", waits for a Lease and assesses the reload. `takes_turn` means that the
reload needs a Lease.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Literal, Protocol

from msgspec.structs import replace

from agent.cluster import cordon
from agent.cluster.api import ApiError
from agent.cluster.reload_leases import ReloadLeases
from agent.cluster.service import ClusterService
from agent.concurrency.tasks import Broadcast, backoff
from agent.concurrency.threads import in_thread
from agent.configuration.settings import Settings
from agent.decide.intents import is_still_asked
from agent.decide.layouts import awaits_layout
from agent.maintenance.assess import Subject, countermanded
from agent.maintenance.install import KILL_AFTER
from agent.maintenance.steps import StepError, Steps
from agent.persistence.memory import RELOAD_STEPS, Memory, Outcome, Reload, ReloadStep
from agent.state import NodeState
from modules.history import forgive
from modules.unload import removal_order

log = logging.getLogger(__name__)

_POLL = 2.0
POLLS_PER_LEASE = 5  # polls per Lease duration; few, as thousands of nodes may be waiting for a Lease
_UNLOAD_PATIENCE = 20.0  # seconds for processes that have just ended to release the module


class _WithdrawnError(StepError):
    pass


class Agent(Protocol):
    settings: Settings
    state: NodeState | None
    memory: Memory
    cycles: Broadcast
    cluster: ClusterService | None

    def hands_off(self, vendor: str) -> bool: ...

    async def commit(self, change: Callable[[Memory], Memory]) -> bool:
        """Applies `change`, waits for a node state decided from it, and returns whether it reached disk."""


def subject_of(agent: Agent, vendor: str) -> Subject | None:
    state, settings = agent.state, agent.settings
    if state is None or (found := state.vendor(vendor)) is None:
        return None
    api = agent.cluster.api if agent.cluster else None
    return Subject(settings.host, settings.config, state, agent.memory, *found, api, settings.node_name)


def leases_of(agent: Agent) -> ReloadLeases | None:
    cluster, settings = agent.cluster, agent.settings
    return ReloadLeases(cluster.api, settings.node_name, settings.config.maintenance) if cluster else None


def cancel(memory: Memory) -> Memory:
    """Cancels the reload, unless unloading has begun: from then on, finishing is the only way back."""
    reload = memory.reload
    if reload is None or reload.failure or not reload.between("turn", "stop"):
        return memory
    return replace(memory, reload=replace(reload, failure="it was cancelled", step=_way_back(reload)))


def dismiss(vendor: str, memory: Memory) -> Memory:
    """Forgets how the last reload ended."""
    outcomes = {name: outcome for name, outcome in memory.boot.reloads.items() if name != vendor}
    return memory.with_boot(reloads=outcomes)


def _way_back(reload: Reload) -> ReloadStep:
    """Returns the step at which to continue after the current one has failed or been cancelled."""
    if reload.between("turn", "evict"):
        return "load" if reload.has_taken_away else "uncordon"
    return "load" if reload.between("stop", "install") else _after(reload.step)


def _ahead(reload: Reload) -> Reload:
    if reload.step == "install":  # a package's scripts may have started a service or loaded the old module
        return replace(reload, step="stop", progress="", installs=False)
    skips = reload.step == "unload" and not reload.installs
    return replace(reload, step="load" if skips else _after(reload.step), progress="")


def _after(step: ReloadStep) -> ReloadStep:
    return RELOAD_STEPS[RELOAD_STEPS.index(step) + 1]


class Reloader:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent

    async def run(self) -> None:
        agent = self._agent
        while True:
            await agent.cycles.until(lambda: agent.state and (agent.memory.reload or self._has_orphan()))
            if (reload := agent.memory.reload) is None:
                await self._undo_orphan()
            elif reload.step == "finish":
                await self._finish(reload)
            else:
                await self._walk(reload)

    async def renew_lease(self) -> None:
        """Keeps renewing the Lease. Runs as its own task, since one step may outlast a Lease."""
        agent = self._agent
        while True:
            await agent.cycles.until(lambda: agent.memory.reload and agent.memory.reload.step != "turn")
            if (reload := agent.memory.reload) and reload.takes_turn and (leases := self._leases):
                with suppress(ApiError):
                    await in_thread(partial(leases.renew, reload.failure))
            await asyncio.sleep(agent.settings.config.maintenance.lease_seconds / 3)

    @property
    def _leases(self) -> ReloadLeases | None:
        return leases_of(self._agent)

    async def _walk(self, reload: Reload) -> None:
        """Retries one step until it is done or has failed, or something else has changed the journal."""
        options, began, tries = reload.options, time.monotonic(), 0
        install_seconds = self._agent.settings.config.maintenance.install_timeout_seconds
        own_patience = {"unload": _UNLOAD_PATIENCE, "install": install_seconds + 2 * KILL_AFTER}
        patience = own_patience.get(reload.step, options.timeout_seconds)
        if reload.installs and reload.between("withdraw", "install") and self._has_rebooted(reload):
            # The host rebooted before the install succeeded, so the old driver may be in use: start over.
            return await self._rewrite(
                reload, replace(reload, step="withdraw", boot_id=self._agent.memory.boot.id)
            )
        while (current := self._agent.memory.reload) and replace(current, progress=reload.progress) == reload:
            try:
                pending = await self._attempt(current)
            except StepError as error:
                if isinstance(error, _WithdrawnError) and not reload.has_taken_away:
                    return await self._close(current, None, str(error))
                if not (reload.stranded and error.driverless):
                    return await self._fail(current, str(error), driverless=error.driverless)
                pending = str(error)
            except (ApiError, OSError) as error:
                pending = str(error)
            if pending is None:
                return await self._advance(current)
            endless = reload.stranded or reload.step in ("turn", "uncordon")
            if not endless and time.monotonic() - began > patience:
                if options.drain and not reload.draining and reload.step in ("evict", "unload"):
                    return await self._rewrite(current, replace(current, step="evict", draining=True))
                message = f"{pending} (after {patience:g} s)"
                return await self._fail(current, message, driverless=reload.between("load", "verify"))
            if pending != current.progress:
                log.info("%s: %s: %s", reload.vendor, reload.step, pending)
                await self._rewrite(current, replace(current, progress=pending))
            tries += 1
            longest = self._agent.settings.config.maintenance.lease_seconds / POLLS_PER_LEASE
            await self._pause(backoff(tries, longest) if reload.step == "turn" else _POLL, reload)
        return None

    def _has_rebooted(self, reload: Reload) -> bool:
        return reload.boot_id != self._agent.memory.boot.id

    async def _pause(self, seconds: float, reload: Reload) -> None:
        """Waits between attempts. A step that depends on the loop resumes at the next node state."""
        agent, state, journal = self._agent, self._agent.state, self._agent.memory.reload
        eager = reload.step in ("withdraw", "load", "verify")
        await agent.cycles.until(
            lambda: agent.memory.reload != journal or (eager and agent.state is not state), seconds
        )

    async def _attempt(self, reload: Reload) -> str | None:
        agent = self._agent
        if (subject := subject_of(agent, reload.vendor)) is None:
            raise StepError(f"this host has no {reload.vendor} card")
        if reload.step == "turn":
            return await self._take_lease(reload, subject)
        if reload.between("withdraw", "unload") and self._has_rebooted(reload):
            return None  # the reboot has already unloaded the old driver
        if reload.between("withdraw", "evict") and (reason := countermanded(subject)):
            raise StepError(reason)
        node = agent.cluster.node if agent.cluster else None
        return await Steps(subject, reload, node, agent.hands_off(reload.vendor)).named(reload.step)()

    async def _take_lease(self, reload: Reload, subject: Subject) -> str | None:
        if not is_still_asked(reload, subject.config, subject.memory):
            raise _WithdrawnError("the request was withdrawn")
        if subject.memory.boot.relayout:
            return "waiting for the MIG layout"
        if reload.takes_turn and (leases := self._leases):
            if reload.vendor in subject.state.policy.holds:
                return "waiting for the hold to be released"
            if reason := await in_thread(leases.take):
                return reason
        plan = await in_thread(partial(subject.assess, reload.options))
        if plan.objections:
            raise StepError("; ".join(plan.objections))
        return None

    async def _advance(self, reload: Reload) -> None:
        agent, ahead = self._agent, _ahead(reload)
        subject = subject_of(agent, reload.vendor)
        if ahead.step == "withdraw":
            ahead = replace(
                ahead,
                boot_id=agent.memory.boot.id,
                draining=reload.options.drain and not reload.options.evict,
                installs=bool(subject and subject.install(reload.options)),
            )
        if ahead.step == "stop" and subject:  # record the services and modules to restore before removing any
            services = await Steps(subject, reload, None, True).running_services()
            modules = removal_order(subject.vendor, subject.state.facts.kernel, subject.state.facts.vendors)
            ahead = replace(
                ahead,
                services=tuple(dict.fromkeys((*reload.services, *services))),
                modules=tuple(dict.fromkeys((*reload.modules, *modules))),
            )
        log.info("%s: reload: %s", reload.vendor, ahead.step)
        await self._rewrite(reload, ahead)

    async def _fail(self, reload: Reload, message: str, *, driverless: bool) -> None:
        if reload.step == "turn" and reload.has_taken_away:  # a retry while the driver is still down
            return await self._rewrite(reload, replace(reload, step="load", failure=message, stranded=True))
        if reload.step == "turn":
            return await self._close(reload, "refused", message)
        failure = f"{reload.failure}; then " if reload.failure else ""
        failure += f"{reload.step}: {message}"
        step = reload.step if driverless else _way_back(reload)
        return await self._rewrite(
            reload, replace(reload, step=step, progress="", failure=failure, stranded=driverless)
        )

    async def _rewrite(self, before: Reload, after: Reload) -> None:
        def change(memory: Memory) -> Memory:
            if memory.reload != before:  # cancelled or replaced meanwhile
                return memory
            memory = replace(memory, reload=after)
            return self._ready_to_load(memory, after) if after.step == "load" != before.step else memory

        # A disruptive step must not begin unless the journal on disk records it.
        if not await self._agent.commit(change) and after.between("withdraw", "install"):
            await self._agent.commit(partial(_abandon, after))
            return
        if after.failure and after.takes_turn and (leases := self._leases):
            with suppress(ApiError):
                await in_thread(partial(leases.renew, after.failure))

    def _ready_to_load(self, memory: Memory, reload: Reload) -> Memory:
        subject = subject_of(self._agent, reload.vendor)
        names = {*reload.modules, *(module.name for module in (subject.vendor.modules if subject else ()))}
        # Forget the recorded driver image, so that the next driver pod is made from the configured one.
        images = {name: image for name, image in memory.driver_images.items() if name != reload.vendor}
        return replace(memory, driver_images=images).with_boot(modules=forgive(memory.boot.modules, names))

    async def _finish(self, reload: Reload) -> None:
        subject = subject_of(self._agent, reload.vendor)
        version = (subject and subject.vendor.driver.version) or "the driver"
        if reload.failure:
            lacking = subject and awaits_layout(subject.verdicts)
            rest = ", without the GPUs that lack their layout" if lacking else ""
            message = f"{reload.failure.rstrip('.')}. The node is back in service{rest}"
            await self._close(reload, "failed", message)
        else:
            await self._close(reload, "done", f"{version} is loaded and verified")

    async def _close(
        self, reload: Reload, result: Literal["done", "refused", "failed"] | None, message: str
    ) -> None:
        """Ends the reload, and releases its Lease or marks it as failed.

        `result` is None for a request that was withdrawn before it began, which records no outcome.
        """
        if leases := self._leases:
            try:
                if result == "failed":
                    await in_thread(partial(leases.renew, reload.failure))
                elif result == "done" or reload.takes_turn:
                    await in_thread(partial(leases.give_up, even_if_failed=result == "done"))
            except ApiError as error:
                if reload.takes_turn and error.status not in (403, 404):
                    return await asyncio.sleep(_POLL)

        def change(memory: Memory) -> Memory:
            outcome = {reload.vendor: Outcome(reload.token, result, message)} if result else {}
            return replace(memory, reload=None).with_boot(reloads=memory.boot.reloads | outcome)

        await self._agent.commit(change)
        return None

    def _has_orphan(self) -> bool:
        """Whether the Node has the agent's cordon without a journal, as after losing the state file."""
        agent = self._agent
        node = agent.cluster.node if agent.cluster else None
        is_marked = node and cordon.MARK in node.annotations and not agent.memory.boot.relayout
        return bool(is_marked and agent.state and agent.state.drivers.done)

    async def _undo_orphan(self) -> None:
        cluster = self._agent.cluster
        if cluster and cluster.node and (write := cordon.uncordon(cluster.node)):
            with suppress(ApiError):  # such as a conflict, if the watch lags behind our own uncordon
                await in_thread(partial(write.send, cluster.api))
                log.warning("undid a cordon that an earlier reload or change of layout had left")
        await asyncio.sleep(_POLL)


def _abandon(reload: Reload, memory: Memory) -> Memory:
    failure = "the journal cannot be written"
    return replace(memory, reload=replace(reload, failure=failure, step=_way_back(reload)))
