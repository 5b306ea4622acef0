"""Tests cards through the HIP runtime, which Hygon shares with AMD. Any profile can name it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from probes.exercise import UnsupportedError
from probes.exercise.accelerator import Accelerator

HIP_ERROR_OUT_OF_MEMORY = 2
HIP_ERROR_NOT_SUPPORTED = 801
HIP_MEMCPY_HOST_TO_DEVICE, HIP_MEMCPY_DEVICE_TO_HOST = 1, 2

# The driver exports its memory to another device only if the kernel has both of these.
_KERNEL_SYMBOLS = rb" dma_buf_(move_notify|invalidate_mappings)", rb" pci_p2pdma"


class Api(Accelerator):
    NO_VERDICT = (HIP_ERROR_OUT_OF_MEMORY,)
    UNSUPPORTED = (HIP_ERROR_NOT_SUPPORTED,)

    def describe(self, status: int) -> str:
        if not hasattr(self.library, "hipGetErrorName"):
            return ""
        self.library.hipGetErrorName.restype = c_char_p
        return bytes(self.library.hipGetErrorName(status) or b"").decode(errors="replace")

    def start(self, uuids: Mapping[str, str | None]) -> None:
        self._cards: dict[str, c_int] = {}
        self.call("hipInit", 0)

    def use(self, address: str) -> None:
        if address not in self._cards:
            self.call("hipDeviceGetByPCIBusId", byref(device := c_int()), address.encode())
            self._cards[address] = device
        self._device = self._cards[address]
        self.call("hipSetDevice", self._device)

    def allocate(self, size: int) -> int:
        self.call("hipMalloc", byref(memory := c_void_p()), c_size_t(size))
        return memory.value or 0

    def allocate_pinned(self, size: int) -> int:
        self.call("hipHostMalloc", byref(memory := c_void_p()), c_size_t(size), 0)
        return memory.value or 0

    def copy_in(self, target: int, source: int, size: int) -> None:
        self.call("hipMemcpy", c_void_p(target), c_void_p(source), c_size_t(size), HIP_MEMCPY_HOST_TO_DEVICE)

    def copy_out(self, target: int, source: int, size: int) -> None:
        self.call("hipMemcpy", c_void_p(target), c_void_p(source), c_size_t(size), HIP_MEMCPY_DEVICE_TO_HOST)

    def wait(self) -> None:
        self.call("hipDeviceSynchronize")

    def export(self, memory: int, size: int) -> tuple[int, int]:
        """Exports through HSA. A symbol lookup in the HIP runtime also searches the HSA library it loaded."""
        with open("/proc/kallsyms", "rb") as file:
            symbols = file.read()
        if not all(re.search(name, symbols) for name in _KERNEL_SYMBOLS):
            raise UnsupportedError("this kernel has no peer-to-peer DMA for a DMA-BUF")
        descriptor, offset = c_int(), c_uint64()
        export = getattr(self.library, "hsa_amd_portable_export_dmabuf", None)
        # HSA has no status for a driver that is too old, so a refusal here is no fault.
        if export is None or export(c_void_p(memory), c_size_t(size), byref(descriptor), byref(offset)):
            raise UnsupportedError("the HSA runtime exports no DMA-BUF")
        return descriptor.value, offset.value

    def reach(self, peer: str) -> bool:
        self.call("hipDeviceCanAccessPeer", byref(able := c_int()), self._device, self._cards[peer])
        if able.value:
            self.call("hipDeviceEnablePeerAccess", self._cards[peer], 0)
        return bool(able.value)

    def copy_to_peer(self, peer: str, target: int, source: int, size: int) -> None:
        theirs = self._cards[peer]
        self.call("hipMemcpyPeer", c_void_p(target), theirs, c_void_p(source), self._device, c_size_t(size))
