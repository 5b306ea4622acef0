"""The tests themselves. Each public method of `Bench` is one request to a worker."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

from probes.chroot import change_root
from probes.exercise import CARD_BYTES, RDMA_BYTES, CheckError, InconclusiveError, UnsupportedError
from probes.exercise.accelerator import Accelerator
from probes.exercise.verbs import QUEUE_DEPTH, Loopback, Region
from probes.text import real_name

_WINDOW = 0.1  # seconds, for one rate
_INVERTED = bytes(range(255, -1, -1))
_FLUSH_BYTES = 64

Rates = dict[str, float]  # bytes a second, by direction


class Bench:
    _accelerator: Accelerator
    _loopback: Loopback

    def __init__(self, api: type[Accelerator] | None) -> None:
        self._api = api
        self._memory: dict[str, int] = {}  # on each card, by its address
        self._buffers: list[mmap.mmap] = []

    def settle(self, root: str, cpus: Sequence[int]) -> None:
        """Pins the process to the card's CPUs, so that it gets NUMA-local memory, and chroots to the host."""
        if allowed := os.sched_getaffinity(0) & set(cpus):
            os.sched_setaffinity(0, allowed)
        change_root(root)

    def open_port(self, library: str, device: str, port: int) -> None:
        """Opens the RDMA port. Call before `start`, which may enter a container without RDMA providers."""
        self._loopback = Loopback(real_name(library), real_name(device), port)
        self._host = self._pageable(RDMA_BYTES)

    def start(self, root: str, library: str, uuids: Mapping[str, str | None]) -> None:
        assert self._api
        change_root(real_name(root))
        self._accelerator = self._api(real_name(library))
        self._accelerator.start(uuids)

    def open_card(self, address: str) -> None:
        self._accelerator.use(address)
        self._card = self._memory[address] = self._accelerator.allocate(CARD_BYTES)
        if len(self._memory) == 1:
            try:
                self._staging = self._accelerator.allocate_pinned(CARD_BYTES)
            except UnsupportedError:
                self._staging = self._pageable(CARD_BYTES)

    def memory(self) -> None:
        """Writes and reads back a random pattern and its inverse, so that every bit has had both values."""
        pattern = os.urandom(CARD_BYTES)
        for data in (pattern, pattern.translate(_INVERTED)):
            self._put(data)
            _compare(data, self._get(len(data)), "read back from its memory")

    def copy_rates(self) -> Rates:
        card = self._accelerator
        return {
            "in": self._copy_rate(partial(card.copy_in, self._card, self._staging, CARD_BYTES)),
            "out": self._copy_rate(partial(card.copy_out, self._staging, self._card, CARD_BYTES)),
        }

    def peer(self, source: str, target: str) -> None:
        self._select(source)
        if not self._accelerator.reach(target):
            raise UnsupportedError(f"it has no direct way to {target}")
        self._put(pattern := os.urandom(CARD_BYTES))
        self._accelerator.copy_to_peer(target, self._memory[target], self._card, CARD_BYTES)
        self._accelerator.wait()
        self._select(target)
        self._accelerator.wait()
        _compare(pattern, self._get(CARD_BYTES), f"copied to {target}")

    def peer_rates(self, source: str, target: str) -> Rates:
        self._select(source)
        copy = partial(self._accelerator.copy_to_peer, target, self._memory[target], self._card, CARD_BYTES)
        return {"out": self._copy_rate(copy)}

    def control(self) -> None:
        """The control test: RDMA between two host buffers, with no accelerator involved."""
        other = self._pageable(RDMA_BYTES)
        try:
            with self._regions("host", other) as regions:
                self._both_ways(*regions, partial(_fill, other), partial(ctypes.string_at, other))
        except CheckError as error:
            if self._loopback.link_local:
                raise InconclusiveError(f"{error}, on a port that has only a link-local address") from None
            raise

    def control_rates(self) -> Rates:
        with self._regions("host", self._pageable(RDMA_BYTES)) as (host, other):
            return {"in": self._rdma_rate(host, other)}

    def transfer(self, route: str) -> None:
        with self._regions(route, self._card) as regions:
            self._both_ways(*regions, self._put, self._get)

    def transfer_rates(self, route: str) -> Rates:
        with self._regions(route, self._card) as (host, card):
            return {"in": self._rdma_rate(host, card), "out": self._rdma_rate(card, host)}

    def _both_ways(
        self, host: Region, other: Region, put: Callable[[bytes], None], get: Callable[[int], bytes]
    ) -> None:
        """Verifies an RDMA write and read. `put` and `get` bypass the NIC, to expose a stray transfer."""
        _fill(self._host, pattern := os.urandom(RDMA_BYTES))
        self._loopback.write(host, other, RDMA_BYTES)
        self._loopback.read(other, host, _FLUSH_BYTES)  # a write may be complete before it has left PCIe
        _compare(pattern, get(RDMA_BYTES), "written by RDMA")
        put(pattern := pattern.translate(_INVERTED))
        self._loopback.read(other, host, RDMA_BYTES)
        _compare(pattern, ctypes.string_at(self._host, RDMA_BYTES), "read by RDMA")

    @contextmanager
    def _regions(self, route: str, address: int) -> Iterator[tuple[Region, Region]]:
        """Registers the host buffer and `address`, and connects a queue pair, which is destroyed first."""
        loopback = self._loopback
        with ExitStack() as stack:
            host = stack.enter_context(loopback.registered(self._host, RDMA_BYTES, on_host=True))
            if route == "dmabuf":
                descriptor, offset = self._accelerator.export(address, CARD_BYTES)
                stack.callback(os.close, descriptor)
                other = loopback.imported(descriptor, offset, address, RDMA_BYTES)
            else:
                other = loopback.registered(address, RDMA_BYTES, on_host=route == "host")
            region = stack.enter_context(other)
            stack.enter_context(loopback.connected())
            yield host, region

    def _select(self, address: str) -> None:
        self._accelerator.use(address)
        self._card = self._memory[address]

    def _put(self, data: bytes) -> None:
        _fill(self._staging, data)
        self._accelerator.copy_in(self._card, self._staging, len(data))
        self._accelerator.wait()

    def _get(self, size: int) -> bytes:
        ctypes.memset(self._staging, 0, size)  # or a copy that did nothing would pass
        self._accelerator.copy_out(self._staging, self._card, size)
        self._accelerator.wait()
        return ctypes.string_at(self._staging, size)

    def _copy_rate(self, copy: Callable[[], None]) -> float:
        def batch() -> None:
            for _ in range(QUEUE_DEPTH):
                copy()
            self._accelerator.wait()

        return _rate(batch, QUEUE_DEPTH * CARD_BYTES)

    def _rdma_rate(self, source: Region, target: Region) -> float:
        return _rate(
            partial(self._loopback.write, source, target, RDMA_BYTES, QUEUE_DEPTH), QUEUE_DEPTH * RDMA_BYTES
        )

    def _pageable(self, size: int) -> int:
        self._buffers.append(mmap.mmap(-1, size, mmap.MAP_PRIVATE))
        return ctypes.addressof(ctypes.c_char.from_buffer(self._buffers[-1]))


def _rate(move: Callable[[], None], size: int) -> float:
    """Bytes per second of the fastest try in a window, which hides link wake-up and a busy CPU."""
    began, quickest = time.perf_counter(), float("inf")
    while (before := time.perf_counter()) < began + _WINDOW or quickest == float("inf"):
        move()
        quickest = min(quickest, time.perf_counter() - before)
    return size / quickest


def _fill(address: int, data: bytes) -> None:
    ctypes.memmove(address, data, len(data))


def _compare(sent: bytes, received: bytes, how: str) -> None:
    if sent == received:
        return
    wrong = (int.from_bytes(sent, "big") ^ int.from_bytes(received, "big")).to_bytes(len(sent), "big")
    count, first = len(wrong) - wrong.count(0), len(wrong) - len(wrong.lstrip(b"\0"))
    raise CheckError(f"wrong data: {count} of {len(sent)} bytes {how} differ, the first at offset {first}")
