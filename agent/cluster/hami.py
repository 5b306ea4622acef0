"""Finds out what HAMi's scheduler chose for the container that the kubelet is asking about."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TypeVar

from agent.allocation import hami
from agent.allocation.offer import Assignment, AssignmentError, Mount, Offer
from agent.cluster.api import MERGE, Api, ApiError, Json
from agent.cluster.errors import printable
from agent.cluster.hami_pods import Slot, annotations_of, awaits_cards, first_in_line, name_of, next_slot
from agent.cluster.pods import key_of
from agent.concurrency.tasks import backoff
from agent.concurrency.threads import in_thread
from agent.configuration.schema import HamiConfig

log = logging.getLogger(__name__)

T = TypeVar("T")

# The kubelet waits for Allocate without a deadline, and admits no other pod meanwhile.
_DEADLINE = 20.0
_PREFERENCE_DEADLINE = 3.0
_UNLOCK_WAIT = 2.0  # then the kubelet gets its answer, and unlocking continues in the background
_UNLOCK_DEADLINE = 120.0
_LONGEST_PAUSE = 4.0  # even after a longer Retry-After: the kubelet never tries a refused pod again
_CONFLICTS = 5

# Prepares the host for the limiter in a container, given `<pod uid>_<container>`. Raises OSError.
Equip = Callable[[HamiConfig, str], Sequence[Mount]]


class HamiAllocator:
    def __init__(self, api: Api, node: str, config: Callable[[], HamiConfig], equip: Equip) -> None:
        self._api = api
        self._node = node
        self._config = config
        self._equip = equip
        self._lock = asyncio.Lock()

    async def foresee(self, offer: Offer) -> list[str]:
        """The cards that `assign` is about to give, or none if unknown. Raising would fail the pod."""
        give_up = time.monotonic() + _PREFERENCE_DEADLINE
        try:
            _, pod = await _before(give_up, partial(self._pending_pod, offer))
            shares = self._next_slot(pod, offer).shares
        except AssignmentError:
            return []
        cards = {device.variables.get("uuid"): device.card for device in offer.devices.values()}
        return [cards[share.uuid] for share in shares if share.uuid in cards]

    async def assign(self, offer: Offer, count: int) -> Assignment:
        async with self._lock:
            give_up = time.monotonic() + _DEADLINE
            node, pod = await _before(give_up, partial(self._pending_pod, offer))
            try:
                slot = self._next_slot(pod, offer)
                assignment = await _before(give_up, partial(self._take, pod, slot, offer, count))
            except AssignmentError as error:
                log.warning("HAMi's pod %s: %s", name_of(pod), error)
                await self._finish(node, pod, failed=True)
                raise
            if slot.is_last:
                await self._finish(node, pod, failed=False)
            return assignment

    def _pending_pod(self, offer: Offer, give_up: float) -> tuple[Json, Json]:
        """The Node and the pod being admitted. The kubelet names no pod, but HAMi's node lock does."""
        node = self._request(give_up, "GET", f"/api/v1/nodes/{self._node}")
        holder = hami.lock_holder(annotations_of(node).get(hami.LOCK, ""))
        try:
            pod = holder and self._request(give_up, "GET", _pod_path(holder))
            if pod and awaits_cards(pod, self._node):
                return node, pod
        except ApiError as error:
            if error.status not in (403, 404):  # 403: the role of an earlier release may only list pods
                raise
        query = {"fieldSelector": f"spec.nodeName={self._node},status.phase=Pending"}
        listed = self._request(give_up, "GET", "/api/v1/pods", query)["items"] or ()
        waiting = [pod for pod in listed if awaits_cards(pod, self._node)]
        waiting = [pod for pod in waiting if key_of(pod) == holder] or waiting
        return node, first_in_line(waiting, partial(self._next_slot, offer=offer))

    def _next_slot(self, pod: Json, offer: Offer) -> Slot:
        return next_slot(pod, offer.resource, init_containers=self._config().init_container_slots)

    def _take(self, pod: Json, slot: Slot, offer: Offer, count: int, give_up: float) -> Assignment:
        config = self._config()
        if len(slot.shares) != count:
            raise AssignmentError(
                f"the kubelet asks for {count} GPUs, which {hami.TO_ALLOCATE} does not list next"
            )
        usable = {device.variables["uuid"]: device.id for device in offer.devices.values() if device.healthy}
        if unusable := [share.uuid for share in slot.shares if share.uuid not in usable]:
            raise AssignmentError(
                f"HAMi chose {printable(unusable[0])}, which is not a healthy GPU of this node"
            )
        try:
            mounts = self._equip(config, f"{pod['metadata']['uid']}_{slot.container}")
        except OSError as error:
            raise AssignmentError(
                f"it would run without limits: {error.filename}: {error.strerror}"
            ) from None
        if time.monotonic() >= give_up:  # the kubelet has already been refused
            raise AssignmentError("the host answered too late")
        phase = {hami.PHASE: "success"} if slot.is_last else {}
        self._annotate(give_up, pod, {hami.TO_ALLOCATE: hami.encode_slots(slot.rest)} | phase)
        cache = f"{config.directory.rstrip('/')}/{uuid.uuid4()}.cache"
        return Assignment(
            tuple(usable[share.uuid] for share in slot.shares),
            hami.limits(slot.shares, cache, oversubscribed=config.memory_scaling > 1),
            tuple(mount for mount in mounts if mount.container_path != hami.PRELOAD or not slot.opts_out),
        )

    async def _finish(self, node: Json, pod: Json, *, failed: bool) -> None:
        """Releases the node lock so that the scheduler can bind the next pod. Errors are only logged."""
        give_up = time.monotonic() + _UNLOCK_DEADLINE

        def finish() -> None:
            if failed:
                with suppress(ApiError):
                    self._annotate(time.monotonic() + _DEADLINE, pod, {hami.PHASE: "failed"})
            try:
                self._unlock(give_up, node, pod)
            except ApiError as error:
                log.warning("HAMi's node lock stays until it expires: %s", error)

        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(in_thread(finish), _UNLOCK_WAIT)

    def _annotate(self, give_up: float, pod: Json, annotations: dict[str, str]) -> None:
        body = {"metadata": {"uid": pod["metadata"]["uid"], "annotations": annotations}}
        self._request(give_up, "PATCH", _pod_path(key_of(pod)), body=body)

    def _unlock(self, give_up: float, node: Json, pod: Json) -> None:
        """Removes the node lock if this pod holds it, but not a later lock of a pod with the same name."""
        path, lock = f"/api/v1/nodes/{self._node}", annotations_of(node).get(hami.LOCK)
        if lock is None or hami.lock_holder(lock) not in (None, key_of(pod)):
            return
        for conflicts in range(_CONFLICTS + 1):
            guard = {"resourceVersion": node["metadata"]["resourceVersion"]}
            try:
                self._request(
                    give_up, "PATCH", path, body={"metadata": {**guard, "annotations": {hami.LOCK: None}}}
                )
                return
            except ApiError as error:
                if error.status != 409 or conflicts == _CONFLICTS:
                    raise
            node = self._request(give_up, "GET", path)
            if annotations_of(node).get(hami.LOCK) != lock:
                return

    def _request(
        self,
        give_up: float,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        body: Json | None = None,
    ) -> Json:
        """Sends a request, retrying while the server is busy or unreachable. It must be safe to repeat."""
        failures = itertools.count(1)
        while True:
            try:
                return self._api.request(method, path, query, body, MERGE, urgent=True)
            except ApiError as error:
                pause = min(max(error.retry_after, backoff(next(failures), 16) / 8), _LONGEST_PAUSE)
                transient = error.status is None or error.status == 429 or error.status >= 500
                if not transient or time.monotonic() + pause >= give_up:
                    raise
            time.sleep(pause)


async def _before(give_up: float, step: Callable[[float], T]) -> T:
    """Runs `step(give_up)` in a thread. An API error or a missed deadline becomes AssignmentError."""
    try:
        return await asyncio.wait_for(in_thread(partial(step, give_up)), give_up - time.monotonic())
    except (ApiError, asyncio.TimeoutError) as error:
        raise AssignmentError(f"HAMi's choice cannot be read: {str(error) or 'no answer'}") from None


def _pod_path(key: tuple[str, str]) -> str:
    return "/api/v1/namespaces/{}/pods/{}".format(*key)
