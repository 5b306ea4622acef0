"""Faults: what the kernel log and the vendors' checks say of each card, and when it may serve again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from agent.configuration.schema import Config
from agent.decide.acceptance.results import forget_failures
from agent.decide.components import is_reloading
from agent.decide.faults import advice, below_par, port_counters
from agent.decide.faults.concerned import Concerned
from agent.decide.faults.ledger import Ledger, severity_by
from agent.persistence.memory import Fault, Memory, Tally
from agent.state import DeviceState, Finding, LogBatch, Sample, VendorState
from modules.verdict import Verdict, failed, ready, skipped, waiting
from probes.evidence import Evidence
from probes.facts import Device, HostFacts, VendorFacts
from probes.fault_rules import FaultSeverity
from probes.fault_table import rule_for
from probes.incidents import Incident, Minor
from probes.profile import Profile
from probes.readings import Readings
from probes.topology import Topology

_PORT_PATIENCE = 300.0  # seconds from a boot or a reload, for a link to train and a subnet manager to answer


def severity_of(code: str, profile: Profile, config: Config) -> FaultSeverity:
    """The severity of a fault code, when there is no log line to refine it."""
    return severity_by(rule_for(profile, code), code, profile, config)


class Health(Struct, frozen=True):
    facts: HostFacts
    config: Config
    samples: Mapping[str, Sample]
    now: float
    unsampled: Container[str] = ()  # vendors whose readings are disabled or opted out
    topology: Topology = Topology((), (), ())

    def record(self, memory: Memory, batch: LogBatch | None) -> Memory:
        """Updates the stored faults from the kernel log, the port counters and the vendors' checks."""
        memory, excesses = self._note_ports(memory)
        faults = dict(memory.boot.faults)
        if incidents := (*(batch.incidents if batch else ()), *excesses):
            faults |= self._with_incidents(memory, incidents)
        links, found = self._below_par(memory)
        for vendor in self.facts.vendors:
            for device in (each for each in vendor.devices if each.managed):
                address = str(device.address)
                by_minor = [faults.pop(str(Minor(vendor.name, minor)), {}) for minor in device.minors]
                ledger = Ledger(faults.get(address, {}), vendor.profile, self.config)
                for code, fault in (pair for codes in by_minor for pair in codes.items()):
                    ledger.log(Incident(device.address, code, fault.at, fault.line, fault.count))
                self._check(vendor, device, ledger, found.get(address, {}))
                if ledger.codes:
                    faults[address] = ledger.codes
        return memory.with_boot(faults=faults, log=batch.cursor if batch else memory.boot.log, links=links)

    def _readings(self, device: Device) -> Readings | None:
        sample = self.samples.get(device.vendor)
        return sample.devices.get(str(device.address)) if sample else None

    def _note_ports(self, memory: Memory) -> tuple[Memory, list[Incident]]:
        """Records which ports have been up, and returns an incident for each excess of errors on those."""
        worked, cabled, excesses = set(memory.boot.ports), set(memory.cabled), []
        counters: dict[str, dict[str, Tally]] = {}
        for card in (each for vendor in self.facts.vendors for each in vendor.cards if each.ports):
            readings = self._readings(card)
            for port in card.ports:
                key, counts = f"{card.address}/{port.number}", readings and readings.ports.get(port.name)
                if port.up:
                    worked.add(key)
                if port.up or (counts and counts.get("link_downed")):
                    cabled.add(key)
                tallies = memory.boot.counters.get(key)
                if counts and key in worked:
                    uptime = self.facts.kernel.uptime
                    tallies, over = port_counters.tally(port.name, counts, tallies, self.now, uptime)
                    excesses += [Incident(card.address, code, self.now, said) for code, said in over]
                if tallies is not None:
                    counters[key] = tallies
        kept = frozenset(key for key in cabled if key.partition("/")[0] in memory.cards)
        return replace(memory, cabled=kept).with_boot(ports=frozenset(worked), counters=counters), excesses

    def _with_incidents(self, memory: Memory, incidents: Iterable[Incident]) -> dict[str, dict[str, Fault]]:
        concerned, profiles = Concerned(self.facts, memory), {v.name: v.profile for v in self.facts.vendors}
        vendors = {address: card.vendor for address, card in memory.cards.items()}
        vendors |= {str(device.address): device.vendor for device in self.facts.devices}
        ledgers: dict[str, Ledger] = {}
        for incident in incidents:
            for key in concerned.by(incident):
                if incident.vendor not in (None, vendors.get(key, incident.vendor)):
                    continue  # two vendors' drivers may share a name, and so log the same lines
                if key not in ledgers:
                    profile = profiles.get(vendors.get(key) or incident.vendor or "")
                    ledgers[key] = Ledger(memory.boot.faults.get(key, {}), profile, self.config)
                ledgers[key].log(incident)
        return {key: ledger.codes for key, ledger in ledgers.items() if ledger.codes}

    def _below_par(self, memory: Memory) -> tuple[dict[str, int], dict[str, dict[str, str]]]:
        """Returns the most links that each card has had up, and below-par evidence by address and code."""
        links, seen = dict(memory.boot.links), list(below_par.on_the_bus(self.topology))
        for vendor in (each for each in self.facts.vendors if each.name in self.samples):
            readings = self.samples[vendor.name].devices
            switched = vendor.needs_fabric or any("fabric" in each.traits for each in readings.values())
            seen += below_par.in_readings(vendor.cards, readings, links, switched=switched)
            for address, each in readings.items():
                if each.values.get("links_up", 0) > links.get(address, 0):
                    links[address] = int(each.values["links_up"])
        found: dict[str, dict[str, str]] = defaultdict(dict)
        for card, code, said in seen:
            found[str(card.address)].setdefault(code, said)
        return links, found

    def _has_answered(self, vendor: VendorFacts, device: Device) -> bool:
        """Whether the vendor's health check has covered this device. True if it has no such check."""
        sample, readings = self.samples.get(vendor.name), self._readings(device)
        if vendor.name in self.unsampled or device.role not in ("accelerator", "nic"):
            return True
        if sample is None or (readings and not readings.checked):
            return False
        telemetry = vendor.profile.telemetry
        only_sysfs = telemetry.sysfs and telemetry.kind == "library" and vendor.library is None
        if sample.verdict.state != "skipped" and telemetry.kind in ("library", "tool") and not only_sysfs:
            return readings is not None and "index" in readings.traits  # the library opened this card
        return sample.verdict.done or readings is not None

    def _check(self, vendor: VendorFacts, device: Device, ledger: Ledger, found: Mapping[str, str]) -> None:
        readings = self._readings(device)
        failing = {**found, **(readings.faults if readings else {})}
        if not (failing or ledger.codes):
            return
        answered = self._has_answered(vendor, device)
        clear = readings is not None and readings.is_all_clear
        ledger.check(
            failing, lambda code: answered or code in below_par.FROM_SYSFS, self.now, all_clear=clear
        )
        objects = any(each.code in failing and each.withdraws for each in ledger.active)
        ledger.expire(self.now, passes=answered and device.function.driver is not None and not objects)

    def _ledger(self, memory: Memory, vendor: VendorFacts, device: Device) -> Ledger:
        codes = memory.boot.faults.get(str(device.address), {}) if device.managed else {}
        return Ledger(codes, vendor.profile, self.config)

    def active(
        self, memory: Memory, vendor: VendorFacts, card: Device
    ) -> Iterator[tuple[str, Fault, FaultSeverity]]:
        for each in sorted(self._ledger(memory, vendor, card).active, key=lambda each: each.code):
            yield each.code, each.fault, each.severity

    def judge(self, memory: Memory, vendor: VendorFacts, state: VendorState) -> VendorState:
        """Withdraws the cards that have a fault, and adds the `health` component."""
        if state.components["driver"].state == "skipped":
            return state
        judged = [self._judge_device(memory, vendor, each) for each in state.devices]
        troubles = [trouble for _, trouble in judged if trouble]
        devices = [each for each, _ in judged]
        # Every accelerator's links go through every switch.
        if switch := next(
            (trouble for each, trouble in judged if trouble and each.device.role == "switch"), None
        ):
            devices = [
                _behind(switch, each) if each.device.role == "accelerator" else each for each in devices
            ]
        troubles += missing_cards(self.facts, self.config, memory).get(vendor.name, {}).values()
        health = summary(troubles) if troubles else self._unknown(devices) or _sound(devices)
        return replace(state, devices=tuple(devices), components={**state.components, "health": health})

    def _judge_device(
        self, memory: Memory, vendor: VendorFacts, state: DeviceState
    ) -> tuple[DeviceState, Verdict | None]:
        device, address = state.device, str(state.device.address)
        active = self._ledger(memory, vendor, device).active
        observed = [each for each in active if each.severity == "observe"]
        findings = [advice.warning(device, each, vendor.profile, self.config) for each in observed]
        healthy, trouble = None if self._is_unchecked(vendor, device) else True, None
        if serious := [each for each in active if each.withdraws]:
            healthy, trouble = False, advice.withdrawal(device, serious, vendor.profile, self.config)
            evidence = str(Evidence(trouble.message, trouble.evidence))
            findings.append(
                Finding(trouble.reason, "error", address, evidence, trouble.remedy, address, serious[0].code)
            )
        return replace(
            state,
            verdict=trouble if trouble and state.verdict.state == "ready" else state.verdict,
            healthy=healthy,
            observed=tuple((each.code, each.fault.line) for each in observed),
            findings=tuple(findings),
        ), trouble

    def _is_unchecked(self, vendor: VendorFacts, device: Device) -> bool:
        """Whether the device's health check was tried and gave no answer."""
        sample, readings = self.samples.get(vendor.name), self._readings(device)
        if sample is None or device not in vendor.cards or not device.function.driver:
            return False
        if readings and not readings.checked:
            return True
        return sample.verdict.state == "failed" and not self._has_answered(vendor, device)

    def _unknown(self, devices: Sequence[DeviceState]) -> Verdict | None:
        """The verdict for ready cards whose health could not be checked, if there are any.

        Under `observeOnly` a fault does not hold up the condition and the startup taint, so neither does
        this.
        """
        cards = [str(d.device.address) for d in devices if d.healthy is None and d.verdict.state == "ready"]
        verdict = skipped if self.config.health.observe_only else waiting
        return verdict("unknown", f"the health of {', '.join(cards)} could not be checked") if cards else None

    def deadlines(self, memory: Memory) -> list[float]:
        faults = (fault for codes in memory.boot.faults.values() for fault in codes.values())
        return [fault.at + self.config.health.quiet_seconds for fault in faults if fault.active]


