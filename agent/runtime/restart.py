"""Restart a runtime after an edit, and roll back if it does not come up with the wanted settings.

Each step is journalled first and can be repeated, because the restart may end this process.
"""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from agent.concurrency.threads import in_thread
from agent.runtime.documents import ConfigFile
from agent.runtime.journal import Journal, PendingRestart, digest, write
from agent.runtime.plan import Plan
from agent.runtime.wanted import RefusedError, Wanted
from modules.command import Completed
from modules.systemd import systemctl
from modules.verdict import Verdict, failed, ready
from probes.root import HostRoot
from probes.runtime import Runtime

log = logging.getLogger(__name__)

Ask = Callable[[], Awaitable[Runtime | None]]

_RESTART_SECONDS = 180.0
_ANSWER_SECONDS = 90.0  # containerd answers only once it has found every container again
_systemctl = partial(systemctl, deadline=_RESTART_SECONDS)
_POLL_SECONDS = 0.5
_MAX_RESTARTS = 2  # the second is for a process that died without learning whether the first had begun
_MAX_FAILURES = 50


def fingerprint(plan: Plan, wanted: Wanted, running: Runtime | None) -> str:
    """Identifies an attempt by its settings, file and runtime version. The daemon repeats no failed one."""
    return str(digest(repr((wanted, plan.after.path, plan.after.data, running and running.version)).encode()))


def configured(runtime: Runtime, wanted: Wanted) -> Verdict:
    if wanted.met_by(runtime):
        return ready("runtime-configured", f"{runtime.name} {runtime.version} runs with {wanted}")
    message = f"{runtime.name} {runtime.version} is configured for {wanted}, but does not report all of that"
    return ready("runtime-configured", message)


def retry_remedy(name: str) -> str:
    return f"See `journalctl -u {name}`. To try again, run `accelnode runtime configure` with --restart."


async def check_unit(host: HostRoot, name: str) -> None:
    done = await _systemctl(host, "show", "--property=LoadState", f"{name}.service")
    if "LoadState=loaded" not in done.output:
        message = f"systemd cannot restart {name}.service ({_complaint(done)})"
        remedy = "Run `accelnode runtime configure` without --restart, then restart the runtime yourself."
        raise RefusedError(failed("runtime-unit-missing", message, remedy))


async def begin(host: HostRoot, journal: Journal, name: str, plan: Plan, wanted: Wanted, mark: str) -> None:
    await check_unit(host, name)
    # An earlier edit may still be waiting for this restart. Then a failure has to undo that edit.
    waiting = [each for each in journal.record.changes[-1:] if each.after == digest(plan.after.data)]
    pending = PendingRestart(name, wanted, mark, waiting[0] if waiting else None)
    if plan.edits:
        await in_thread(lambda: journal.write(host, name, plan, pending))
    else:
        journal.save(trial=pending)


async def conclude(host: HostRoot, journal: Journal, ask: Ask) -> Verdict | None:
    """Completes the pending restart, and rolls back if it fails.

    Returns None if no restart is pending, or if its edit never reached the file.
    """
    if not (pending := journal.record.trial):
        return None
    if pending.failure is None:
        change = pending.change
        unwritten = change and digest(ConfigFile.read(host, change.path, change.syntax).data) == change.before
        if change and unwritten and not pending.restarts:
            journal.forget([change])
            journal.save(trial=None)
            return None
        outcome = await _try(host, journal, pending, ask)
        if isinstance(outcome, Runtime):
            failures = {
                key: each for key, each in journal.record.failures.items() if key != pending.fingerprint
            }
            journal.save(trial=None, failures=failures)
            return configured(outcome, pending.wanted)
        log.error("%s", outcome)
        journal.save(trial=(pending := replace(pending, failure=outcome, restarts=0)))
    verdict = await _go_back(host, journal, pending, ask)
    failures = dict([*journal.record.failures.items(), (pending.fingerprint, verdict)][-_MAX_FAILURES:])
    changes = tuple(each for each in journal.record.changes if each != pending.change)
    journal.save(trial=None, failures=failures, changes=changes)
    return verdict


async def restart(host: HostRoot, name: str, ask: Ask) -> Runtime | str:
    """Restarts the runtime's unit. Returns what the runtime then reports, or why it did not come back."""
    log.info("restarting %s", name)
    await _systemctl(host, "reset-failed", f"{name}.service")  # or the start limit may block the restart
    done = await _systemctl(host, "restart", f"{name}.service")
    if done.status != 0:
        return f"{name} did not start ({_complaint(done)})"
    return await _answer(ask) or f"{name} did not answer within {_ANSWER_SECONDS:.0f} s of its restart"


async def _try(host: HostRoot, journal: Journal, pending: PendingRestart, ask: Ask) -> Runtime | str:
    outcome: Runtime | str = f"{pending.runtime} did not answer after its restart"
    if pending.restarts:
        outcome = await _answer(ask) or outcome
    if pending.restarts < _MAX_RESTARTS and not (
        isinstance(outcome, Runtime) and pending.wanted.met_by(outcome)
    ):
        journal.save(trial=replace(pending, restarts=pending.restarts + 1))
        outcome = await restart(host, pending.runtime, ask)
    if isinstance(outcome, Runtime) and pending.wanted.met_by(outcome) is False:
        return f"{pending.runtime} came back, but not with {pending.wanted}"
    return outcome


async def _go_back(host: HostRoot, journal: Journal, pending: PendingRestart, ask: Ask) -> Verdict:
    remedy = retry_remedy(pending.runtime)
    if not (change := pending.change):
        return failed("runtime-restart-failed", f"{pending.failure}; its file was not edited", remedy)
    await in_thread(lambda: write(host, journal.reversal(host, [change])[0]))
    if pending.restarts < _MAX_RESTARTS:
        journal.save(trial=replace(pending, restarts=pending.restarts + 1))
        back = isinstance(await restart(host, pending.runtime, ask), Runtime)
    else:
        back = await _answer(ask) is not None
    if back:
        return failed("runtime-rolled-back", f"{pending.failure}; {change.path} was restored", remedy)
    message = (
        f"{pending.failure}; {change.path} was restored, but {pending.runtime} did not start with it either"
    )
    return failed("runtime-down", message, f"No pod can start here. See `journalctl -u {pending.runtime}`.")


async def _answer(ask: Ask) -> Runtime | None:
    give_up = time.monotonic() + _ANSWER_SECONDS
    while True:
        if (runtime := await ask()) or time.monotonic() >= give_up:
            return runtime
        await asyncio.sleep(_POLL_SECONDS)


def _complaint(done: Completed) -> str:
    return "systemctl timed out" if done.timed_out else done.output.partition("\n")[0].rstrip(".")
