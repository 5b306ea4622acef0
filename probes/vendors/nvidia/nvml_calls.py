"""Calls to NVML for one GPU, which tell a call that fails from one that is unsupported."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import pynvml as nvml

from probes.readings import Readings

_UNSUPPORTED = (
    nvml.NVML_ERROR_NOT_SUPPORTED,
    nvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    nvml.NVML_ERROR_VGPU_ECC_NOT_SUPPORTED,
    nvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    nvml.NVML_ERROR_DEPRECATED,
)
# Any other error, such as the 999 of a process that has lost its own access, is no fault of the GPU.
_FAULTS = {nvml.NVML_ERROR_GPU_IS_LOST: "gpu-lost", nvml.NVML_ERROR_RESET_REQUIRED: "reset-required"}


class Gpu:
    """Each call gives None if it is unsupported or fails, and a failure is noted in `readings`.

    Give `health` for a call whose answer could be a fault. Give `probing` where "invalid argument" means
    that this GPU or release has no such link, field or version of a structure.
    """

    def __init__(self, library: ctypes.CDLL, readings: Readings) -> None:
        self._library = library
        self.readings = readings
        self.handle: object = None

    def ask(self, function: Callable[..., Any], *arguments: object, **options: bool) -> Any:
        return self.attempt(function.__name__, function, self.handle, *arguments, **options)

    def field(self, number: int, *, health: bool = False, scope: int = 0) -> int | None:
        def read() -> int:
            (field,) = nvml.nvmlDeviceGetFieldValues(self.handle, [(number, scope)])
            if field.nvmlReturn:
                raise nvml.NVMLError(field.nvmlReturn)
            is_wide = field.valueType == nvml.NVML_VALUE_TYPE_UNSIGNED_LONG_LONG
            return int(field.value.ullVal if is_wide else field.value.uiVal)

        value: int | None = self.attempt(f"field {number}", read, health=health, probing=True)
        return value

    def fill(self, name: str, out: Any, **options: bool) -> Any:
        """Calls a function that not every release of pynvml knows. It fills `out`, which is returned."""

        def read() -> Any:
            function = getattr(self._library, name, None)
            status = function(self.handle, ctypes.byref(out)) if function else nvml.NVML_ERROR_NOT_SUPPORTED
            if status:
                raise nvml.NVMLError(status)
            return out

        return self.attempt(name, read, **options)

    def attempt(
        self,
        name: str,
        function: Callable[..., Any],
        *arguments: object,
        health: bool = False,
        probing: bool = False,
    ) -> Any:
        try:
            return call(function, *arguments)
        except nvml.NVMLError as error:
            absent = error.value in _UNSUPPORTED or (
                probing and error.value == nvml.NVML_ERROR_INVALID_ARGUMENT
            )
            # In MIG mode, figures of the whole GPU are only for a process that may monitor all its parts.
            if not absent and not (error.value == nvml.NVML_ERROR_NO_PERMISSION and self._in_mig_mode()):
                self.note_failure(name, error, health=health)
            return None

    def note_failure(self, name: str, error: nvml.NVMLError, *, health: bool) -> None:
        if fault := _FAULTS.get(error.value):
            self.readings.faults.setdefault(fault, f"NVML says: {error}")
        self.readings.note_failure(name, f"{error} ({error.value})", health=health or fault is not None)

    def _in_mig_mode(self) -> bool:
        try:
            return self.handle is not None and bool(nvml.nvmlDeviceGetMigMode(self.handle)[0])
        except nvml.NVMLError:
            return False


def call(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except UnicodeDecodeError as error:  # pynvml takes every string for UTF-8
        return error.object.decode(errors="surrogateescape")
