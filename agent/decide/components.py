"""Judges each vendor's `driver`, `peermem`, `fabric`, `metrics` and `reload` components."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.decide.intents import RELOAD_STATUS
from agent.decide.silence import NOT_ANSWERING, silent_card, silent_driver
from agent.persistence.memory import Memory
from agent.state import Component, DeviceState, GpuDirect, Sample, VendorState
from modules.history import History
from modules.plan import Step
from modules.policy import Policy, installer_at_work, left_alone, opted_out
from modules.verdict import Verdict, failed, ready, skipped, waiting
from modules.verify import verify_device, verify_fabric, verify_library
from probes.facts import Device, HostFacts, VendorFacts
from probes.gpudirect import has_builtin_client, has_route, peer_route, uses_peer_api


def judge_vendor(
    facts: HostFacts,
    vendor: VendorFacts,
    steps: Sequence[Step],
    policy: Policy,
    memory: Memory,
    sample: Sample | None,
) -> VendorState:
    boot, reload = memory.boot, memory.reload
    reloading = reload is not None and reload.vendor == vendor.name and reload.between("withdraw", "start")
    firmware = boot.firmware if facts.live or boot.firmware else None
    # While an installer works, loaded modules prove nothing: the libraries may be gone already.
    stack = (
        left_alone(vendor, policy)
        or silent_driver(vendor)
        or (
            waiting("reloading", "its driver is being reloaded")
            if reloading and not (reload and reload.failure)
            else None
        )
        or next((step.verdict for step in steps if step.blocked_by), None)
        or installer_at_work(vendor, policy)
        or next(
            (_verdict(facts, s) for s in steps if s.part == "driver" and s.verdict.state != "ready"), None
        )
        or verify_library(vendor)
        or _awaits_optional(facts, steps, boot.modules)
    )
    devices = []
    for device in vendor.devices:
        verdict = silent_card(facts, device, verify_device(vendor, device, firmware))
        devices.append(DeviceState(device, stack if stack and device.managed else verdict))
    # A ready driver stays ready when one card stops answering, so that no wait flag is raised.
    was_ready = (last := boot.reported.get(f"{vendor.name}.driver")) is not None and last.state == "ready"
    answering = [each for each in devices if not (was_ready and each.verdict.reason == NOT_ANSWERING)]
    components: dict[Component, Verdict] = {"driver": stack or _all_devices(answering)}
    has_accelerator = any(device.role == "accelerator" for device in vendor.devices)
    if has_accelerator:
        peermem = _peermem(facts, vendor, steps, policy)
        if stack and reloading and peermem.state == "ready":
            peermem = stack
        # Reloading the RDMA stack unloads every vendor's peer memory too.
        elif peermem.state == "waiting" and any(
            is_reloading(memory, each.name) for each in (vendor, *facts.rdma_vendors)
        ):
            peermem = _until_reloaded(peermem)
        components["peermem"] = peermem
    states = {card: each.traits.get("fabric") for card, each in (sample.devices if sample else {}).items()}
    pending = [card for card, state in states.items() if state == "pending"]
    # With no switch on the bus, only the library reports a fabric. Without a reading, keep `joined`.
    last = boot.reported.get(f"{vendor.name}.fabric")
    joined = "joined" in states.values() or (last is not None and last.reason == "joined")
    unseen = ready("joined", "its cards have joined the fabric") if joined else None
    if fabric := verify_fabric(vendor, facts.kernel, boot.modules, pending) or unseen:
        # A reload stops the fabric service. If it does not come back, the reload fails, ending this wait.
        if not fabric.done and is_reloading(memory, vendor.name) and not (last and last.state == "failed"):
            fabric = _until_reloaded(fabric)
        components["fabric"] = left_alone(vendor, policy) or fabric
    if stack and stack.reason == NOT_ANSWERING:
        # The driver does not answer. Keep the reported verdicts, so an agent restart changes no wait flag.
        components = {name: boot.reported.get(f"{vendor.name}.{name}", stack) for name in components}
    gpudirect = offered_route(facts, vendor, components["peermem"]) if has_accelerator else None
    return VendorState(
        vendor.name, vendor.driver.version, tuple(devices), components, gpudirect, readable=stack is None
    )


def is_reloading(memory: Memory, vendor: str) -> bool:
    """Whether a reload has taken the vendor's driver out of service and is still trying to bring it back."""
    if (reload := memory.reload) is None or reload.stranded:
        return False
    return reload.vendor == vendor and reload.between("withdraw", "verify")


def _until_reloaded(verdict: Verdict) -> Verdict:
    """The verdict's message under the reason `reloading`, which causes no Event and no warning."""
    return waiting("reloading", verdict.message)


def _verdict(facts: HostFacts, step: Step) -> Verdict:
    if step.load and not step.failure and not facts.live:
        return waiting("snapshot", f"{step.module} is not loaded, and nothing is loaded in a snapshot")
    return step.verdict


def _awaits_optional(facts: HostFacts, steps: Sequence[Step], history: History) -> Verdict | None:
    """Waits for the first attempt to load each optional module, so the first pods get its device nodes."""
    due = (step for step in steps if step.part == "optional" and step.load and facts.live)
    return next((step.verdict for step in due if step.module not in history), None)


