"""What commands can ask of the daemon through its root-only socket."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import CancelledError
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from msgspec.structs import replace

from agent.concurrency.threads import in_thread
from agent.configuration.schema import ReloadOptions
from agent.daemon.listeners import Query, Reply, Routes
from agent.daemon.loop import Amendment, Daemon
from agent.daemon.reports import OF_FACTS, OF_STATE, Report, inputs_of, report_on
from agent.decide.acceptance.idle import reasons_to_skip
from agent.decide.acceptance.results import store
from agent.decide.health import clear_faults
from agent.decide.intents import asked_holds, can_begin, open_journal, with_hold
from agent.maintenance.reload import cancel, dismiss, subject_of
from agent.persistence.memory import Exercised, Hold, Memory
from modules.history import forgive

_HANDS_OFF_PATIENCE = 45.0
_ALLOCATION_SECONDS = 1.0  # for the kubelet to record a device that it has just allocated


class RefusalError(Exception):
    pass


class Control:
    """The control socket's routes. Each request answers with JSON, once it has taken effect."""

    def __init__(self, daemon: Daemon, retire: Callable[[], None]) -> None:
        self._daemon = daemon
        self._retire = retire
        self._loop = asyncio.get_running_loop()

    @property
    def routes(self) -> Routes:
        requests = {
            ("GET", "/report"): self._report,
            ("POST", "/forgive"): self._forgive,
            ("POST", "/clear-fault"): self._clear_fault,
            ("POST", "/hold"): self._hold,
            ("POST", "/withhold"): self._withhold,
            ("POST", "/check-results"): self._keep_results,
            ("GET", "/reload"): self._journal,
            ("POST", "/reload"): self._reload,
            ("POST", "/cancel-reload"): self._cancel,
            ("POST", "/dismiss-reload"): self._dismiss,
            ("GET", "/layout"): self._layout_status,
            ("POST", "/layout"): self._layout,
            ("POST", "/forget-layout"): self._forget_layout,
            ("POST", "/retire"): self._stand_down,
        }
        return {route: partial(self._answer, request) for route, request in requests.items()}

    def _answer(self, request: Callable[[Query], Coroutine[Any, Any, object]], query: Query) -> Reply:
        try:
            result = asyncio.run_coroutine_threadsafe(request(query), self._loop).result()
        except (RefusalError, msgspec.DecodeError) as error:
            return Reply(str(error).encode(), HTTPStatus.CONFLICT)
        except (CancelledError, RuntimeError):
            return Reply(b"it is stopping", HTTPStatus.SERVICE_UNAVAILABLE)
        return Reply(msgspec.json.encode(result), content_type="application/json")

    async def _commit(self, change: Amendment) -> None:
        await self._daemon.commit(change)
        if not self._daemon.is_stored:
            why = self._daemon.outputs["state-file"].message
            raise RefusalError(f"it is in force, but a restart would forget it: {why}")

    async def _report(self, query: Query) -> Report:
        name, own = _one(query, "name"), inputs_of(self._daemon.settings)
        if name not in {*OF_FACTS, *OF_STATE}:
            raise RefusalError(f"the agent has no report {name!r}")
        for option in query.keys() - {"name"}:
            if not set(query[option]) <= set(own.get(option, ())):
                raise RefusalError(f"the agent runs with another {option}")
        state = await self._daemon.refreshed()
        return await in_thread(partial(report_on, name, self._daemon.settings, state))

    async def _forgive(self, query: Query) -> None:
        names = query.get("module", [])
        await self._commit(lambda memory: memory.with_boot(modules=forgive(memory.boot.modules, names)))

    async def _clear_fault(self, query: Query) -> None:
        addresses, missing = (frozenset(query.get(key, ())) for key in ("address", "missing"))
        self._daemon.services.telemetry.start_over()
        await self._commit(partial(clear_faults, addresses=addresses, missing=missing))

    async def _hold(self, query: Query) -> object:
        """Sets or lifts a hold, waits until the agent is off the held drivers, and answers with all holds."""
        daemon, vendor = self._daemon, _one(query, "vendor")
        hold = msgspec.json.decode(query["hold"][0], type=Hold) if "hold" in query else None
        await self._commit(partial(with_hold, vendor=vendor, hold=hold))
        held = daemon.state.policy.holds if daemon.state and hold else {}
        if not await daemon.cycles.until(lambda: all(map(daemon.hands_off, held)), _HANDS_OFF_PATIENCE):
            raise RefusalError(
                "the hold is set, but a check, a modprobe or a library of ours is still in the driver"
            )
        return list(asked_holds(daemon.memory, time.time()))

    async def _withhold(self, _: Query) -> object:
        """Withholds the cards that a check has listed, then answers with those that the check must skip."""
        daemon, kubelet = self._daemon, self._daemon.services.kubelet
        await daemon.commit(lambda memory: memory)
        if (
            kubelet
            and kubelet.facts.present
            and daemon.state
            and any(v.under_test for v in daemon.state.vendors)
        ):
            await asyncio.sleep(_ALLOCATION_SECONDS)
        state = await daemon.refreshed()
        return reasons_to_skip(
            state, daemon.settings.config, daemon.memory, kubelet.facts if kubelet else None
        )

    async def _keep_results(self, query: Query) -> None:
        fresh = msgspec.json.decode(_one(query, "results"), type=dict[str, Exercised])
        await self._commit(partial(store, fresh=fresh))

    async def _journal(self, _: Query) -> object:
        return {"reload": self._daemon.memory.reload, "outcomes": self._daemon.memory.outcomes}

    async def _reload(self, query: Query) -> object:
        """Answers with the reload's plan. Given a token, and with no objection, it also begins the reload."""
        daemon, vendor = self._daemon, _one(query, "vendor")
        options = msgspec.json.decode(_one(query, "options"), type=ReloadOptions)
        await daemon.cycles.until(lambda: daemon.settled, _HANDS_OFF_PATIENCE)
        if (subject := subject_of(daemon, vendor)) is None:
            raise RefusalError(f"this host has no {vendor} card")
        plan = await in_thread(partial(subject.assess, options))

        def begin(memory: Memory) -> Memory:
            free = can_begin(memory, vendor)
            return (
                open_journal(memory, vendor, _one(query, "token"), options, takes_turn=False)
                if free
                else memory
            )

        if "token" in query and not plan.objections:
            await daemon.commit(begin)
        running = daemon.memory.reload
        if change := daemon.memory.boot.relayout:
            return replace(plan, objections=(f"the change to the MIG layout {change.name} is under way",))
        if running and running.token != _one(query, "token") and not can_begin(daemon.memory, vendor):
            return replace(
                plan, objections=(f"a reload of {running.vendor} is under way, at {running.step}",)
            )
        return plan

    async def _cancel(self, _: Query) -> None:
        await self._commit(cancel)

    async def _dismiss(self, query: Query) -> None:
        await self._commit(partial(dismiss, _one(query, "vendor")))

    async def _layout_status(self, query: Query) -> object:
        state = self._daemon.state
        found = state.vendor(_one(query, "vendor")) if state else None
        return {"asked": found and found[1].layout, "verdict": found and found[1].components.get("mig")}

    async def _layout(self, query: Query) -> object:
        """Answers with the plan. Unless it is a dry run or has an objection, the change begins."""
        daemon, options = self._daemon, msgspec.json.decode(_one(query, "options"), type=ReloadOptions)
        await daemon.cycles.until(lambda: daemon.settled, _HANDS_OFF_PATIENCE)
        vendor, name = _one(query, "vendor"), _one(query, "layout") or None
        return await daemon.repartitioner.command(vendor, name, options, dry_run="dryRun" in query)

    async def _forget_layout(self, query: Query) -> None:
        await self._commit(lambda memory: memory.with_kept_layout(_one(query, "vendor"), commanded=None))

    async def _stand_down(self, _: Query) -> None:
        if change := self._daemon.memory.boot.relayout:
            raise RefusalError(f"the change to the MIG layout {change.name} is under way, at {change.step}")
        if reload := self._daemon.memory.reload:
            raise RefusalError(f"a reload of {reload.vendor} is under way, at {reload.step}")
        self._loop.call_later(0.1, self._retire)  # after this reply is sent


def _one(query: Query, key: str) -> str:
    return query.get(key, [""])[0]
