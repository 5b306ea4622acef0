"""Watches this Node and keeps it in line with the node state. API failures never stop local work."""

from __future__ import annotations

import asyncio
import logging
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from agent.cluster import writes
from agent.cluster.api import Api, ApiError, Json, RequestMeter
from agent.cluster.node import Node
from agent.cluster.summary import summary_of
from agent.cluster.watch import Watch
from agent.concurrency.tasks import Broadcast, wait_for_event
from agent.concurrency.threads import in_thread
from agent.configuration.schema import Config
from agent.configuration.settings import ClusterAccess
from agent.fleet.keys import DOMAIN, SUMMARY
from agent.state import Change, NodeState
from modules.verdict import Verdict, failed, ready, waiting
from probes.text import timestamp

log = logging.getLogger(__name__)

_WATCHING = "watching the Node"
_WRITE_SPACING = 0.5  # bounds a fight with another writer, and folds a burst of changes into one
_QUEUED_EVENTS = 50


class ClusterService:
    def __init__(
        self, access: ClusterAccess, config: Config, on_change: Callable[[], None], meter: RequestMeter
    ) -> None:
        self.node: Node | None = None
        self._name = access.node_name
        self._namespace = access.namespace
        self.api = Api(access.kubeconfig, meter)
        self.config = config
        self._on_change = on_change
        self._state: NodeState | None = None
        self._events: deque[tuple[Change, str]] = deque(maxlen=_QUEUED_EVENTS)
        self._troubles: dict[str, ApiError] = {}  # by task
        self._listed = False
        self._wake = asyncio.Event()
        self.node_changes = Broadcast()

    @property
    def has_labels(self) -> bool:
        node, state = self.node, self._state
        if node is None or state is None:
            return False
        return not (writes.own_labels(node, state) or writes.shared_labels(node, state, self.config))

    @property
    def verdict(self) -> Verdict:
        for name, error in list(self._troubles.items()):
            remedy = "Check the agent's permissions." if error.status in (401, 403) else ""
            return failed("api-error", f"{name}: {error}", remedy)
        if pause := self.api.backoff.paused():
            return failed("api-error", str(pause), "")
        if self.node is None and self._listed:
            return waiting("no-node", f"the cluster has no Node named {self._name}", "Check --node-name.")
        if self.node is None:
            return waiting("connecting", "connecting to the API server")
        return ready("publishing", f"publishing to the Node {self._name}")

    def report(self, task: str, error: ApiError | None) -> None:
        """Shows another service's API error in this service's verdict. None clears it."""
        if error:
            self._troubles[task] = error
        else:
            self._troubles.pop(task, None)

    def publish(self, state: NodeState, changes: Iterable[Change]) -> None:
        self._state = state
        self._events.extend((change, timestamp()) for change in changes if change.notable)
        self._wake.set()

    async def watch(self) -> None:
        await Watch(
            self.api,
            "/api/v1/nodes",
            {"fieldSelector": f"metadata.name={self._name}"},
            on_list=lambda nodes: self._relisted(next(iter(nodes), None)),
            on_event=lambda kind, node: self._see(None if kind == "DELETED" else node),
            on_error=self._watch_failed,
            on_watching=self._watching,
        ).run()

    def _watch_failed(self, error: ApiError) -> None:
        if _WATCHING not in self._troubles:
            log.warning("%s: %s", _WATCHING, error)
        self._troubles[_WATCHING] = error

    def _watching(self) -> None:
        if self._troubles.pop(_WATCHING, None):
            log.info("the API server answers again")
            for name, error in self._troubles.items():
                if error.status is None:  # it failed in the same outage
                    self.api.backoff.reset(name)
            self._wake.set()

    def _relisted(self, node: Json | None) -> None:
        known_missing, self._listed = self._listed and self.node is None, True
        # A list overrides the version check, since etcd may have been restored from a backup.
        self.node = None
        self._see(node)
        if node is None and not known_missing:
            log.warning("the cluster has no Node named %s", self._name)

    def _see(self, found: Json | None) -> None:
        before, node = self.node, Node.from_json(found) if found else None
        if node and before and node.is_older_than(before):
            return  # the reply to our own write was newer than this event
        self.node = node
        self._wake.set()
        self.node_changes.notify()
        if node and (before is None or _intents(before) != _intents(node)):
            self._on_change()

    async def write(self) -> None:
        plans: dict[str, Callable[[Node, NodeState], writes.Write | None]] = {
            "writing our labels": writes.own_labels,
            "writing shared labels": lambda node, state: writes.shared_labels(node, state, self.config),
            "writing annotations": lambda node, state: writes.notes(
                node, state, summary_of(state, self.config, self._namespace)
            ),
            "answering HAMi": lambda node, state: writes.handshake(node, state, timestamp()),
            "writing the condition": lambda node, state: writes.condition(
                node, state, timestamp(), self.config.cluster
            ),
            "removing the startup taint": lambda node, state: writes.startup_taint(node, state, self.config),
            "writing an Event": lambda node, _: (
                writes.event(node, *self._events[0]) if self._events else None
            ),
        }
        pending: list[str] = []
        while True:
            delays = map(self.api.backoff.delay, pending)
            await wait_for_event(self._wake, max(min(delays), 0.1) if pending else None)
            pending, wrote = [], False
            for name, plan in plans.items():
                node = self.node
                write = plan(node, self._state) if node and self._state else None
                if node is None or write is None:
                    self._settled(name)
                    continue
                pending.append(name)
                if not self.api.backoff.delay(name):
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
            if self.api.backoff.failed(name, error) == (3 if error.status == 409 else 1):
                log.warning("%s: %s", name, error)
            self._troubles[name] = error
            if is_event and error.status in (400, 404, 422):
                self._events.popleft()
            return
        self._settled(name)
        if is_event:
            self._events.popleft()
            self._wake.set()
        elif self.node and self.node.uid == node.uid:
            self._see(answer)

    def _settled(self, name: str) -> None:
        self._troubles.pop(name, None)
        self.api.backoff.reset(name)


def _intents(node: Node) -> object:
    """The parts of a Node whose change calls for a new decision."""
    ours = {
        key: value for key, value in node.annotations.items() if key.startswith(DOMAIN) and key != SUMMARY
    }
    return node.labels, ours, node.ending_boot
