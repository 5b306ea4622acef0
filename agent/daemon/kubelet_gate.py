"""Whether the kubelet gives a claim's devices to a pod that asks for an extended resource.

The scheduler does not check. It binds the pod, and a kubelet without the gate starts it with no device.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Callable
from functools import partial

from agent.cluster.api import Api, ApiError
from agent.concurrency.tasks import wait_for_event
from agent.concurrency.threads import in_thread
from agent.decide.extended import GATE, GATES, kubelet_serves
from agent.maintenance.reload import Agent
from probes.kubelet_gates import kubelet_gates

log = logging.getLogger(__name__)

_TASK = "reading the kubelet's version"
_RETRY = 2.0
_STATUS_DELAY = 60.0  # by then a kubelet that was upgraded has written its version to the Node


class KubeletGate:
    def __init__(
        self, agent: Agent, api: Api, registered: asyncio.Event, on_change: Callable[[], None]
    ) -> None:
        self.is_on: bool | None = None  # None: not read yet
        self._has_own_process = False
        self._agent = agent
        self._api = api
        self._registered = registered
        self._on_change = on_change

    async def run(self) -> None:
        """Reads the feature gate at the start, and again whenever a kubelet registers the DRA driver."""
        state = self._agent.state
        await self._read(kubelet_runs=state is not None and state.attributed is not None)
        while True:
            await wait_for_event(self._registered, None)
            await self._read(kubelet_runs=True)
            await wait_for_event(self._registered, _STATUS_DELAY)
            await self._read(kubelet_runs=True)

    async def _read(self, *, kubelet_runs: bool) -> None:
        while True:
            try:
                is_on = await in_thread(partial(self._find, kubelet_runs=kubelet_runs))
                break
            except ApiError:
                await asyncio.sleep(max(self._api.backoff.delay(_TASK), _RETRY))
        if is_on != self.is_on:
            if kubelet_runs and not is_on and self._agent.settings.config.allocation.mode == "dra":
                log.info("the kubelet's feature gate %s is off, so only claims get devices here", GATE)
            self.is_on = is_on
            self._on_change()

    def _find(self, *, kubelet_runs: bool) -> bool:
        gates = kubelet_gates(self._agent.settings.host, GATES)
        self._has_own_process |= gates is not None
        if gates is None and self._has_own_process:  # it is restarting, and will register us again
            return bool(self.is_on)
        if gates is None:  # it is part of another program, as in k3s, so only its version's default is known
            return kubelet_runs and kubelet_serves({}, self._version())
        return gates[GATE] if GATE in gates else kubelet_serves(gates, self._version())

    def _version(self) -> str:
        selector = {"fieldSelector": f"metadata.name={self._agent.settings.node_name}"}
        with self._api.backoff.attempt(_TASK):
            nodes = self._api.request("GET", "/api/v1/nodes", selector)["items"] or [{}]
        return str(nodes[0].get("status", {}).get("nodeInfo", {}).get("kubeletVersion", ""))
