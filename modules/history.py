"""What has happened to each module during this boot: failed loads, and removals by others."""

from __future__ import annotations

from collections.abc import Container, Mapping

from msgspec.structs import replace

from modules.explain import HOPELESS, explain
from modules.modprobe import Attempt
from modules.verdict import Verdict
from probes.document import Section
from probes.facts import HostFacts
from probes.kernel import RDMA_MODULES

REMOVAL_LIMIT = 3
REMOVAL_WINDOW = 600.0
FIRST_RETRY = 5.0
LAST_RETRY = 300.0


class Failure(Section, frozen=True):
    verdict: Verdict
    count: int
    retry_at: float | None  # None: no retry until the circumstances change
    circumstances: str  # as in `Load`; empty in a snapshot, whose file stamps differ from the host's


class ModuleHistory(Section, frozen=True, omit_defaults=True):
    loaded: bool = False
    loaded_at: float | None = None  # if the agent loaded it
    gone_at: float | None = None
    removals: tuple[float, ...] = ()
    kept_out: bool = False
    failure: Failure | None = None

    def shifted(self, seconds: float) -> ModuleHistory:
        """Shifts the times, except `loaded_at`, which is compared with the host's own /proc/uptime."""
        failure = self.failure
        if failure and failure.retry_at is not None:
            failure = replace(failure, retry_at=failure.retry_at + seconds)
        return replace(
            self,
            gone_at=None if self.gone_at is None else self.gone_at + seconds,
            removals=tuple(time + seconds for time in self.removals),
            failure=failure,
        )


History = Mapping[str, ModuleHistory]


def note_modules(
    history: History, facts: HostFacts, excused: Container[str], now: float, *, on_rdma_core: bool = False
) -> History:
    """Updates the history with the modules that have appeared or disappeared.

    Removals of an `excused` vendor's modules are an installer's, and do not count towards REMOVAL_LIMIT. Nor
    do those of any vendor's RDMA modules with `on_rdma_core`, when someone is working on the RDMA core.
    """
    noted = dict(history)
    # Excused vendors go first, so that the removal of a shared module is excused only if both vendors are.
    for vendor in sorted(facts.vendors, key=lambda each: each.name not in excused):
        for module in vendor.all_modules:
            past = history.get(module.name, ModuleHistory())
            if module.loaded:
                noted[module.name] = replace(past, loaded=True, kept_out=False, failure=None)
            elif module.loaded is False and past.loaded:
                needs = module.file.needs if module.file else ()
                on_rdma = vendor.profile.provides_rdma or any(n.startswith(RDMA_MODULES) for n in needs)
                rides = module in vendor.peer_modules and any(v.name in excused for v in facts.rdma_vendors)
                by_installer = vendor.name in excused or rides or (on_rdma and on_rdma_core)
                recent = tuple(time for time in past.removals if now - time < REMOVAL_WINDOW)
                removals = recent if by_installer else (*recent, now)
                noted[module.name] = ModuleHistory(
                    gone_at=now,
                    removals=removals,
                    kept_out=not by_installer and len(removals) >= REMOVAL_LIMIT,
                )
    return noted


def note_attempt(history: History, attempt: Attempt, now: float) -> History:
    load = attempt.load
    past = history.get(load.module, ModuleHistory())
    if attempt.loaded:
        return {**history, load.module: replace(past, loaded=True, loaded_at=now, failure=None)}
    verdict = explain(attempt)
    count = past.failure.count + 1 if past.failure and past.failure.circumstances == load.circumstances else 1
    delay = min(FIRST_RETRY * 2 ** min(count - 1, 16), LAST_RETRY)
    failure = Failure(verdict, count, None if verdict.because(*HOPELESS) else now + delay, load.circumstances)
    return {**history, load.module: replace(past, failure=failure)}


def forgive(history: History, modules: Container[str]) -> History:
    """Forgets the failures and removals of `modules`, because a person has asked to load them."""
    return {name: past for name, past in history.items() if name not in modules}
