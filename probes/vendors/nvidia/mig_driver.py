"""Reads and changes a GPU's MIG layout, through NVML. Only a worker imports this."""

from __future__ import annotations

import ctypes
import re
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import pynvml as nvml
from msgspec.structs import replace

from probes.layouts import Answer, InstanceProfile, Layout, LayoutError, Survey
from probes.vendors.nvidia.mig_names import device_name, profile_name
from probes.vendors.nvidia.mig_placement import arrange, known_profiles

_ROOM = 64  # for a list of instances or placements; a GPU has at most eight of either


class Driver:
    def __init__(self, path: str) -> None:
        self._library = ctypes.CDLL(path)  # preloaded, so that pynvml gets this copy when it loads by name
        nvml.nvmlInit()

    def survey(self, address: str) -> Answer:
        try:
            return Answer(_Gpu(address).survey())
        except nvml.NVMLError as error:
            return Answer(None, "error", f"NVML says: {error}")

    def advance(self, address: str, wanted: Layout) -> Answer:
        """Changes the mode if that differs, and otherwise the instances.

        A mode change may reset the GPU and invalidate this process's handles, so a new worker does the rest.
        """
        doing = "reading it"
        try:
            gpu = _Gpu(address)
            before = gpu.survey()
            mode_differs = before.layout is not None and before.layout.enabled != wanted.enabled
            if before.layout != wanted or before.empty_instances:
                instances = [] if mode_differs else arrange(wanted, before)
                doing = "removing its instances"
                gpu.clear()
                for each in instances:
                    doing = f"creating a {each.profile.name}"
                    gpu.create(each.profile, each.start, each.computes)
            if mode_differs or before.mode_pending:
                doing = f"switching MIG {'on' if wanted.enabled else 'off'}"
                return self._switch(gpu, wanted, doing)
        except nvml.NVMLError as error:
            answer = replace(self.survey(address), message=f"{doing}: NVML says: {error}")
            return replace(answer, trouble="in-use" if error.value == nvml.NVML_ERROR_IN_USE else "error")
        except LayoutError as error:
            return replace(self.survey(address), trouble="error", message=str(error))
        return self.survey(address)

    def _switch(self, gpu: _Gpu, wanted: Layout, doing: str) -> Answer:
        activation = nvml.nvmlDeviceSetMigMode(gpu.handle, int(wanted.enabled))
        if activation == nvml.NVML_ERROR_IN_USE:
            raise nvml.NVMLError(activation)
        survey = self.survey(gpu.address).survey
        if activation or (survey and survey.mode_pending):
            return Answer(survey, "needs-reboot", f"{doing} needs a reset that the driver cannot do")
        return Answer(survey)


class _Gpu:
    """One GPU's MIG operations, all of which may raise NVMLError."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.handle = nvml.nvmlDeviceGetHandleByPciBusId(address)
        # The profile ids that later calls take, which differ from NVML's constants.
        self._ids: dict[InstanceProfile, int] = {}
        self._enabled = False

    def survey(self) -> Survey:
        modes = _if_supported(nvml.nvmlDeviceGetMigMode, self.handle)
        if modes is None:
            return Survey()
        self._enabled = bool(modes[0])
        total = nvml.nvmlDeviceGetMemoryInfo(self.handle).total
        is_a30 = re.search(r"\bA30X?\b", nvml.nvmlDeviceGetName(self.handle)) is not None
        known = known_profiles(total, is_a30=is_a30)
        for number, info in _numbered(nvml.nvmlDeviceGetGpuInstanceProfileInfo, self.handle):
            name = profile_name(number, info.sliceCount, info.memorySizeMB << 20, total)
            places = _listed(
                nvml.nvmlDeviceGetGpuInstancePossiblePlacements,
                *(self.handle, info.id),
                kind=nvml.c_nvmlGpuInstancePlacement_t,
            )
            # NVML's counts for an A30 are wrong.
            most = known[number].most if is_a30 and number in known else info.instanceCount
            size, starts = max((each.size for each in places), default=0), (each.start for each in places)
            self._ids[InstanceProfile(name, info.sliceCount, most, size, tuple(starts))] = info.id
        instances = [(profile, [*_computes(instance)]) for profile, instance in self._instances()]
        devices = Counter(
            device_name(profile.name, slices) for profile, own in instances for slices, _ in own
        )
        return Survey(
            layout=Layout(self._enabled, dict(devices)),
            profiles=tuple(self._ids if self._ids or self._enabled else known.values()),
            mode_pending=modes[0] != modes[1],
            empty_instances=sum(not own for _, own in instances),
        )

    def clear(self) -> None:
        for _, instance in list(self._instances()):
            for _, compute in list(_computes(instance)):
                nvml.nvmlComputeInstanceDestroy(compute)
            nvml.nvmlGpuInstanceDestroy(instance)

    def create(self, profile: InstanceProfile, start: int, computes: tuple[int, ...]) -> None:
        place = ctypes.byref(nvml.c_nvmlGpuInstancePlacement_t(start, profile.size))
        instance = nvml.nvmlDeviceCreateGpuInstanceWithPlacement(self.handle, self._ids[profile], place)
        for slices in computes:
            # A 1g.20gb has two one-slice compute profiles, and only one has all its multiprocessors.
            alike = [info for info in _compute_profiles(instance) if info.sliceCount == slices]
            if not alike:
                raise LayoutError(f"it has no profile {device_name(profile.name, slices)}")
            largest = max(alike, key=lambda info: info.multiprocessorCount)
            nvml.nvmlGpuInstanceCreateComputeInstance(instance, largest.id)

    def _instances(self) -> Iterator[tuple[InstanceProfile, Any]]:
        for profile, number in self._ids.items() if self._enabled else ():
            found = _listed(
                nvml.nvmlDeviceGetGpuInstances, self.handle, number, kind=nvml.c_nvmlGpuInstance_t
            )
            yield from ((profile, each) for each in found)


def _compute_profiles(instance: Any) -> list[Any]:
    def ask(handle: Any, number: int, version: int) -> Any:
        shared = nvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED
        return nvml.nvmlGpuInstanceGetComputeInstanceProfileInfo(handle, number, shared, version)

    return [info for _, info in _numbered(ask, instance)]


def _computes(instance: Any) -> Iterator[tuple[int, Any]]:
    """Yields the slice count and handle of each compute instance."""
    for info in _compute_profiles(instance):
        found = _listed(
            nvml.nvmlGpuInstanceGetComputeInstances, instance, info.id, kind=nvml.c_nvmlComputeInstance_t
        )
        yield from ((info.sliceCount, each) for each in found)


def _numbered(ask: Callable[..., Any], handle: Any) -> Iterator[tuple[int, Any]]:
    """Yields each profile's number and info. Numbers have gaps, which a driver may report as invalid."""
    for number in range(_ROOM):
        try:
            if (info := _if_supported(ask, handle, number, 1)) is not None:
                yield number, info
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_INVALID_ARGUMENT:
                raise


def _listed(function: Callable[..., Any], *arguments: object, kind: Any) -> list[Any]:
    found, length = (kind * _ROOM)(), ctypes.c_uint(_ROOM)
    function(*arguments, found, ctypes.byref(length))
    return list(found[: length.value])


def _if_supported(function: Callable[..., Any], *arguments: object) -> Any:
    try:
        return function(*arguments)
    except nvml.NVMLError as error:
        if error.value in (nvml.NVML_ERROR_NOT_SUPPORTED, nvml.NVML_ERROR_FUNCTION_NOT_FOUND):
            return None
        raise
