"""Keeps each offer registered with whichever kubelet is there. It knows sockets, and nothing of devices."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from agent.allocation.offer import OWN_PREFIX, Offer
from agent.concurrency.tasks import Broadcast, until_next_tick, wait_for_event
from agent.concurrency.threads import in_thread
from agent.configuration.settings import KubeletPaths
from agent.kubelet.arrival import Arrivals
from agent.kubelet.cri import ask_runtime
from agent.kubelet.endpoint import Assign, Endpoint, Foresee, RpcMeter, identity_of
from agent.kubelet.presence import KUBELET_SOCKET
from agent.kubelet.registration import AFTERGLOW, Knowledge, Registration
from agent.kubelet.scan import ask_kubelet, ask_new_kubelet, locate
from agent.kubelet.warm_up import warm_up
from agent.state import KubeletFacts
from probes.root import HostRoot
from probes.runtime import Runtime

_POLL = 0.5
_POLL_AT_REST = 2.0  # a kubelet's start and its end are both noticed at once, without polling
_SCAN_AT_REST = 30.0
_SCAN_WHEN_IN_USE = 15.0
_SCAN_WHEN_CONTESTED = 5.0
_KUBELET_START = 2.0  # for this long after a kubelet's socket, pod-resources may still be coming up
_HEAD_START = 1.0
_RUNTIME_PATIENCE = 0.25  # how long `scan` waits for the container runtime to answer


class KubeletService:
    def __init__(
        self,
        paths: KubeletPaths,
        host: HostRoot,
        on_change: Callable[[], None],
        meter: RpcMeter,
        assign: Assign | None,
        foresee: Foresee | None = None,
    ) -> None:
        self.runtime_socket: str | None = None
        self._assign = assign
        self._foresee = foresee
        self._paths = paths
        self._host = host
        self._on_change = on_change
        self._meter = meter
        self._changes = Broadcast()
        self._kubelet = Arrivals(paths.device_plugins / KUBELET_SOCKET, self._changes.notify)
        self._known = Knowledge(KubeletFacts(str(self._kubelet.socket)))
        self._runtime: Runtime | None = None
        self._asking_runtime: asyncio.Task[None] | None = None
        self._plugins: dict[str, Registration] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._scan_again = asyncio.Event()
        self._stale = False
        # Until then, a kubelet that started after us may still be coming up.
        self._starting_until = float("-inf")
        self._signature: object = None  # of the kubelet's directories, when the last scan began
        self._last_scan = float("-inf")

    @property
    def facts(self) -> KubeletFacts:
        seen = self._known.latest
        plugins = {plugin.endpoint.offer.resource: plugin for plugin in self._plugins.values()}
        recent = seen.looked_at - AFTERGLOW
        return replace(
            seen,
            registered=frozenset(name for name, p in plugins.items() if p.attempting and p.endpoint.streams),
            engaged=frozenset(name for name, p in plugins.items() if p.attempting or p.lost_at > recent),
            published={name: plugin.endpoint.published for name, plugin in plugins.items()},
            errors={**seen.errors, **{name: p.error for name, p in plugins.items() if p.error}},
            runtime=self._runtime,
        )

    @property
    def root(self) -> Path:
        return self._paths.root

    async def scan(self) -> None:
        await self._scan()
        if self._asking_runtime:
            await asyncio.wait([self._asking_runtime], timeout=_RUNTIME_PATIENCE)

    def scan_soon(self) -> None:
        self._stale = True
        self._scan_again.set()

    def publish(self, offers: Mapping[str, Offer], basis: KubeletFacts | None = None) -> None:
        """Every open stream sends the new list, if it differs. An offer that has gone lists nothing."""
        self._known.basis = basis or self._known.basis
        for name in offers.keys() - self._plugins.keys():
            socket = self._paths.device_plugins / f"{OWN_PREFIX}{name}.sock"
            endpoint = Endpoint(socket, offers[name], self._changes, self._meter, self._assign, self._foresee)
            self._plugins[name] = Registration(
                endpoint, self._kubelet, self._known, self._changes, self._report, self.scan_soon
            )
            self._spawn(self._serve(name))
        for name, plugin in self._plugins.items():
            plugin.offer(offers.get(name))
        self._changes.notify()

    async def run(self) -> None:
        if self._known.latest.holdings and not self._known.latest.present:
            self._spawn(warm_up(self._paths.device_plugins))
        self._spawn(self._kubelet.run(self._meet, met=self._known.latest.present))
        try:
            await self._watch()
        finally:
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)
            await asyncio.gather(*(plugin.endpoint.server.stop() for plugin in self._plugins.values()))

    def _spawn(self, job: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(job)
        self._tasks.add(task)
        return task

    async def _serve(self, name: str) -> None:
        await self._plugins[name].run()
        del self._plugins[name]

    async def _meet(self) -> None:
        """Sends a new kubelet its device lists first. The full scan and the decision come after them."""
        self._starting_until = time.monotonic() + _KUBELET_START
        held = frozenset(self._known.basis.holdings)
        seen, self._known.urgent = await ask_new_kubelet(self._paths, self._host, held)
        self._learn(seen)
        if self._known.urgent:  # the pods that hold these resources are about to be admitted
            await self._changes.until(lambda: not self._registering(), _HEAD_START)
            self._known.urgent = frozenset()
            self._changes.notify()
        self._report()
        self.scan_soon()

    def _report(self) -> None:
        """Wakes the loop, unless that would delay a new kubelet's lists. Then the next scan wakes it."""
        if time.monotonic() >= self._starting_until or not self._registering():
            self._on_change()

    def _registering(self) -> bool:
        return any(plugin.under_way for plugin in self._plugins.values())

    def _learn(self, seen: KubeletFacts) -> None:
        if seen.errors:  # keep the last good scan, with its timestamp
            self._known.latest = replace(self._known.latest, errors=seen.errors)
        elif seen.looked_at > self._known.latest.looked_at:  # a slow scan can finish after a newer one
            self._known.latest = seen
        self._changes.notify()

    async def _scan(self) -> None:
        before, self._last_scan = self._known.latest, time.monotonic()
        starting = self._last_scan < self._starting_until
        if not self._paths.root_given and (starting or before.missing_socket or not before.present):
            self._paths = await in_thread(lambda: locate(self._paths, self._host))
        self._signature = self._directories()
        seen = await ask_kubelet(self._paths, self._host)
        if seen.present and (self._asking_runtime is None or self._asking_runtime.done()):
            self._asking_runtime = self._spawn(self._ask_runtime())
        if seen.present and seen.missing_socket and time.monotonic() < self._starting_until:
            self._stale = True  # too early to report the pod-resources socket as missing
        else:
            self._learn(seen)

    async def _ask_runtime(self) -> None:
        runtime = await ask_runtime(self._host, self.runtime_socket)
        if runtime and runtime != self._runtime:  # keep the last answer while the runtime restarts
            self._runtime = runtime
            self._on_change()

    async def _watch(self) -> None:
        while True:
            for task in [task for task in self._tasks if task.done()]:
                self._tasks.remove(task)
                task.result()
            self._kubelet.check()
            if self._directories() != self._signature or self._stale or time.monotonic() >= self._next_scan():
                self._changes.notify()
                if (starting := self._starting_until - time.monotonic()) > 0:
                    await self._changes.until(lambda: not self._registering(), starting)
                before, asked, self._stale = self._known.latest, self._stale, False
                await self._scan()
                seen = self._known.latest
                changed = seen != replace(before, looked_at=seen.looked_at)
                if asked or changed or self._known.basis.looked_at < self._last_loss():
                    self._on_change()
            serving = all(plugin.endpoint.streams for plugin in self._plugins.values())
            at_rest = not self._stale and (serving or not self._known.latest.present)
            await wait_for_event(self._scan_again, until_next_tick(_POLL_AT_REST) if at_rest else _POLL)

    def _directories(self) -> object:
        watched = self._paths.device_plugins, self.root / "plugins_registry", self._kubelet.socket
        return [identity_of(path) for path in watched]

    def _last_loss(self) -> float:
        return max((plugin.lost_at for plugin in self._plugins.values()), default=0.0)

    def _next_scan(self) -> float:
        """When to scan next: no file changes when a pod ends, a plugin dies or pod-resources starts."""
        seen, offers = self._known.latest, [plugin.endpoint.offer for plugin in self._plugins.values()]
        contested = any(offer.yielded or offer.healthy < len(offer.devices) for offer in offers)
        # With no offer at all, a change of mode may be waiting for pods to end.
        contested |= bool(seen.holdings) and not any(offer.devices for offer in offers)
        if contested or seen.errors or (offers and seen.missing_socket):
            pause = _SCAN_WHEN_CONTESTED
        else:
            pause = _SCAN_WHEN_IN_USE if seen.containers else _SCAN_AT_REST
        closings = (p.withdrawn_at + AFTERGLOW for p in self._plugins.values() if p.withdrawn_at is not None)
        return min([self._last_scan + pause, *(each for each in closings if each > self._last_scan)])
