"""One resource's socket: a gRPC server that answers from the latest offer, and from HAMi's choice if any."""

from __future__ import annotations

import inspect
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc

from agent.allocation.offer import Assignment, AssignmentError, Offer
from agent.concurrency.tasks import Broadcast
from agent.kubelet import answers
from agent.kubelet.preference import on_cards
from agent.kubelet.wire import device_plugin as wire

RpcMeter = Callable[[str, str, str, float | None], None]  # resource, method, code, seconds unless a stream
Assign = Callable[[Offer, int], Awaitable[Assignment]]  # asks a scheduler which cards, given how many
Foresee = Callable[[Offer], Awaitable[Sequence[str]]]  # the cards of the next assignment, if they are known

_LONGEST_PATH = 107
OPTIONS = wire.Options(preferred_allocation=True)


def identity_of(socket: Path) -> tuple[int, int] | None:
    """The inode and mtime, which tell a socket from a replacement that reuses the inode. None if missing."""
    try:
        found = socket.stat()
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns


class Server:
    def __init__(self, socket: Path) -> None:
        self.socket = socket
        self._server: grpc.aio.Server | None = None
        self._identity: tuple[int, int] | None = None

    @property
    def reachable(self) -> bool:
        """False once someone has unlinked the socket, as the kubelet does whenever it starts."""
        serving = self._server is not None and self._identity is not None
        return serving and identity_of(self.socket) == self._identity

    async def start(self, services: Mapping[str, dict[str, grpc.RpcMethodHandler[Any, Any]]]) -> None:
        await self.stop()
        self.socket.unlink(missing_ok=True)
        server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(*each) for each in services.items()]
        )
        try:
            server.add_insecure_port(f"unix:{self.socket}")
        except RuntimeError:
            why = ", which is too long for a socket" if len(bytes(self.socket)) > _LONGEST_PATH else ""
            raise OSError(f"cannot listen at {self.socket}{why}") from None
        await server.start()
        self._server, self._identity = server, identity_of(self.socket)

    async def stop(self) -> None:
        server, self._server = self._server, None
        if server:
            await server.stop(grace=None)


class Endpoint:
    def __init__(
        self,
        socket: Path,
        offer: Offer,
        changes: Broadcast,
        meter: RpcMeter,
        assign: Assign | None = None,
        foresee: Foresee | None = None,
    ) -> None:
        self._assign = assign
        self._foresee = foresee
        self.server = Server(socket)
        self.offer = offer
        self.published: frozenset[str] = frozenset()
        self.streams = 0
        self.streams_opened = 0
        self._changes = changes
        self._meter = meter

    async def start(self) -> None:
        handlers = {
            "GetDevicePluginOptions": self._unary("GetDevicePluginOptions", wire.Empty, lambda *_: OPTIONS),
            "Allocate": self._unary("Allocate", wire.AllocateRequest, self._allocate),
            "GetPreferredAllocation": self._unary(
                "GetPreferredAllocation", wire.PreferenceRequest, self._prefer
            ),
            "PreStartContainer": self._unary("PreStartContainer", wire.DeviceIds, lambda *_: wire.Empty()),
            "ListAndWatch": grpc.unary_stream_rpc_method_handler(self._list_and_watch, wire.Empty.FromString),
        }
        await self.server.start({"v1beta1.DevicePlugin": handlers})

    def _unary(
        self, method: str, request_type: Any, answer: Callable[[Offer, Any], Any]
    ) -> grpc.RpcMethodHandler[Any, Any]:
        async def handle(request: Any, context: grpc.aio.ServicerContext[Any, Any]) -> Any:
            began = time.perf_counter()
            try:
                pending = answer(self.offer, request)
                reply = (await pending if inspect.isawaitable(pending) else pending).SerializeToString()
            except answers.RefusedError as refusal:
                self._meter(self.offer.resource, method, refusal.code.name, time.perf_counter() - began)
                await context.abort(refusal.code, str(refusal))
            self._meter(self.offer.resource, method, "OK", time.perf_counter() - began)
            return reply

        return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString)

    async def _prefer(self, offer: Offer, request: Any) -> Any:
        """Prefers the cards that HAMi chose, so that the kubelet and pod-resources name the right ones."""
        if offer.assigned and self._foresee and request.containers:
            choice = request.containers[0]  # the kubelet asks for one container at a time
            wanted = on_cards(offer, await self._foresee(offer), choice.available, choice.required)
            choice.required[:] = wanted[: max(choice.size, len(choice.required))]
        return answers.prefer(offer, request)

    async def _allocate(self, offer: Offer, request: Any) -> Any:
        if not offer.assigned:
            return answers.allocate(offer, request)
        reply = wire.AllocateResponse()
        try:
            if self._assign is None:
                raise AssignmentError("HAMi's choice is on the API server, and the agent has no credentials")
            for container in request.containers:
                assignment = await self._assign(offer, len(container.ids))
                answers.fill_allocation(reply.containers.add(), offer, assignment)
        except AssignmentError as error:
            raise answers.RefusedError(grpc.StatusCode.FAILED_PRECONDITION, str(error)) from None
        return reply

    async def _list_and_watch(self, request: Any, context: Any) -> AsyncIterator[bytes]:
        def closed(_: object) -> None:
            self.streams -= 1
            self._changes.notify()

        # Not `finally`: a cancelled call can leave this generator suspended until it is collected.
        context.add_done_callback(closed)
        self.streams += 1
        self.streams_opened += 1
        self._changes.notify()
        self._meter(self.offer.resource, "ListAndWatch", "OK", None)
        sent = None
        while True:
            offer = self.offer
            listing = answers.device_list(offer).SerializeToString()
            # Send nothing for a resource left to another plugin. Ending the stream would make most kubelets
            # drop that plugin.
            if listing != sent and not offer.yielded:
                self.published = self.published.union(offer.devices)
                yield listing
                sent = listing
            await self._successor_of(offer)

    async def _successor_of(self, offer: Offer) -> None:
        await self._changes.until(lambda: self.offer is not offer)
