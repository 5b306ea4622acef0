"""Findings about what containers get: a runtime that cannot deliver, and pods that escaped their limits."""

from __future__ import annotations

from collections.abc import Iterator

from agent.decide.delivery import Way, runs_by_default
from agent.decide.diagnosis.case import Case
from agent.hami import is_share
from agent.state import Finding, KubeletFacts, VendorState
from modules.plan import opted_out
from probes.facts import VendorFacts


def findings(case: Case) -> Iterator[Finding]:
    for vendor, state in case.in_use():
        if case.kubelet and any(offer.healthy and not offer.yielded for offer in state.offers):
            yield from () if vendor.profile.provides_rdma else _delivery(case, vendor)
        if case.kubelet:
            yield from _unlimited(case.kubelet, state)


def _delivery(case: Case, vendor: VendorFacts) -> Iterator[Finding]:
    runtime, container = case.delivery.runtime, vendor.profile.container
    if runtime is None:
        return
    opt_out = opted_out(vendor.name, "container-toolkit", case.policy)
    way, own = "runtime" if opt_out else case.delivery.way(vendor), container.runtime
    if way == "cdi" and case.delivery.reads_our_specs is False:
        evidence = f"allocation.delivery is cdi, but {runtime.name} {runtime.version} does not read our specs"
        remedy = "Run `accelnode runtime configure --restart`, or set allocation.delivery to auto."
        yield Finding("cdi-disabled", "error", vendor.name, evidence, remedy)
    elif way != "runtime":
        yield from _libraries(vendor, way)
    elif own and container.libraries and runtime.handlers and not runs_by_default(vendor, runtime):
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


def _libraries(vendor: VendorFacts, way: Way) -> Iterator[Finding]:
    library = vendor.profile.driver.library
    files = [file for file in vendor.files if file.container_path.endswith(f"/{library}")]
    if not library or any(file.lasting or way == "cdi" for file in files):
        return
    if files:
        evidence = f"{library} is at {files[0].host_path}, which an upgrade would move, so it is not mounted"
        remedy = "Enable CDI with `accelnode runtime configure --restart`."
    else:
        evidence = f"{library} of the loaded driver was not found, so containers do not get it"
        remedy = f"Install the driver's user-space packages, or set vendors.{vendor.name}.driverRoot."
    yield Finding("libraries-missing", "warning", vendor.name, evidence, remedy)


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
