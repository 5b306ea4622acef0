"""Findings about drivers and the cards that they serve."""

from __future__ import annotations

from collections.abc import Iterator

from agent.decide import silence
from agent.decide.diagnosis.context import Context
from agent.decide.layouts import awaits_layout
from agent.state import Finding, Severity, VendorState
from modules.explain import SIGN_IT
from modules.plan import Step, unusable_rule
from modules.reasons import Reason
from modules.verdict import Verdict
from modules.verify import how_to_reload
from probes.evidence import Evidence
from probes.facts import ModuleFacts, VendorFacts
from probes.pci import DEVICES
from probes.unknown import Unreadable

_HAVE_OWN_FINDINGS: tuple[Reason, ...] = (
    silence.NOT_ANSWERING,
    "device-fault",
    "switch-fault",
    "repartitioning",
)


def diagnose(context: Context) -> Iterator[Finding]:
    yield from _bus(context)
    yield from silence.findings(context.facts)
    for vendor, state in context.in_use():
        yield from _driver(context, vendor, state)
        yield from _modules(context, vendor)
        yield from _faults(state)
        yield from _pending_reload(vendor, state)
        yield from _stale_specs(context, vendor)
        for name in ("container-toolkit", "reload"):
            if (verdict := state.components.get(name)) and verdict.state == "failed":
                yield from_verdict(verdict, vendor.name, "warning")
        yield from _layout(context, state)
        fabric = state.components.get("fabric")
        if fabric and not fabric.because("running", "joined", "after-driver", "reloading"):
            yield from_verdict(fabric, vendor.name)
    for path, why in context.facts.modprobe.unreadable.items() if context.facts.vendors else ():
        yield unknown(path, f"it cannot be read ({why}), so a blacklist or an option in it is not seen")
    if (doubt := context.facts.kernel.lockdown_unknown) and context.facts.vendors:
        yield unknown("kernel", f"it may load only signed modules: {doubt}")
    if context.facts.kernel.lockdown and context.facts.vendors:
        yield Finding(
            "lockdown",
            "info",
            "kernel",
            f"only signed modules load ({context.facts.kernel.lockdown})",
            "Keep the key that signs the drivers enrolled, so that they still load after an upgrade.",
        )


def unknown(subject: str, evidence: str) -> Finding:
    return Finding("unknown", "info", subject, evidence, "Run as root on the host itself.")


def from_verdict(verdict: Verdict, subject: str, severity: Severity = "error") -> Finding:
    evidence = str(Evidence(verdict.message, verdict.evidence))
    if verdict.reason == "unknown":
        return unknown(subject, evidence)
    return Finding(
        verdict.reason, severity, subject, evidence, verdict.remedy or "Wait; `accelnode status` follows it."
    )


def step_finding(
    context: Context, step: Step, module: ModuleFacts | None, severity: Severity = "error"
) -> Finding:
    subject = step.module or step.vendor
    if step.failure or not step.verdict.because("loading", "settling"):
        return from_verdict(step.verdict, subject, severity)
    lockdown = context.facts.kernel.lockdown
    if lockdown and module and module.file and module.on_disk.signed is False:
        return Finding(
            "unsigned",
            severity,
            subject,
            f"{module.file.path} has no signature, and the kernel demands one ({lockdown})",
            SIGN_IT,
        )
    return Finding(
        "module-not-loaded",
        severity,
        subject,
        f"{subject} is not loaded",
        f"Run `accelnode load {step.vendor}`.",
    )


def _driver(context: Context, vendor: VendorFacts, state: VendorState) -> Iterator[Finding]:
    driver = state.components["driver"]
    pending = [
        s for s in context.steps if s.vendor == vendor.name and s.part == "driver" and not s.verdict.done
    ]
    if silence.silent_driver(vendor):
        return
    blocked = any(step.blocked_by for step in pending)
    if blocked or driver.because("installer-at-work", "reboot-required", "reloading"):
        yield from_verdict(driver, vendor.name)
    elif pending:
        # Report every failed step: a missing or forbidden module is a cause of its own, not an effect.
        causes = [step for step in pending if step.verdict.state == "failed"] or pending[:1]
        modules = {module.name: module for module in vendor.modules}
        yield from (step_finding(context, step, modules.get(step.module or "")) for step in causes)
    else:
        subjects: dict[Verdict, list[str]] = {}  # one bad shared device node fails every card
        for each in state.devices:
            if not each.verdict.done and not each.verdict.because(*_HAVE_OWN_FINDINGS):
                subjects.setdefault(each.verdict, []).append(str(each.device.address))
        for verdict, addresses in subjects.items():
            yield from_verdict(verdict, addresses[0] if len(addresses) == 1 else vendor.name)


