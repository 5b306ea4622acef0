"""Cambricon's cards through its driver API. Unlike in CUDA, a device's handle has 64 bits."""

from __future__ import annotations

from collections.abc import Mapping
from ctypes import byref, c_int, c_uint64, c_void_p

from probes.exercise import UnsupportedError
from probes.exercise.accelerator import Accelerator

_HAS_DMA_BUF = 0x313  # a device's attribute
_DMA_BUF_FD = 1


class Api(Accelerator):
    # Out of host memory, card memory or the process's quota; out of contexts; mixed card generations.
    NO_VERDICT = 100010, 100100, 100101, 100202, 100013
    UNSUPPORTED = (100050,)

    def describe(self, status: int) -> str:
        return self.words(status, "cnGetErrorName", "cnGetErrorString")

    def start(self, uuids: Mapping[str, str | None]) -> None:
        self._cards: dict[str, tuple[c_uint64, c_void_p]] = {}
        self.call("cnInit", 0)

    def use(self, address: str) -> None:
        if address not in self._cards:
            device, context = c_uint64(), c_void_p()
            self.call("cnDeviceGetByPCIBusId", byref(device), address.encode())
            self.call("cnCtxCreate", byref(context), 0, device)
            self._cards[address] = device, context
        self._device, self._context = self._cards[address]
        self.call("cnCtxSetCurrent", self._context)

    def allocate(self, size: int) -> int:
        self.call("cnMalloc", byref(memory := c_uint64()), c_uint64(size))
        return memory.value

    def allocate_pinned(self, size: int) -> int:
        self.call("cnMallocHost", byref(memory := c_void_p()), c_uint64(size))
        return memory.value or 0

    def copy_in(self, target: int, source: int, size: int) -> None:
        self.call("cnMemcpy", c_uint64(target), c_uint64(source), c_uint64(size))

    copy_out = copy_in  # the addresses tell the direction

    def wait(self) -> None:
        self.call("cnCtxSync")

    def export(self, memory: int, size: int) -> tuple[int, int]:
        able, descriptor = c_int(), c_int()
        if hasattr(self.library, "cnMemGetHandleForAddressRange"):  # an older driver refuses the attribute
            self.call("cnDeviceGetAttribute", byref(able), _HAS_DMA_BUF, self._device)
        if not able.value:
            raise UnsupportedError("Cambricon's driver has no DMA-BUF for this card")
        whole = c_uint64(memory), c_uint64(size)
        self.call("cnMemGetHandleForAddressRange", byref(descriptor), *whole, _DMA_BUF_FD, c_uint64(0))
        return descriptor.value, 0

    def reach(self, peer: str) -> bool:
        self.call("cnDeviceCanPeerAble", byref(able := c_int()), self._device, self._cards[peer][0])
        return bool(able.value)

    def copy_to_peer(self, peer: str, target: int, source: int, size: int) -> None:
        theirs = self._cards[peer][1]
        self.call("cnMemcpyPeer", c_uint64(target), theirs, c_uint64(source), self._context, c_uint64(size))
