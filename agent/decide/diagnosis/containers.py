"""Findings about containers: a runtime that cannot deliver driver files, and pods without HAMi's limits."""

from __future__ import annotations

from collections.abc import Iterator

from agent.allocation.hami import is_share
from agent.decide.delivery import Way, runs_by_default
from agent.decide.diagnosis import driver_files
from agent.decide.diagnosis.context import Context
from agent.state import Finding, KubeletFacts, VendorState
from modules.policy import opted_out
from modules.verdict import Verdict
from probes.facts import VendorFacts
from probes.runtime import Runtime


def diagnose(context: Context) -> Iterator[Finding]:
    for vendor, state in context.in_use():
        if not vendor.profile.provides_rdma:
            yield from _delivery(context, vendor, state)
        if context.kubelet:
            yield from _unlimited(context.kubelet, state)


def _delivery(context: Context, vendor: VendorFacts, state: VendorState) -> Iterator[Finding]:
    opt_out = opted_out(vendor.name, "container-toolkit", context.policy)
    way: Way = "runtime" if opt_out else context.delivery.way(vendor)
    served = context.kubelet is not None and any(
        offer.healthy and not offer.yielded for offer in state.offers
    )
    runtime = context.delivery.runtime if served else None
    if runtime:
        yield from _runtime(context, vendor, runtime, way, opt_out)
    # Without a kubelet, Podman and Docker get the CDI spec.
    if state.cdi and way != "runtime":
        by_mounts = way == "mounts" and (served or context.delivery.wanted == "mounts")
        yield from driver_files.diagnose(vendor, by_mounts=by_mounts, expected=runtime is not None)


def _runtime(
    context: Context, vendor: VendorFacts, runtime: Runtime, way: Way, opt_out: Verdict | None
) -> Iterator[Finding]:
    container, own = vendor.profile.container, vendor.profile.container.runtime
    if way == "cdi" and context.delivery.reads_our_specs is False:
        evidence = f"allocation.delivery is cdi, but {runtime.name} {runtime.version} does not read our specs"
        remedy = "Run `accelnode runtime configure --restart`, or set allocation.delivery to auto."
        yield Finding("cdi-disabled", "error", vendor.name, evidence, remedy)
    elif (
        way == "runtime"
        and own
        and container.libraries
        and runtime.handlers
        and not runs_by_default(vendor, runtime)
    ):
        undo = f"Undo the opt-out ({opt_out.message})" if opt_out else "Set allocation.delivery to auto"
        remedy = f"{undo}, or see `accelnode runtime configure --help`."
        if own.name in runtime.handlers:
            evidence = f"only pods with runtimeClassName: {own.name} get the driver's libraries"
            yield Finding("runtime-not-default", "warning", vendor.name, evidence, remedy)
        else:
            evidence = (
                f"the driver's libraries are left to the {own.name} runtime, which {runtime.name} lacks"
            )
            yield Finding("runtime-missing", "error", vendor.name, evidence, remedy)


def _unlimited(kubelet: KubeletFacts, state: VendorState) -> Iterator[Finding]:
    for offer in (offer for offer in state.offers if offer.assigned):
        pods = {
            "/".join(holding.owner[:2])
            for holding in kubelet.containers
            if holding.owner and holding.resource == offer.resource and not any(map(is_share, holding.ids))
        }
        if pods:
            evidence = f"another plugin gave out the cards of {', '.join(sorted(pods))}, with no limits"
            remedy = "Recreate these pods once that plugin is gone. HAMi gets their cards back when they end."
            yield Finding("unlimited-pods", "error", offer.resource, evidence, remedy)
