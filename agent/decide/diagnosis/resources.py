"""Explains `Insufficient nvidia.com/gpu`: for each resource, the first step that keeps pods from it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Literal

from agent.allocation.offer import DRA_DRIVER
from agent.decide.diagnosis.context import Context
from agent.decide.diagnosis.drivers import from_verdict
from agent.state import Finding, ResourceVerdict, VendorState
from modules.reasons import Reason

_NODE_REASONS: tuple[Reason, ...] = ("nodes-missing", "nodes-unknown", "nodes-ambiguous", "stale-node")


def judge(context: Context) -> Iterator[ResourceVerdict]:
    """Yields a verdict for each resource. A pool shared by several vendors gets the best of theirs."""
    found: dict[tuple[str, str], ResourceVerdict] = {}
    for vendor, state in context.in_use():
        for each in (_verdict(context, state, name) for name in state.resources if vendor.cards):
            key = each.name, vendor.name if each.name == DRA_DRIVER else ""
            last = found.get(key)
            if last is None or each.allocatable or last.step in ("driver", "device-nodes"):
                found[key] = each
    yield from found.values()


def _verdict(context: Context, state: VendorState, name: str) -> ResourceVerdict:
    verdict = partial(ResourceVerdict, name, state.name)
    plugin, offer = (
        state.resources[name],
        next((each for each in state.offers if each.resource == name), None),
    )
    cards = [each.verdict for each in state.devices if each.device.role in ("accelerator", "nic")]
    troubles = [each for each in cards if not each.done]
    if troubles and not any(each.state == "ready" for each in cards):
        first = troubles[0]
        if first.reason == "unknown":
            return verdict(None, None, first.message)
        message = "its modules are not loaded" if first.because("loading", "snapshot") else first.message
        return verdict(False, "device-nodes" if first.because(*_NODE_REASONS) else "driver", message)
    if plugin.reason == "other-plugin":
        return verdict(None, "another-plugin", plugin.message)
    if plugin.because("other-plugin-away", "displaced"):
        return verdict(False, "another-plugin", plugin.message)
    if context.kubelet is None and plugin.reason == "no-kubelet":
        return verdict(None, None, "its devices are usable; the kubelet could not be asked", "not-asked")
    if name == DRA_DRIVER and plugin.state == "ready":
        return verdict(True, None, plugin.message)
    if offer is None or plugin.state != "ready":
        kubelet: Literal["absent"] | None = "absent" if plugin.because("no-kubelet") else None
        return verdict(False, "kubelet-registration", plugin.message, kubelet)
    holdings = context.kubelet.holdings if context.kubelet else ()
    taken = {each for holding in holdings if holding.resource == name for each in holding.ids}
    free = sum(device.healthy and device.id not in taken for device in offer.devices.values())
    if not free and state.under_test:
        return verdict(False, "under-test", "`accelnode check` is testing all the free cards")
    if not free:
        return verdict(
            False, "all-in-use", f"pods hold every usable device; capacity is {len(offer.devices)}"
        )
    return verdict(True, None, f"{free} of {len(offer.devices)} are free")


def diagnose(context: Context, resources: Iterable[ResourceVerdict]) -> Iterator[Finding]:
    for resource in resources:
        plugin = context.state_of(resource.vendor).resources[resource.name]
        if resource.step == "all-in-use":
            remedy = f"Wait for a pod to end, or share the cards with vendors.{resource.vendor}.replicas."
            yield Finding("all-in-use", "info", resource.name, resource.message, remedy)
        elif plugin.reason == "other-plugin":
            remedy = (
                "If pods cannot get it, look at that plugin. Remove it to have accelnode serve the resource."
            )
            yield Finding("other-plugin", "info", resource.name, plugin.message, remedy)
        elif plugin.because("other-plugin-away", "mode-change") or (
            plugin.state == "failed" and not plugin.because(*_NODE_REASONS)
        ):
            yield from_verdict(plugin, resource.name)
    kubelet = context.kubelet
    if kubelet and kubelet.present and kubelet.missing_socket and context.vendors:
        yield Finding(
            "no-pod-resources",
            "warning",
            "kubelet",
            f"{kubelet.missing_socket} does not answer",
            "If the kubelet runs with --root-dir, give the same directory as --kubelet-dir.",
        )
    if context.facts.rdma_exclusive and context.facts.rdma_vendors:
        exclusive = {pool.resource_name for pool in context.config.rdma.sriov}
        served = any(
            verdict.state == "ready" and name not in exclusive
            for vendor in context.facts.rdma_vendors
            for name, verdict in context.state_of(vendor.name).resources.items()
        )
        if exclusive and not served:  # exclusive mode is right when only SR-IOV pools are served
            return
        yield Finding(
            "rdma-namespace-exclusive",
            "error" if served else "warning",
            "ib_core",
            "netns_mode is N, so a container with its own network namespace sees no shared RDMA device",
            "Run `rdma system set netns shared`, and remove netns_mode=0 from /etc/modprobe.d.",
        )