def _layout(context: Context, state: VendorState) -> Iterator[Finding]:
    if (layout := state.components.get("mig")) and layout.state == "failed":
        yield from_verdict(layout, state.name, "error" if awaits_layout(state) else "warning")
    served = (offer for offer in state.offers if state.resources[offer.resource].state == "ready")
    offered = {device.card for offer in served for device in offer.devices.values() if device.healthy}
    divided = [str(each.device.address) for each in state.devices if each.device.partitions]
    if state.layout and context.config.vendor(state.name).mig_strategy == "none" and offered & {*divided}:
        yield Finding(
            "mig-offered-whole",
            "warning",
            state.name,
            f"{', '.join(divided)} has MIG devices, and pods are given the whole GPU, which runs nothing",
            f"Set vendors.{state.name}.migStrategy to single or mixed.",
        )


def _modules(context: Context, vendor: VendorFacts) -> Iterator[Finding]:
    for step in context.steps:
        if step.vendor == vendor.name and step.part == "optional" and step.verdict.state == "failed":
            yield step_finding(context, step, None, "warning")
    for module in vendor.all_modules:
        if (rule := module.unclear_rule) and rule.why == "opaque":
            yield Finding(
                "unclear-install-rule",
                "warning",
                module.name,
                f"only running the rule at {rule.place} would tell which file it loads for {module.name}",
                "Let it call `modprobe -i NAME`. Until then an upgrade or a missing build may go unseen.",
            )
        elif module.loaded and (verdict := unusable_rule(module)):
            yield from_verdict(verdict, module.name, "warning")


def _bus(context: Context) -> Iterator[Finding]:
    facts = context.facts
    if not facts.bus_readable:
        yield Finding("unknown", "info", "PCI bus", f"{DEVICES} cannot be read", "Check --host-root.")
        return
    if unreadable := [name for name in facts.unreadable if name not in facts.silent_cards]:
        yield Finding(
            "unreadable-function",
            "warning",
            "PCI bus",
            f"no address, vendor or class could be read for {', '.join(unreadable)}",
            f"Check these entries of {DEVICES}: a card among them is not seen.",
        )
    for address, verdict in (pair for cards in context.missing.values() for pair in cards.items()):
        yield from_verdict(verdict, address, "error" if address in context.memory.boot.seen else "warning")
    if facts.vendors and context.log and not context.log.readable and facts.live:
        yield unknown("kernel log", "/dev/kmsg cannot be read")
    if facts.vendors and (lost := context.memory.boot.log.lost):
        evidence = f"{lost} records of this boot were overwritten before they were read"
        yield Finding(
            "log-gap", "info", "kernel log", evidence, "Look for faults in journalctl -k; raise log_buf_len."
        )


def _faults(state: VendorState) -> Iterator[Finding]:
    for each in state.devices:
        yield from each.findings
    metrics = state.components.get("metrics")
    if metrics and metrics.state == "failed" and metrics.reason != "none-listed":  # each card has its finding
        yield from_verdict(metrics, state.name)


def _pending_reload(vendor: VendorFacts, state: VendorState) -> Iterator[Finding]:
    if state.components["driver"].reason == "reboot-required":
        return
    for module in vendor.modules:
        if module.loaded and isinstance(answer := module.needs_reload, Unreadable):
            yield unknown(module.name, f"{answer.why}, so an upgrade of the driver is not seen")
        if module.outdated and module.file:
            loaded = f"version {module.version}" if module.version else "one build"
            other = module.on_disk.version if module.on_disk.version != module.version else None
            yield Finding(
                "reload-pending",
                "warning",
                module.name,
                f"{loaded} is loaded, but {module.file.path} is {other or 'another build'}",
                f"{how_to_reload(vendor)} Until then its modules may not load.",
            )
            return


def _stale_specs(context: Context, vendor: VendorFacts) -> Iterator[Finding]:
    majors = {node.path: node.expected[0] for node in vendor.nodes if node.expected}
    for pin in context.facts.pinned_majors:
        if majors.get(pin.node, pin.major) != pin.major:
            yield Finding(
                "stale-cdi-spec",
                "warning",
                pin.spec,
                f"it gives {pin.node} the major {pin.major}, but the driver now has {majors[pin.node]}",
                "Generate the spec again with the tool that wrote it.",
            )
