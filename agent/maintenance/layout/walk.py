"""Compares the cards with the requested MIG layout, and runs a change step by step from its journal."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Protocol

from msgspec.structs import replace

from agent.cluster.api import ApiError
from agent.concurrency.tasks import backoff, first_of
from agent.concurrency.threads import in_thread
from agent.configuration.schema import ReloadOptions
from agent.decide.layouts import partitionable, withheld
from agent.maintenance.assess import Subject
from agent.maintenance.layout import journal
from agent.maintenance.layout.assess import Assessment, Plan, assess, vendor_module
from agent.maintenance.layout.steps import Steps
from agent.maintenance.reload import POLLS_PER_LEASE, Agent, leases_of, subject_of
from agent.maintenance.steps import StepError, running_services
from agent.persistence.memory import LayoutChange, LayoutStatus, Memory
from agent.state import NodeState, VendorState
from modules.policy import keeps_off, left_alone
from probes.text_files import file_stamp

log = logging.getLogger(__name__)

_POLL = 2.0
_RETRY = 60.0  # seconds, after an objection that may be temporary, such as a process with a card open
# Seconds that `apply` waits for ended processes to release a card, and `verify` for a first sample.
_PATIENCE = {"apply": 30.0, "verify": 90.0}


class Daemon(Agent, Protocol):
    async def refreshed(self) -> NodeState: ...


class Repartitioner:
    def __init__(self, agent: Daemon, only: Collection[str] = ()) -> None:
        """With `only`, no other vendor's cards are compared."""
        self._agent = agent
        self._only = only
        self._planning = asyncio.Lock()
        # By vendor: the `_basis` of the last assessment, and when that assessment expires.
        self._judged: dict[str, tuple[object, float]] = {}

    async def run(self) -> None:
        await first_of(self._follow(), self._keep_lease())

    async def command(self, vendor: str, name: str | None, options: ReloadOptions, *, dry_run: bool) -> Plan:
        """Handles `accelnode mig`. Without objections or `dry_run`, `name` becomes the requested layout."""
        agent = self._agent
        async with self._planning:
            subject = await self._fresh_subject(vendor)
            if subject is None:
                return Plan(vendor, name, objections=(f"this host has no {vendor} card",))
            if obstacle := journal.obstacle(subject, name, dry_run=dry_run):
                change = subject.memory.boot.relayout
                return Plan(vendor, name, objections=(obstacle,), under_way=change.name if change else None)
            found = await assess(subject, name, options)
            if name and not (dry_run or found.plan.objections):
                record = await self._recorder(subject, found, options, takes_turn=False)
                await agent.commit(lambda memory: record(journal.commanded(memory, subject, name)))
                self._judged.pop(vendor, None)
            return found.plan

    async def _follow(self) -> None:
        agent = self._agent
        while True:
            await agent.cycles.until(lambda: agent.state and (agent.memory.boot.relayout or self._due()))
            if change := agent.memory.boot.relayout:
                await self._walk(change)
            elif vendor := self._due():
                async with self._planning:
                    await self._judge(vendor)

    def _due(self) -> str | None:
        """Returns a vendor whose cards need comparing with its layout again, if there is one."""
        for vendor in self._agent.state.vendors if self._agent.state else ():
            basis, until = self._judged.get(vendor.name, (None, 0.0))
            can_check = (
                vendor.layout and vendor.layout.can_check and vendor.name in (self._only or [vendor.name])
            )
            if can_check and (self._basis(vendor) != basis or time.monotonic() > until):
                return vendor.name
        return None

    def _basis(self, vendor: VendorState) -> object:
        """Returns the inputs of an assessment, so that a change in them triggers another.

        A reset or a manual change shows in the partitions that the kernel or the library lists.
        """
        agent = self._agent
        found = agent.state.vendor(vendor.name) if agent.state else None
        cards = [
            (
                *(card.address, card.function.binding, sorted(card.partitions)),
                (known := agent.memory.cards.get(str(card.address))) and known.traits.get("partitions"),
            )
            for card in (partitionable(found[0]) if found else ())
        ]
        status = agent.memory.boot.layouts.get(vendor.name, LayoutStatus())
        awaited = found and withheld(found[0], agent.memory), status.verdict is None
        return self._request(vendor), cards, awaited, agent.memory.reload and agent.memory.reload.step

    def _request(self, vendor: VendorState) -> object:
        config = self._agent.settings.config
        file = config.vendor(vendor.name).mig_layouts.file
        return (
            vendor.layout,
            file,
            file and file_stamp(Path(file)),
            config.maintenance,
            config.allocation.mode,
        )

    async def _fresh_subject(self, vendor: str) -> Subject | None:
        await self._agent.refreshed()
        return subject_of(self._agent, vendor)

    async def _judge(self, vendor: str, waited: LayoutChange | None = None) -> None:
        """Assesses the requested layout, and records the result.

        `waited` is a change that has just got its Lease, and is planned again on fresh facts.
        """
        agent, subject = self._agent, await self._fresh_subject(vendor)
        asked = subject and subject.verdicts.layout
        if not (subject and asked and asked.can_check) or agent.memory.boot.relayout != waited:
            return
        basis, request = self._basis(subject.verdicts), self._request(subject.verdicts)
        found = await assess(subject, asked.name, subject.config.maintenance)
        # The label may have changed meanwhile, or an editor may have been halfway through saving the file.
        if (now := subject_of(agent, vendor)) is None or self._request(now.verdicts) != request:
            return
        may_pass = found.unread or (found.plan.objections and not found.impossible)
        self._judged[vendor] = basis, time.monotonic() + _RETRY if may_pass else float("inf")
        takes_turn = waited is not None or (found.disturbs and agent.cluster is not None)
        record = await self._recorder(subject, found, subject.config.maintenance, takes_turn=takes_turn)
        await agent.commit(partial(record, has_lease=waited is not None))

    async def _recorder(
        self, subject: Subject, found: Assessment, options: ReloadOptions, *, takes_turn: bool
    ) -> Callable[..., Memory]:
        """Returns the memory update that records `found`, with the running services to restart later."""
        names = vendor_module(subject.vendor.name).SERVICES if found.changes_mode else ()
        services = tuple(await running_services(subject.host, names))
        return partial(journal.record, subject, found, options, services, takes_turn=takes_turn)

    async def _walk(self, change: LayoutChange) -> None:
        """Retries one step until it is done or has failed."""
        agent, began, tries = self._agent, time.monotonic(), 0
        patience = _PATIENCE.get(change.step, change.options.timeout_seconds)
        log.info("%s: layout %s: %s", change.vendor, change.name, change.step)
        while (current := agent.memory.boot.relayout) and current.step == change.step:
            subject = subject_of(agent, change.vendor)
            if change.step == "finish" or subject is None:
                self._judged.pop(change.vendor, None)
                await agent.commit(journal.finish)
                return None
            if current.between("turn", "stop") and _is_called_off(current, subject):
                return await self._rewrite(journal.backed_out(current, None))
            overdue = change.step != "turn" and time.monotonic() - began > patience
            try:
                ahead = await self._attempt(current, subject, overdue=overdue)
            except StepError as error:
                ahead = journal.backed_out(current, str(error))
            except (ApiError, OSError) as error:
                ahead = replace(current, progress=str(error))
            if ahead is None:
                continue
            if ahead.step == current.step and overdue:
                ahead = journal.backed_out(current, f"{ahead.progress} (after {patience:g} s)")
            if ahead != current:
                await self._rewrite(ahead)
            if ahead.step == current.step:
                tries += 1
                await self._pause(ahead, tries)
        return None

    async def _attempt(self, change: LayoutChange, subject: Subject, *, overdue: bool) -> LayoutChange | None:
        """Tries the step once. Returns the next journal, or None if a new assessment has replaced it."""
        agent = self._agent
        if change.step == "turn":
            leases = leases_of(agent)
            if leases and (reason := await in_thread(leases.take)):
                return replace(change, progress=reason)
            await self._judge(change.vendor, change)
            return None if agent.memory.boot.relayout != change else change
        if change.step == "evict":  # a pod may have been given a card just before it was withdrawn
            subject = await self._fresh_subject(change.vendor) or subject
        steps = Steps(subject, change, agent.hands_off(change.vendor))
        if change.step == "apply":
            left = await steps.apply()
            message = await in_thread(partial(steps.describe, left))
            if not overdue and any(each.trouble == "in-use" for each in left.values()):
                return replace(change, progress=message)
            return journal.applied(change, left, message)
        pending = await steps.named(change.step)()
        return replace(change, progress=pending) if pending else journal.ahead(change)

    async def _rewrite(self, change: LayoutChange) -> None:
        """Stores the journal, or backs out if that fails: no card may change without a record on disk."""
        is_stored = await self._agent.commit(partial(journal.write, change))
        if not is_stored and change.between("evict", "apply") and not change.progress:
            failure = journal.backed_out(replace(change, step="stop"), "the journal cannot be written")
            await self._agent.commit(partial(journal.write, failure))

    async def _pause(self, change: LayoutChange, tries: int) -> None:
        """Waits between attempts. A step that depends on the loop resumes at the next node state."""
        agent, state = self._agent, self._agent.state
        longest = agent.settings.config.maintenance.lease_seconds / POLLS_PER_LEASE

        def may_go_on() -> bool:
            subject = subject_of(agent, change.vendor)
            if change.step in ("turn", "evict"):
                return subject is None or _is_called_off(change, subject)
            return change.step in ("stop", "verify") and agent.state is not state

        await agent.cycles.until(may_go_on, backoff(tries, longest) if change.step == "turn" else _POLL)

    async def _keep_lease(self) -> None:
        """Renews, marks or releases the Lease. Runs as its own task, since one step may outlast a Lease."""
        agent = self._agent
        while True:
            await agent.cycles.until(lambda: leases_of(agent) and journal.lease_duty(agent.memory))
            duty, leases = journal.lease_duty(agent.memory), leases_of(agent)
            assert duty
            assert leases
            seconds = _POLL
            with suppress(ApiError):
                try:
                    if duty.action == "give-up":
                        await in_thread(partial(leases.give_up, even_if_failed=duty.was_marked))
                    else:
                        await in_thread(partial(leases.renew, duty.failure))
                except ApiError as error:
                    if error.status not in (403, 404):  # without access to Leases, the node holds none
                        raise
                if duty.action == "renew":
                    seconds = agent.settings.config.maintenance.lease_seconds / 3
                else:
                    await agent.commit(partial(journal.lease_settled, duty))
            await agent.cycles.until(partial(self._is_over, duty), seconds)

    def _is_over(self, duty: journal.LeaseDuty) -> bool:
        return journal.lease_duty(self._agent.memory) != duty


def _is_called_off(change: LayoutChange, subject: Subject) -> bool:
    asked, policy = subject.verdicts.layout, subject.state.policy
    other_work = keeps_off(subject.vendor, policy) or left_alone(subject.vendor, policy)
    return asked is None or asked.name != change.name or other_work is not None