def _sound(devices: Sequence[DeviceState]) -> Verdict:
    warned = sum(bool(each.observed) for each in devices)
    return ready("healthy", f"no device is withdrawn; {warned} with a warning") if warned else summary([])


def _behind(switch: Verdict, state: DeviceState) -> DeviceState:
    """Withdraws an accelerator because a fabric switch has a fault."""
    if not state.device.managed:
        return state
    verdict = replace(switch, reason="switch-fault", message=f"its switch {switch.message}")
    return replace(state, healthy=False, verdict=verdict if state.verdict.state == "ready" else state.verdict)


def with_lost_ports(
    state: VendorState, findings: Sequence[Finding], facts: HostFacts, memory: Memory
) -> VendorState:
    """Fails `health` if a port that an accelerator needs is down. After a boot or a reload it only waits."""
    lost = [each for each in findings if (each.code, each.severity) == ("rdma-port-down", "error")]
    own = {str(each.device.address) for each in state.devices} if lost else ()
    lost, health = [each for each in lost if each.device in own], state.components.get("health")
    if not lost or health is None or health.state == "failed":
        return state
    verdict = summary(
        [failed("rdma-port-down", f"{each.subject}: {each.evidence}", each.remedy) for each in lost]
    )
    worked = {key.partition("/")[0] for key in memory.boot.ports}
    booting = (facts.kernel.uptime or _PORT_PATIENCE) < _PORT_PATIENCE
    if (booting and worked.isdisjoint(f.device for f in lost)) or _just_reloaded(state.name, facts, memory):
        verdict = replace(verdict, state="waiting")
    return replace(state, components={**state.components, "health": verdict})


