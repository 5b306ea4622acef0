"""Keeps each vendor's latest sample, on a task of its own so that no vendor waits for another."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from agent.concurrency.tasks import Broadcast
from agent.configuration.schema import MetricsConfig
from agent.state import NodeState, Sample
from agent.telemetry.sampler import Sampler, within_reach
from probes.facts import VendorFacts
from probes.root import HostRoot

_LONGEST_PAUSE = 300.0


class TelemetryService:
    def __init__(
        self,
        host: HostRoot,
        vendors: Sequence[str],
        config: MetricsConfig,
        recorded: Mapping[str, Sample],
        on_change: Callable[[], None],
    ) -> None:
        self.samples: Mapping[str, Sample] = {}  # replaced, never changed: scrapes read it from a thread
        self.read_errors: Counter[str] = Counter()
        self._host = host
        self._names = vendors
        self.config = config
        self.open: set[str] = set()  # vendors whose library may be open
        self._recorded = recorded
        self._on_change = on_change
        self._wanted: Mapping[str, VendorFacts] = {}
        self._changes = Broadcast()
        self._generation = 0

    def publish(self, state: NodeState) -> None:
        self._wanted = state.readable
        self._changes.notify()

    def start_over(self) -> None:
        """Drops all samples and restarts the libraries, whose state is stale after a card has been reset."""
        self._generation += 1
        self.samples = {}
        self._changes.notify()

    async def run(self) -> None:
        await asyncio.gather(*map(self._follow, self._names))

    async def _follow(self, name: str) -> None:
        sampler, failures, sampled = Sampler(self._host), 0, None
        try:
            while True:
                if self._has_changed(name, sampled) or name not in self._wanted:
                    await sampler.close()
                    failures = 0  # or a burst of changes would back off for minutes within seconds
                sampled, sample, config = self._bindings(name), None, self.config
                if name in self.open and name not in self._wanted and not sampler.has_worker:
                    self.open.discard(name)
                    self._on_change()
                if name in self._wanted:
                    self.open.add(name)
                    sample = self._recorded.get(name) or await sampler.sample(
                        self._wanted[name], config.timeout_seconds
                    )
                    failures = failures + 1 if sampler.source_failed else 0
                if not self._has_changed(name, sampled):
                    self._keep(name, sample)
                pause = min(config.interval_seconds * 2 ** min(max(failures - 1, 0), 8), _LONGEST_PAUSE)
                await self._changes.until(
                    partial(self._has_changed, name, sampled),
                    max(pause, config.interval_seconds) if name in self.open else None,
                )
        finally:
            await sampler.close()

    def _bindings(self, name: str) -> object:
        return name in self._wanted and (
            self._generation,
            self.config,
            [(c.function.binding, sorted(c.partitions)) for c in self._wanted[name].cards],
            within_reach(self._wanted[name]),
        )

    def _has_changed(self, name: str, sampled: object) -> bool:
        return self._bindings(name) != sampled

    def _keep(self, name: str, sample: Sample | None) -> None:
        before = self.samples.get(name)
        self.samples = {key: each for key, each in {**self.samples, name: sample}.items() if each}
        if sample:
            self.read_errors += Counter({name: sum(each.errors for each in sample.devices.values())})
        if (before and before.decisive) != (sample and sample.decisive):
            self._on_change()
