"""What runs beside the loop: the sources that wake it, and the outputs that it publishes to."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from agent.cluster.hami import HamiAllocator
from agent.cluster.service import ClusterService
from agent.concurrency.tasks import first_of
from agent.concurrency.threads import in_thread
from agent.configuration.schema import Config
from agent.configuration.settings import KubeletPaths
from agent.daemon.toolkit import ToolkitService
from agent.daemon.udev import KernelEvents
from agent.daemon.wakeups import Wakeups
from agent.decide.holders import withhold
from agent.decide.intents import stands_down
from agent.kubelet.presence import KUBELET_SOCKET, first_kubelet, has_had_kubelet
from agent.local.limiter import equip_container
from agent.maintenance.reload import Agent
from agent.metrics.counters import CountersFile
from agent.metrics.registry import Metrics
from agent.state import Change, KubeletFacts, NodeState, Sample
from agent.telemetry.log import LogFollower
from agent.telemetry.service import TelemetryService
from modules.verdict import Verdict, failed, skipped, waiting
from probes.lazy_imports import defer

if TYPE_CHECKING:
    from agent.cluster.monitors import MonitorService
    from agent.daemon.claims import ClaimService
    from agent.kubelet.service import KubeletService

Job = Coroutine[Any, Any, None]

_KUBELET_HEAD_START = 1.0


class Services:
    def __init__(
        self,
        agent: Agent,
        state_dir: Path,
        recorded: Mapping[str, Sample],
        metrics: Metrics,
        wake: Callable[[], None],
        wakeups: Wakeups | None = None,
    ) -> None:
        """`wake` rescans the whole host. Sources that need less than that use `wakeups`, if it is given."""
        settings, config, cluster = agent.settings, agent.settings.config, agent.cluster
        self._agent = agent
        self._metrics = metrics
        self._wake = decide = wakeups.decide if wakeups else wake
        self.events = KernelEvents(wake, on_devices=wakeups.reread if wakeups else None)
        self.log = LogFollower(settings.host, settings.profiles, agent.memory.boot.log)
        names = [profile.name for profile in settings.profiles]
        self.telemetry = TelemetryService(settings.host, names, config.metrics, recorded, wake)
        self.counters = CountersFile(config.metrics.counters)
        self.toolkit = ToolkitService(agent, state_dir, decide)
        self._claims: ClaimService | None = None
        self._monitors: MonitorService | None = None
        self.kubelet: KubeletService | None = None
        if settings.kubelet and (cluster or has_had_kubelet(settings.kubelet)):
            self.kubelet = self._kubelet_service(settings.kubelet)
        self.configure(config)

    def _kubelet_service(self, paths: KubeletPaths) -> KubeletService:
        # Protobuf imports its pure-Python messages although it uses the compiled ones, so defer that import.
        defer("google.protobuf.internal.python_message")
        from agent.kubelet.service import KubeletService

        agent, host = self._agent, self._agent.settings.host
        assign = foresee = None
        if agent.cluster:
            hami = HamiAllocator(
                agent.cluster.api,
                agent.settings.node_name,
                lambda: agent.settings.config.allocation.hami,
                partial(equip_container, host),
            )
            assign, foresee = hami.assign, hami.foresee
        return KubeletService(paths, host, self._wake, self._metrics.count_rpc, assign, foresee)

    @property
    def kubelet_facts(self) -> KubeletFacts | None:
        """None if no kubelet is to be served."""
        if self.kubelet:
            return self.kubelet.facts
        paths = self._agent.settings.kubelet
        return KubeletFacts(str(paths.device_plugins / KUBELET_SOCKET)) if paths else None

    @property
    def verdicts(self) -> dict[str, Verdict]:
        outputs = {"cluster": self._agent.cluster, "monitors": self._monitors, "counters": self.counters}
        return {name: output.verdict for name, output in outputs.items() if output and output.verdict}

    @property
    def dra_trouble(self) -> Verdict | None:
        if self._agent.cluster is None:
            return failed(
                "no-cluster", "DRA needs the API server, and there are no credentials", "Give --kubeconfig."
            )
        return self._claims.trouble if self._claims else waiting("registering", "starting to serve claims")

    def configure(self, config: Config) -> None:
        self.telemetry.config = config.metrics
        if self._agent.cluster:
            self._agent.cluster.config = config
        if self.kubelet:
            self.kubelet.runtime_socket = config.container_toolkit.socket

    async def follow_counters(self) -> None:
        name = self._agent.settings.config.metrics.counters
        if self.counters.is_behind(name):
            await in_thread(partial(self.counters.refresh, name))

    def withdraw(self, state: NodeState, cards: set[str]) -> None:
        """Tells the kubelet that these cards of the last published `state` are unhealthy."""
        if self.kubelet:
            self.kubelet.publish({name: withhold(offer, cards) for name, offer in state.offers.items()})

    def publish(self, state: NodeState, changes: Iterable[Change], basis: KubeletFacts | None) -> None:
        if self.kubelet and basis:
            self.kubelet.publish(state.offers, basis)
        if self._claims:
            self._claims.publish(state)
        self.telemetry.publish(state)
        if self._agent.cluster:
            self._agent.cluster.publish(state, changes)

    async def jobs(self) -> list[Job]:
        agent = self._agent
        # A fault from before we started must be known before the first offer.
        await in_thread(self.log.read)
        jobs = [self._after_the_kubelet(self.telemetry.run), self.log.run(self._wake), self.toolkit.run()]
        if self.kubelet:
            await self.kubelet.scan()  # finds other plugins and pods' devices before the first offer
            jobs.append(self.kubelet.run())
        elif agent.settings.kubelet:
            jobs.append(self._serve_first_kubelet(agent.settings.kubelet))
        if agent.cluster:
            # In a new boot under a running kubelet, the last boot's flags may be letting pods start.
            urgent = not agent.memory.boot.labels and self.kubelet and self.kubelet.facts.present
            jobs += [
                agent.cluster.watch() if urgent else self._after_the_kubelet(agent.cluster.watch),
                agent.cluster.write(),
                self._after_the_kubelet(self._serve_monitors),
            ]
        if agent.cluster and self.kubelet:
            jobs.append(self._serve_claims(agent.cluster, self.kubelet))
        if agent.settings.host.live:
            jobs.append(self._after_the_kubelet(self.events.run))
        return jobs

    async def _serve_first_kubelet(self, paths: KubeletPaths) -> None:
        await first_kubelet(paths)
        kubelet = self._kubelet_service(paths)
        kubelet.runtime_socket = self._agent.settings.config.container_toolkit.socket
        await kubelet.scan()
        self.kubelet = kubelet
        self.configure(self._agent.settings.config)  # which may have changed during the scan
        self._wake()
        await kubelet.run()

    async def _after_the_kubelet(self, job: Callable[[], Job]) -> None:
        """Delays a job that imports a library until the kubelet has its first device list, 1 s at most."""

        def served() -> bool:
            state = self._agent.state
            return state is not None and all(v.reason != "registering" for v in state.components.values())

        await self._agent.cycles.until(served, _KUBELET_HEAD_START)
        await job()

    async def _serve_claims(self, cluster: ClusterService, kubelet: KubeletService) -> None:
        """Serves DRA once anything is claimable, in any mode, because prepared claims must be released."""
        agent = self._agent
        await agent.cycles.until(lambda: agent.state and agent.state.claimable)
        from agent.daemon.claims import ClaimService

        def moved(root: Path) -> bool:
            return kubelet.root != root

        while True:  # a kubelet that starts later may have another root
            root = kubelet.root
            self._claims = ClaimService(agent, cluster, root, kubelet.scan_soon, self._metrics.count_rpc)
            self._wake()  # the next cycle gives it the devices
            await first_of(self._claims.run(), agent.cycles.until(partial(moved, root)))

    async def _serve_monitors(self) -> None:
        agent, settings = self._agent, self._agent.settings

        def wanted() -> bool:
            return agent.memory.node_labels is not None and not stands_down(agent.memory)

        while agent.cluster and settings.usage_dir:
            await agent.cycles.until(wanted)
            from agent.cluster.monitors import MonitorService

            self._monitors = monitors = MonitorService(
                agent.cluster.api,
                settings.node_name,
                settings.host,
                settings.usage_dir,
                settings.config.monitors,
                lambda: (agent.state, self.telemetry.samples),
            )
            await first_of(
                monitors.watch(),
                monitors.record(),
                monitors.report(),
                agent.cycles.until(lambda: not wanted()),
            )
            monitors.verdict = skipped("opted-out", "the Node has opted out")
        await asyncio.Event().wait()