def _just_reloaded(name: str, facts: HostFacts, memory: Memory) -> bool:
    """Whether the driver was reloaded recently. A reload ends without waiting for the links to train."""
    if is_reloading(memory, name):
        return True
    if name not in memory.outcomes and not (memory.reload and memory.reload.vendor == name):
        return False
    modules = {module.name for vendor in facts.vendors if vendor.name == name for module in vendor.modules}
    # If a driver container loaded the module, only the time of its earlier removal is known.
    times = (past.loaded_at or past.gone_at for each, past in memory.boot.modules.items() if each in modules)
    since, uptime = max(filter(None, times), default=None), facts.kernel.uptime
    return since is not None and uptime is not None and uptime < since + _PORT_PATIENCE


def summary(troubles: list[Verdict]) -> Verdict:
    if not troubles:
        return ready("healthy", "no device has a fault")
    evidence = tuple(line for trouble in troubles for line in trouble.evidence)
    return replace(troubles[0], message="; ".join(each.message for each in troubles), evidence=evidence)


def missing_cards(facts: HostFacts, config: Config, memory: Memory) -> dict[str, dict[str, Verdict]]:
    """By vendor and address: cards that were usable once, and are not on the bus."""
    missing: dict[str, dict[str, Verdict]] = {}
    present = {*(str(device.address) for device in facts.devices), *facts.unreadable}
    for address, card in sorted(memory.cards.items()) if facts.bus_readable else ():
        wanted = config.vendor(card.vendor)
        uuid = card.uuid or card.traits.get("uuid")
        if address not in present and card.id and wanted.enabled and not wanted.excludes(address, uuid):
            when = "has left the bus" if address in memory.boot.seen else "did not come back after a reboot"
            remedy = (
                f"Check its seating and power. If it was taken out, run `accelnode clear-fault {address}`."
            )
            missing.setdefault(card.vendor, {})[address] = failed("card-missing", f"{address} {when}", remedy)
    return missing


def clear_faults(memory: Memory, addresses: frozenset[str], missing: frozenset[str]) -> Memory:
    """Deactivates the cards' faults but keeps their counts. Cards in `missing` are forgotten entirely."""
    faults = {
        address: {code: replace(fault, active=False) for code, fault in codes.items()}
        if address in addresses
        else codes
        for address, codes in memory.boot.faults.items()
    }
    cards = {address: card for address, card in memory.cards.items() if address not in missing}
    links = {address: most for address, most in memory.boot.links.items() if address not in addresses}
    return replace(forget_failures(memory, addresses), cards=cards).with_boot(faults=faults, links=links)