def _all_devices(devices: Sequence[DeviceState]) -> Verdict:
    checked = [each.verdict for each in devices if each.verdict.state != "skipped"]
    # `nodes-unknown` withholds the card from pods, but is not a driver failure.
    troubles = [verdict for verdict in checked if not verdict.done and verdict.reason != "nodes-unknown"]
    troubles.sort(key=lambda verdict: verdict.state != "failed")
    if not troubles:
        return ready("verified", f"{len(checked)} {'device' if len(checked) == 1 else 'devices'} verified")
    count = f" ({len(troubles)} of {len(checked)} devices are not usable)" if len(checked) > 1 else ""
    return replace(troubles[0], message=troubles[0].message + count)


def _peermem(facts: HostFacts, vendor: VendorFacts, steps: Sequence[Step], policy: Policy) -> Verdict:
    for step in steps:
        if step.part == "peermem":
            return _verdict(facts, step)
    if verdict := left_alone(vendor, policy):
        return verdict
    if vendor.profile.gpudirect.own_ports:
        return skipped("not-needed", "its cards use no NIC of the host")
    if not vendor.profile.peermem.builtin:
        return skipped("unsupported", "no peer-memory module is known for it")
    if not facts.rdma_vendors or has_builtin_client(facts, vendor) is not False:
        return skipped("builtin", "its driver needs no peer-memory module")
    lack = "this build of its driver has no peer memory"
    lack = lack if vendor.driver.peer_client is False else "the RDMA stack has no peer-memory API"
    if vendor.driver.dmabuf:
        return skipped("dmabuf", f"{lack}, and DMA-BUF needs none")
    return skipped("unsupported", f"{lack}, and DMA-BUF is not known to work under this kernel")


def offered_route(
    facts: HostFacts, vendor: VendorFacts, peermem: Verdict, nic: Device | None = None
) -> GpuDirect | None:
    """The GPUDirect route that the loaded modules offer through `nic`, or through any NIC.

    Obstacles on the PCIe path are not considered here: the diagnosis adds them.
    """
    if not vendor.cards or not has_route(vendor):
        return None
    stacks = [each for each in ([facts.vendor_of(nic)] if nic else facts.rdma_vendors) if each.loaded]
    if not (stacks and vendor.loaded):
        return "none"
    if route := peer_route(facts, vendor, nic):
        return route
    # Do not report DMA-BUF while peer memory is still loading, or the label would change twice.
    awaited = peermem.state == "waiting" and any(map(uses_peer_api, stacks))
    return "dmabuf" if vendor.driver.dmabuf and not awaited else "none"


def judge_metrics(state: VendorState, sample: Sample | None, config: Config, policy: Policy) -> VendorState:
    if unwanted := no_readings(state.name, config, policy):
        verdict = unwanted
    elif state.components["driver"].state == "skipped":
        verdict = state.components["driver"]
    elif not state.readable:
        verdict = waiting("after-driver", "the driver has to be ready first")
    elif sample and sample.silent and sample.verdict.done:
        message = f"the readings of {', '.join(sample.silent)} are missing: a sysfs file does not answer"
        verdict = failed("sysfs-hung", message, "Read dmesg. The other devices are still read.")
    else:
        verdict = sample.verdict if sample else waiting("starting", "taking the first readings")
    components = {**state.components, "metrics": verdict}
    return replace(state, components=components, readable=state.readable and not unwanted)


def no_readings(vendor: str, config: Config, policy: Policy) -> Verdict | None:
    if not config.metrics.enabled:
        return skipped("disabled", "metrics.enabled is false")
    if vendor in policy.holds:
        return skipped("held", "its library is closed during the hold")
    return opted_out(vendor, "metrics", policy)


def judge_reload(state: VendorState, memory: Memory) -> VendorState:
    """Adds the `reload` component, and the Node annotation that reports the reload's status."""
    reload, outcome = memory.reload, memory.outcomes.get(state.name)
    if reload and reload.vendor == state.name and not reload.failure:
        verdict = waiting("reloading", f"{reload.step}: {reload.progress}".removesuffix(": "))
        note = f"{reload.token}: {verdict.message}"
    elif outcome is None:
        return state
    else:
        note = f"{outcome.token}: {outcome.result}: {outcome.message}"
        verdict = ready("reloaded", outcome.message)
        if outcome.result != "done":
            remedy = (
                f"Fix that, and run `accelnode reload {state.name}`. To dismiss this instead, add --cancel."
            )
            verdict = failed(
                "reload-refused" if outcome.result == "refused" else "reload-failed", outcome.message, remedy
            )
    annotations = {**state.annotations, RELOAD_STATUS + state.name: note}
    components: dict[Component, Verdict] = {**state.components, "reload": verdict}
    plugin = components.get("device-plugin")
    if plugin and plugin.reason == "no-devices" and components["driver"].reason == "reloading":
        components["device-plugin"] = _until_reloaded(plugin)
    return replace(state, components=components, annotations=annotations)


def summarise(facts: HostFacts, verdicts: Mapping[str, Verdict]) -> Verdict:
    """One verdict for the node from those of its components, named `vendor.component`."""
    if not facts.bus_readable:
        return waiting("unknown", "the PCI bus cannot be read")
    troubles = {name: verdict for name, verdict in verdicts.items() if not verdict.done}
    if not troubles:
        names = ", ".join(vendor.name for vendor in facts.vendors)
        return (
            ready("ready", f"ready: {names}")
            if names
            else ready("no-cards", "this host has no supported card")
        )
    worst = min(troubles.values(), key=lambda verdict: verdict.state != "failed")
    return Verdict(
        worst.state, worst.reason, "; ".join(f"{name}: {v.message}" for name, v in troubles.items())
    )
