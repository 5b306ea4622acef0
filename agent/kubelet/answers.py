"""The plugin's answers, as pure functions of an offer."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import grpc

from agent.allocation.offer import Assignment, Mount, Offer, environment, joined
from agent.kubelet.preference import choose
from agent.kubelet.wire import device_plugin as wire


class RefusedError(Exception):
    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(message)
        self.code = code


def device_list(offer: Offer) -> Any:
    reply = wire.DeviceList()
    for device in offer.devices.values():
        entry = reply.devices.add(id=device.id, health="Healthy" if device.healthy else "Unhealthy")
        if device.numa_node is not None:  # an empty topology would hide the device from pod-resources
            entry.topology.nodes.add(id=device.numa_node)
    return reply


def allocate(offer: Offer, request: Any) -> Any:
    reply = wire.AllocateResponse()
    for container in request.containers:
        if offer.one_per_container and len(container.ids) > 1:
            message = f"a container may ask for one {offer.resource}: more replicas are no more of a card"
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, message)
        fill_allocation(reply.containers.add(), offer, Assignment(tuple(sorted(container.ids))))
    return reply


def fill_allocation(allocation: Any, offer: Offer, assignment: Assignment) -> None:
    for name in assignment.ids:
        if name not in offer.devices:
            raise RefusedError(grpc.StatusCode.INVALID_ARGUMENT, f"{offer.resource} has no device {name!r}")
        if not offer.devices[name].healthy:
            raise RefusedError(grpc.StatusCode.FAILED_PRECONDITION, f"{offer.resource} {name} is unhealthy")
    devices = [offer.devices[name] for name in assignment.ids]
    # Always send device specs: access that a runtime hook grants without runc's knowledge is lost on
    # `systemctl daemon-reload`.
    for path in dict.fromkeys((*(node for device in devices for node in device.nodes), *offer.shared_nodes)):
        allocation.devices.add(container_path=offer.renamed.get(path, path), host_path=path, permissions="rw")
    allocation.MergeFromString(_encoded(offer.mounts))
    _add_mounts(allocation, assignment.mounts)
    templates = offer.env
    if offer.partial_env and {each.unit for each in devices} != {d.unit for d in offer.devices.values()}:
        templates = {**templates, **offer.partial_env}
    env = joined(each.env for each in devices) | environment(templates, (each.variables for each in devices))
    for key, value in {**env, **assignment.env}.items():
        allocation.env.add(key=key, value=value)
    if offer.cdi_kind:
        names = list(dict.fromkeys(f"{offer.cdi_kind}={device.unit}" for device in devices))
        for name in names:
            allocation.cdi_devices.add(name=name)
        # A kubelet before 1.29 drops `cdi_devices`, but passes this annotation on.
        allocation.annotations.add(key=f"cdi.k8s.io/accelnode_{offer.name}", value=",".join(names))


@lru_cache(maxsize=16)
def _encoded(mounts: tuple[Mount, ...]) -> bytes:
    """The mounts, serialised and cached: a driver has about a hundred, the same in every answer."""
    allocation = wire.Allocation()
    _add_mounts(allocation, mounts)
    return bytes(allocation.SerializeToString())


def _add_mounts(allocation: Any, mounts: tuple[Mount, ...]) -> None:
    for host_path, container_path, writable in mounts:
        allocation.mounts.add(container_path=container_path, host_path=host_path, read_only=not writable)


def prefer(offer: Offer, request: Any) -> Any:
    reply = wire.PreferenceResponse()
    for choice in request.containers:
        reply.containers.add(ids=choose(offer, choice.available, choice.required, choice.size))
    return reply
