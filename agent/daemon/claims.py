"""Dynamic Resource Allocation as one service: slices to the API server, claims from the kubelet."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from agent.allocation.offer import DRA_DRIVER, AssignmentError, Prepared
from agent.cluster.api import Api, ApiError, Json
from agent.cluster.errors import printable
from agent.cluster.service import ClusterService
from agent.cluster.slices import GROUP, SliceService
from agent.concurrency.threads import in_thread
from agent.daemon.kubelet_gate import KubeletGate
from agent.decide.claims import CLAIM_KIND, is_lost, objection
from agent.decide.extended import with_resources
from agent.kubelet.dra import ClaimHandlers, DraEndpoint
from agent.kubelet.endpoint import RpcMeter
from agent.maintenance.reload import Agent
from agent.persistence.memory import Claim
from agent.state import NodeState
from modules.verdict import Verdict
from probes.cgroups import pod_cgroups

_NAME = re.compile(r"[a-z0-9][-a-z0-9.]{0,252}")
_LOST_POLL = 30.0


class ClaimService:
    def __init__(
        self,
        agent: Agent,
        cluster: ClusterService,
        kubelet_root: Path,
        on_change: Callable[[], None],
        meter: RpcMeter,
    ) -> None:
        self._agent = agent
        self._api: Api = cluster.api
        self._pool = agent.settings.node_name
        self._lock = asyncio.Lock()
        self._state: NodeState | None = None
        self._slices = SliceService(cluster.api, self._pool, lambda: cluster.node, on_change, cluster.report)
        handlers = ClaimHandlers(self._prepare, self._unprepare)
        self._endpoint = DraEndpoint(kubelet_root, self._pool, handlers, on_change, meter)
        self._gate = KubeletGate(agent, cluster.api, self._endpoint.registered, self._publish_slices)

    @property
    def trouble(self) -> Verdict | None:
        return self._slices.trouble or self._endpoint.trouble

    def publish(self, state: NodeState) -> None:
        self._state = state
        self._publish_slices()
        self._endpoint.publish(state.claimable.values())

    def _publish_slices(self) -> None:
        """Waits until the kubelet's feature gate is known, or each restart would write the slices twice."""
        if self._state is None or self._gate.is_on is None:
            return
        named = with_resources(self._state, self._agent.settings.config)
        self._slices.publish(named if self._gate.is_on else self._state.claimable.values())

    async def run(self) -> None:
        await asyncio.gather(self._slices.run(), self._endpoint.run(), self._gate.run(), self._forget_ended())

    def _with_lost_devices(self) -> dict[str, Claim]:
        state, claims = self._agent.state, self._agent.memory.claims
        devices = state.claimable.values() if state and claims else ()
        lost = {device.name for device in devices if is_lost(device)}
        return {uid: claim for uid, claim in claims.items() if not lost.isdisjoint(claim.devices)}

    async def _forget_ended(self) -> None:
        """Releases ended claims on devices that no longer exist, as after a change of layout.

        Such a claim keeps its card from new claims, so no `_prepare` would ever find that it has ended.
        """
        while True:
            await self._agent.cycles.until(self._with_lost_devices)
            for uid, claim in self._with_lost_devices().items():
                with suppress(AssignmentError):  # the API server is unreachable
                    if not await self._lives(uid, claim):
                        await self._unprepare(uid)
            await asyncio.sleep(_LOST_POLL)

    async def _prepare(self, namespace: str, name: str, uid: str) -> list[Prepared]:
        """Records a claim and returns its devices. A known claim needs no API server, as after a reboot."""
        agent = self._agent
        async with self._lock:
            claim = agent.memory.claims.get(uid) or await self._fetch(namespace, name, uid)
            if claim is None:
                asked = printable(f"{namespace}/{name}")
                raise AssignmentError(f"the claim {asked} is gone, or has no device of this node")
            others = await self._still_held(uid, claim)
            state = self._state or agent.state  # `agent.state` lags while the loop writes its files
            devices = state.claimable if state else {}
            if reason := objection(claim, others, devices, known=uid in agent.memory.claims):
                raise AssignmentError(reason)
            if not await agent.commit(lambda memory: replace(memory, claims=others | {uid: claim})):
                raise AssignmentError("the agent cannot write its state file or its CDI specs")
        return [
            Prepared(device, requests, (devices[device].cdi_name, f"{CLAIM_KIND}={uid}"))
            for device, requests in claim.devices.items()
        ]

    async def _unprepare(self, uid: str) -> None:
        async with self._lock:
            if uid in self._agent.memory.claims:
                rest = {key: claim for key, claim in self._agent.memory.claims.items() if key != uid}
                await self._agent.commit(lambda memory: replace(memory, claims=rest))

    async def _still_held(self, uid: str, wanted: Claim) -> dict[str, Claim]:
        """The other claims, less those on the same devices that ended without the kubelet telling us."""
        return {
            key: other
            for key, other in self._agent.memory.claims.items()
            if key != uid
            and (other.devices.keys().isdisjoint(wanted.devices) or await self._lives(key, other))
        }

    async def _lives(self, uid: str, claim: Claim) -> bool:
        """Whether the claim exists or one of its pods runs: a force-deleted pod may outlive its claim."""
        running = await in_thread(partial(pod_cgroups, self._agent.settings.host))
        if any(pod in (running or ()) for pod in claim.pods):
            return True
        return await self._fetch(claim.namespace, claim.name, uid) is not None

    async def _fetch(self, namespace: str, name: str, uid: str) -> Claim | None:
        if not all(map(_NAME.fullmatch, (namespace, name, uid))):
            return None
        path = f"{GROUP}/namespaces/{namespace}/resourceclaims/{name}"
        try:
            item = await in_thread(partial(self._api.request, "GET", path, urgent=True))
        except ApiError as error:
            if error.status == 404:
                return None
            raise AssignmentError(f"the claim {namespace}/{name} cannot be read: {error}") from None
        return _claim_from(item, self._pool) if item["metadata"]["uid"] == uid else None


def _claim_from(item: Json, pool: str) -> Claim | None:
    status: Mapping[str, Any] = item.get("status", {})
    results = status.get("allocation", {}).get("devices", {}).get("results", ())
    ours = [result for result in results if (result["driver"], result["pool"]) == (DRA_DRIVER, pool)]
    devices: dict[str, tuple[str, ...]] = {}
    for result in ours:  # a pod names a request, never the subrequest after the slash
        name = printable(result["device"])
        devices[name] = (*devices.get(name, ()), result["request"].partition("/")[0])
    pods = tuple(consumer["uid"] for consumer in status.get("reservedFor", ()))
    observes = all(result.get("adminAccess") for result in ours)
    return (
        Claim(item["metadata"]["namespace"], item["metadata"]["name"], devices, pods, observes)
        if ours
        else None
    )
