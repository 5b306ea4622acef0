"""NVIDIA's cards through the CUDA driver API. The calls without `_v2` are the old ones of 32 bits."""

from __future__ import annotations

import os
from collections.abc import Mapping
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from probes.exercise import UnsupportedError
from probes.exercise.accelerator import Accelerator

CUDA_ERROR_OUT_OF_MEMORY = 2
CUDA_ERROR_DEVICE_UNAVAILABLE = 46  # another process has it in exclusive mode
CUDA_ERROR_NOT_SUPPORTED = 801
CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED = 124
CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = 1


class Api(Accelerator):
    NO_VERDICT = CUDA_ERROR_OUT_OF_MEMORY, CUDA_ERROR_DEVICE_UNAVAILABLE
    UNSUPPORTED = (CUDA_ERROR_NOT_SUPPORTED,)

    def describe(self, status: int) -> str:
        return self.words(status, "cuGetErrorName", "cuGetErrorString")

    def start(self, uuids: Mapping[str, str | None]) -> None:
        # Hides the other GPUs, so that a broken one or one in MIG mode cannot fail the test.
        if all(uuids.values()):
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(filter(None, uuids.values()))
        self._cards: dict[str, tuple[c_int, c_void_p]] = {}
        self.call("cuInit", 0)

    def use(self, address: str) -> None:
        if address not in self._cards:
            device, context = c_int(), c_void_p()
            self.call("cuDeviceGetByPCIBusId", byref(device), address.encode())
            self.call("cuDevicePrimaryCtxRetain", byref(context), device)
            self._cards[address] = device, context
        self._device, self._context = self._cards[address]
        self.call("cuCtxSetCurrent", self._context)

    def allocate(self, size: int) -> int:
        self.call("cuMemAlloc_v2", byref(memory := c_uint64()), c_size_t(size))
        return memory.value

    def allocate_pinned(self, size: int) -> int:
        self.call("cuMemAllocHost_v2", byref(memory := c_void_p()), c_size_t(size))
        return memory.value or 0

    def copy_in(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyHtoD_v2", c_uint64(target), c_void_p(source), c_size_t(size))

    def copy_out(self, target: int, source: int, size: int) -> None:
        self.call("cuMemcpyDtoH_v2", c_void_p(target), c_uint64(source), c_size_t(size))

    def wait(self) -> None:
        self.call("cuCtxSynchronize")

    def export(self, memory: int, size: int) -> tuple[int, int]:
        able, descriptor = c_int(), c_int()
        if hasattr(self.library, "cuMemGetHandleForAddressRange"):  # an older driver refuses the attribute
            self.call(
                "cuDeviceGetAttribute", byref(able), CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED, self._device
            )
        if not able.value:
            raise UnsupportedError("CUDA has no DMA-BUF for this GPU and driver")
        kind = CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD
        self.call(
            "cuMemGetHandleForAddressRange",
            byref(descriptor),
            c_uint64(memory),
            c_size_t(size),
            kind,
            c_uint64(0),
        )
        return descriptor.value, 0

    def reach(self, peer: str) -> bool:
        device, context = self._cards[peer]
        self.call("cuDeviceCanAccessPeer", byref(able := c_int()), self._device, device)
        if able.value:
            self.call("cuCtxEnablePeerAccess", context, 0)
        return bool(able.value)

    def copy_to_peer(self, peer: str, target: int, source: int, size: int) -> None:
        theirs = self._cards[peer][1]
        self.call("cuMemcpyPeer", c_uint64(target), theirs, c_uint64(source), self._context, c_size_t(size))
