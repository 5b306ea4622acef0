"""The kubelet's side of Dynamic Resource Allocation: registration, preparing claims, and device health.

One socket in the kubelet's registry serves all three, so the agent need not know its path outside the pod.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import grpc
from msgspec import Struct

from agent.allocation.offer import DRA_DRIVER, OWN_PREFIX, AssignmentError, Claimable, Prepared
from agent.concurrency.tasks import Broadcast
from agent.kubelet.endpoint import RpcMeter, Server
from agent.kubelet.wire import Messages
from modules.verdict import Verdict, failed, waiting

_SOCKET_POLL = 2.0
_HEALTH_INTERVAL = 10.0  # the kubelet forgets a device's health after 30 s
_HEALTHY, _UNHEALTHY = 1, 2

dra = Messages(
    "dra",
    Empty={},
    PluginInfo={1: "type string", 2: "name string", 4: "versions string[]"},
    Registered={1: "registered bool", 2: "error string"},
    Claims={1: "claims Claim[]"},
    Claim={1: "namespace string", 2: "uid string", 3: "name string"},
    PrepareResponse={1: "claims PrepareEntry[]"},
    PrepareEntry={1: "uid string", 2: "result PrepareResult"},
    PrepareResult={1: "devices Device[]", 2: "error string"},
    Device={1: "requests string[]", 2: "pool string", 3: "name string", 4: "cdi_names string[]"},
    UnprepareResponse={1: "claims UnprepareEntry[]"},
    UnprepareEntry={1: "uid string", 2: "result UnprepareResult"},
    UnprepareResult={1: "error string"},
    HealthList={1: "devices Health[]"},
    Health={1: "device DeviceName", 2: "health int32", 3: "at int64", 5: "message string"},
    DeviceName={1: "pool string", 2: "name string"},
)


class ClaimHandlers(Struct, frozen=True):
    """Both handlers raise AssignmentError on failure."""

    prepare: Callable[[str, str, str], Awaitable[list[Prepared]]]  # namespace, name, UID
    unprepare: Callable[[str], Awaitable[None]]


class DraEndpoint:
    def __init__(
        self,
        kubelet_root: Path,
        pool: str,
        handlers: ClaimHandlers,
        on_change: Callable[[], None],
        meter: RpcMeter,
    ) -> None:
        self.trouble: Verdict | None = waiting("registering", f"registering {DRA_DRIVER} with the kubelet")
        self._server = Server(kubelet_root / "plugins_registry" / f"{OWN_PREFIX}dra.sock")
        self._pool = pool
        self._handlers = handlers
        self._on_change = on_change
        self._meter = meter
        self._health: dict[str, str | None] = {}
        self._changes = Broadcast()
        self.registered = asyncio.Event()  # set whenever a kubelet has found us, as each new one does

    def publish(self, devices: Iterable[Claimable]) -> None:
        self._health = {device.name: device.trouble for device in devices}
        self._changes.notify()

    async def run(self) -> None:
        """Keeps the socket listening. The kubelet finds it by itself, also after a restart."""
        try:
            while True:
                if not self._server.reachable and self._server.socket.parent.is_dir():
                    await self._listen()
                await self._changes.until(lambda: False, _SOCKET_POLL)
        finally:
            await self._server.stop()

    async def _listen(self) -> None:
        plugin = {
            "NodePrepareResources": self._unary(self._prepare, dra.Claims),
            "NodeUnprepareResources": self._unary(self._unprepare, dra.Claims),
        }
        health: dict[str, Any] = {"NodeWatchResources": grpc.unary_stream_rpc_method_handler(self._watch)}
        registration = {
            "GetInfo": self._unary(self._info, dra.Empty),
            "NotifyRegistrationStatus": self._unary(self._registered, dra.Registered),
        }
        try:
            await self._server.start(
                {
                    "pluginregistration.Registration": registration,
                    "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin": plugin,
                    "v1.DRAResourceHealth": health,
                    "v1alpha1.DRAResourceHealth": health,
                }
            )
        except OSError as error:
            self._report(str(error))

    def _unary(
        self, answer: Callable[[Any], Awaitable[Any]], request_type: Any
    ) -> grpc.RpcMethodHandler[Any, Any]:
        async def handle(request: Any, _: object) -> Any:
            return (await answer(request)).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle, request_type.FromString)

    async def _info(self, _: object) -> Any:
        versions = "v1.DRAPlugin", "v1.DRAResourceHealth", "v1alpha1.DRAResourceHealth"
        return dra.PluginInfo(type="DRAPlugin", name=DRA_DRIVER, versions=versions)

    async def _registered(self, status: Any) -> Any:
        self._report(None if status.registered else status.error)
        self.registered.set()
        return dra.Empty()

    def _report(self, error: str | None) -> None:
        remedy = "Check --kubelet-dir, and that the kubelet is 1.34 or newer."
        message = f"{DRA_DRIVER} cannot be registered: {error}"
        self.trouble = None if error is None else failed("not-registered", message, remedy)
        self._on_change()

    async def _prepare(self, request: Any) -> Any:
        reply = dra.PrepareResponse()
        for claim in request.claims:
            began, result = time.perf_counter(), reply.claims.add(uid=claim.uid, result={}).result
            try:
                for each in await self._handlers.prepare(claim.namespace, claim.name, claim.uid):
                    result.devices.add(
                        requests=each.requests, pool=self._pool, name=each.name, cdi_names=each.cdi_names
                    )
            except AssignmentError as error:
                result.error = str(error)
            self._count("NodePrepareResources", result, began)
        return reply

    async def _unprepare(self, request: Any) -> Any:
        reply = dra.UnprepareResponse()
        for claim in request.claims:
            began, result = time.perf_counter(), reply.claims.add(uid=claim.uid, result={}).result
            try:
                await self._handlers.unprepare(claim.uid)
            except AssignmentError as error:
                result.error = str(error)
            self._count("NodeUnprepareResources", result, began)
        return reply

    def _count(self, method: str, result: Any, began: float) -> None:
        self._meter(
            DRA_DRIVER, method, "FAILED_PRECONDITION" if result.error else "OK", time.perf_counter() - began
        )

    async def _watch(self, request: object, context: object) -> AsyncIterator[bytes]:
        self._meter(DRA_DRIVER, "NodeWatchResources", "OK", None)
        while True:
            sent, reply = self._health, dra.HealthList()
            for name, trouble in sent.items():
                reply.devices.add(
                    device={"pool": self._pool, "name": name},
                    health=_UNHEALTHY if trouble else _HEALTHY,
                    at=int(time.time()),
                    message=trouble,
                )
            yield reply.SerializeToString()
            await self._changes.until(partial(self._differs_from, sent), _HEALTH_INTERVAL)

    def _differs_from(self, sent: object) -> bool:
        return self._health != sent
