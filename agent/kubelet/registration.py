"""Keeps one resource registered with the kubelet, and closes its socket once it is no longer offered."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable
from contextlib import suppress

import grpc
from msgspec.structs import replace

from agent.allocation.offer import Offer
from agent.concurrency.tasks import Broadcast, backoff, first_of
from agent.kubelet.arrival import Arrivals
from agent.kubelet.endpoint import OPTIONS, Endpoint
from agent.kubelet.wire import call
from agent.kubelet.wire import device_plugin as wire
from agent.state import KubeletFacts

log = logging.getLogger(__name__)

AFTERGLOW = 3.0  # how long the kubelet may go on counting devices that we have stopped listing
_REGISTER_DEADLINE = 15.0  # the kubelet allows itself 10 s to dial back
_STREAM_DEADLINE = 10.0


class Knowledge:
    """The latest scan of the kubelet, and the `basis`: the scan that the current offers were decided from."""

    def __init__(self, nothing: KubeletFacts) -> None:
        self.latest = self.basis = nothing
        # Resources that go first; while any is set, no other resource registers.
        self.urgent: frozenset[str] = frozenset()

    def offers_hold_since(self, moment: float) -> bool:
        """Whether the offers account for the other plugins and holders found by a scan after `moment`."""
        basis, latest = self.basis, self.latest
        if not latest.present or latest.looked_at < moment:
            return False
        # If the scan found nothing new, do not wait for a decision, which may be busy reading the host.
        return (basis.present and basis.looked_at >= moment) or (
            set(latest.holdings) <= set(basis.holdings)
            and set(latest.other_sockets) <= set(basis.other_sockets)
            and (not latest.other_sockets or latest.allocatable == {})
        )


class Registration:
    def __init__(
        self,
        endpoint: Endpoint,
        kubelet: Arrivals,
        known: Knowledge,
        changes: Broadcast,
        on_change: Callable[[], None],
        scan_soon: Callable[[], None],
    ) -> None:
        self.endpoint = endpoint
        self.attempting = False
        self.lost_at = float("-inf")
        self.withdrawn_at: float | None = None
        self.error: str | None = None
        self._kubelet = kubelet
        self._known = known
        self._changes = changes
        self._on_change = on_change
        self._scan_soon = scan_soon
        self._tried = kubelet.identity  # the kubelet of the last attempt

    @property
    def under_way(self) -> bool:
        return not self.endpoint.streams if self.attempting else self._may_register()

    def offer(self, offer: Offer | None) -> None:
        """Replaces the offer. With None, the resource lists no device until it is closed or offered again."""
        self.withdrawn_at = None if offer else self.withdrawn_at or time.monotonic()
        offer = offer or replace(self.endpoint.offer, devices={})
        if offer != self.endpoint.offer:
            self.endpoint.offer = offer

    async def run(self) -> None:
        """Returns when the resource has been withdrawn, and its socket is gone."""
        server = self.endpoint.server
        while True:
            await first_of(self._keep_registered(), self._changes.until(self._may_close))
            self.attempting = False
            await server.stop()
            if self.withdrawn_at is not None:  # and not offered again while the server stopped
                with suppress(OSError):
                    server.socket.unlink()
                return

    def _may_close(self) -> bool:
        seen, resource = self._known.latest, self.endpoint.offer.resource
        if self.withdrawn_at is None or seen.looked_at < self.withdrawn_at + AFTERGLOW:
            return False
        if not self.endpoint.streams:
            return True
        # Five minutes after its stream ends the kubelet forgets a resource, and restarts no container of it.
        held = any(each.resource == resource for each in seen.holdings)
        # If another plugin has the resource now, the end of our stream would make the kubelet drop it.
        counted = seen.checkpointed if seen.allocatable is None else seen.allocatable
        taken = seen.other_sockets and (self.endpoint.offer.yielded or counted.get(resource))
        return not (held or taken)

    def _may_register(self) -> bool:
        """Whether to register now. Needs a scan for other plugins since the kubelet started or dropped us."""
        offer, kubelet, known = self.endpoint.offer, self._kubelet, self._known
        moment = max(kubelet.since, self.lost_at) if self._tried == kubelet.identity else kubelet.since
        if not offer.devices or offer.yielded or (known.urgent and offer.resource not in known.urgent):
            return False
        return known.offers_hold_since(moment) and kubelet.current

    def _has_new_kubelet(self) -> bool:
        return self._kubelet.identity != self._tried

    async def _keep_registered(self) -> None:
        short_lived = 0
        while True:
            await self._changes.until(self._may_register)
            if self._has_new_kubelet():
                short_lived = 0
            began, self.attempting, self._tried = time.monotonic(), True, self._kubelet.identity
            try:
                await self._attempt()
            except grpc.aio.AioRpcError as error:
                # A kubelet that is restarting is not a fault; one that refuses is.
                refused = error.code() != grpc.StatusCode.UNAVAILABLE or short_lived >= 3
                self.error = error.details() if refused else None
            except OSError as error:
                self.error = str(error)
            self.attempting, self.lost_at = False, time.monotonic()
            if self._has_new_kubelet() and self._kubelet.identity:
                continue
            self._kubelet.expect()
            self._on_change()
            short_lived = short_lived + 1 if self.lost_at - began < 1 or self.error else 0
            if short_lived:
                await self._changes.until(self._has_new_kubelet, backoff(short_lived, 20.0) / 4)
            self._scan_soon()

    async def _attempt(self) -> None:
        endpoint, opened = self.endpoint, self.endpoint.streams_opened
        if endpoint.streams or not endpoint.server.reachable:
            await endpoint.start()  # before Register, which dials back
        request = wire.RegisterRequest(
            version="v1beta1",
            endpoint=endpoint.server.socket.name,
            resource=endpoint.offer.resource,
            options=OPTIONS,
        )
        route = "/v1beta1.Registration/Register"
        register = call(self._kubelet.socket, route, request, wire.Empty, _REGISTER_DEADLINE)
        await first_of(register, self._changes.until(self._has_new_kubelet))

        def replaced() -> bool:
            return not endpoint.server.reachable or self._has_new_kubelet()

        if not await self._changes.until(
            lambda: endpoint.streams_opened > opened or replaced(), _STREAM_DEADLINE
        ):
            raise OSError("the kubelet accepted it, but never asked for its devices")
        log.debug("registered %s at %s", endpoint.offer.resource, endpoint.server.socket)
        self.error = None
        self._on_change()

        def lost() -> bool:
            return replaced() or not endpoint.streams

        await self._changes.until(lambda: lost() or endpoint.offer.yielded)
        # Once another plugin has registered, the kubelet ignores this stream, so taking over means
        # registering again.
        await self._changes.until(lambda: lost() or not endpoint.offer.yielded)
