"""Watches this Node and keeps it in line with the node state. Its troubles never stop local work."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from msgspec import Struct

from agent.cluster import writes
from agent.cluster.api import Api, ApiError, Json, RequestMeter
from agent.cluster.node import Node
from agent.cluster.watch import Watch
from agent.concurrency import backoff, in_thread, wait_for_event
from agent.config import Config
from agent.settings import ClusterAccess
from agent.state import Change, NodeState
from modules.verdict import Verdict, failed, ready, waiting

log = logging.getLogger(__name__)

_LONGEST_BACKOFF = 30.0
_WRITE_SPACING = 0.5  # bounds a fight with another writer, and folds a burst of changes into one
_QUEUED_EVENTS = 50


class _Trouble(Struct):
    error: ApiError
    count: int
    retry_at: float


class ClusterService:
    def __init__(
        self, access: ClusterAccess, config: Config, on_change: Callable[[], None], meter: RequestMeter
    ) -> None:
        self.node: Node | None = None
        self._name = access.node_name
        self.api = Api(access.kubeconfig, meter)
        self.config = config
        self._on_change = on_change
        self._state: NodeState | None = None
        self._events: deque[tuple[Change, str]] = deque(maxlen=_QUEUED_EVENTS)
        self._troubles: dict[str, _Trouble] = {}
        self._listed = False
        self._wake = asyncio.Event()

    @property
    def verdict(self) -> Verdict:
        for name, trouble in list(self._troubles.items()):
            remedy = "Check the agent's permissions." if trouble.error.status in (401, 403) else ""
            return failed("api-error", f"{name}: {trouble.error}", remedy)
        if self.node is None and self._listed:
            return waiting("no-node", f"the cluster has no Node named {self._name}", "Check --node-name.")
        if self.node is None:
            return waiting("connecting", "connecting to the API server")
        return ready("publishing", f"publishing to the Node {self._name}")

    def publish(self, state: NodeState, changes: Iterable[Change]) -> None:
        self._state = state
        self._events.extend((change, _timestamp()) for change in changes if change.notable)
        self._wake.set()

    async def watch(self) -> None:
        await Watch(
            self.api,
            "/api/v1/nodes",
            {"fieldSelector": f"metadata.name={self._name}"},
            on_list=lambda nodes: self._relisted(next(iter(nodes), None)),
            on_event=lambda kind, node: self._see(None if kind == "DELETED" else node),
            on_error=partial(self._note, "watching the Node"),
        ).run()

    def _relisted(self, node: Json | None) -> None:
        if self._troubles.pop("watching the Node", None):
            log.info("the API server answers again")
            self._troubles.clear()
        self._listed = True
        self.node = None  # a list is the truth, even after etcd was restored to an older version
        self._see(node)
        if node is None:
            log.warning("the cluster has no Node named %s", self._name)

    def _see(self, found: Json | None) -> None:
        before, node = self.node, Node.from_json(found) if found else None
        if node and before and node.is_older_than(before):
            return  # the answer to our own write came first
        self.node = node
        self._wake.set()
        if node and (before is None or _intents(before) != _intents(node)):
            self._on_change()

    async def write(self) -> None:
        plans: dict[str, Callable[[Node, NodeState], writes.Write | None]] = {
            "writing our labels": writes.own_labels,
            "writing shared labels": lambda node, state: writes.shared_labels(node, state, self.config),
            "writing annotations": writes.notes,
            "answering HAMi": lambda node, state: writes.handshake(node, state, _timestamp()),
            "writing the condition": lambda node, state: writes.condition(node, state, _timestamp()),
            "removing the startup taint": lambda node, state: writes.startup_taint(node, state, self.config),
            "writing an Event": lambda node, _: (
                writes.event(node, *self._events[0]) if self._events else None
            ),
        }
        while True:
            retries = [trouble.retry_at for name, trouble in self._troubles.items() if name in plans]
            await wait_for_event(self._wake, max(min(retries) - time.monotonic(), 0.1) if retries else None)
            wrote = False
            for name, plan in plans.items():
                node = self.node
                write = plan(node, self._state) if node and self._state else None
                if node is None or write is None:
                    self._troubles.pop(name, None)
                elif name not in self._troubles or self._troubles[name].retry_at <= time.monotonic():
                    await self._send(name, write, node)
                    wrote = True
            if wrote:
                await asyncio.sleep(_WRITE_SPACING)

    async def _send(self, name: str, write: writes.Write, node: Node) -> None:
        is_event = write.method == "POST"
        try:
            answer = await in_thread(partial(write.send, self.api))
            if not is_event and answer["metadata"]["resourceVersion"] == node.version:
                raise ApiError("the server accepted the write but did not keep it; is a webhook undoing it?")
        except ApiError as error:
            # A first conflict only means that the watch is about to bring a newer Node.
            self._note(name, error, quiet=error.status == 409)
            if is_event and error.status in (400, 404, 422):
                self._events.popleft()
            return
        self._troubles.pop(name, None)
        if is_event:
            self._events.popleft()
            self._wake.set()
        elif self.node and self.node.uid == node.uid:
            self._see(answer)

    def _note(self, name: str, error: ApiError, *, quiet: bool = False) -> float:
        count = self._troubles[name].count + 1 if name in self._troubles else 1
        if count == (3 if quiet else 1):
            log.warning("%s: %s", name, error)
        delay = backoff(count, _LONGEST_BACKOFF)
        self._troubles[name] = _Trouble(error, count, time.monotonic() + delay)
        return delay


def _intents(node: Node) -> object:
    return node.labels, {
        key: value for key, value in node.annotations.items() if key.startswith("accelnode.io/")
    }


def _timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
