"""The node state: one immutable value that labels, wait files, the kubelet, metrics and status all read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal

from msgspec import Struct

from agent.allocation.offer import CdiSpec, Claimable, Offer
from agent.fleet.summary import NodeHealth, Trouble
from agent.persistence.memory import Card, Exercised, Fault, LogCursor, Memory
from modules.plan import Step
from modules.policy import Policy
from modules.verdict import Verdict
from probes.document import Section
from probes.evidence import Evidence
from probes.facts import Device, HostFacts, VendorFacts
from probes.incidents import Incident
from probes.readings import Instance, Readings
from probes.runtime import Runtime
from probes.topology import Pair, Topology

Component = Literal[
    "driver", "peermem", "fabric", "health", "metrics", "container-toolkit", "device-plugin", "reload", "mig"
]
Owner = tuple[str, str, str]  # namespace, pod, container
GpuDirect = Literal["none", "dmabuf", "builtin", "peermem"]
Severity = Literal["error", "warning", "info"]
FailingStep = Literal[
    "driver", "device-nodes", "kubelet-registration", "another-plugin", "all-in-use", "under-test"
]

# Readings whose change wakes the loop. Port counters wait for the next scan.
_JUDGED_VALUES = ("links_up", "ecc_uncorrected")

OWN_FAMILY = "own"
Labels = Mapping[str, Mapping[str, str]]  # family -> key -> value


class DeviceState(Struct, frozen=True):
    device: Device
    verdict: Verdict
    healthy: bool | None = None  # None: not judged
    observed: tuple[tuple[str, str], ...] = ()  # code and evidence of the faults that withdraw nothing
    owners: tuple[Owner, ...] = ()
    findings: tuple[Finding, ...] = ()  # about this device's own faults
    # The partition ids that each owner holds. An owner without an entry has the whole card.
    partitions_held: Mapping[Owner, frozenset[str]] = {}

    def owners_of(self, instance: Instance) -> tuple[Owner, ...]:
        held = self.partitions_held
        return tuple(each for each in self.owners if each not in held or held[each] & set(instance.ids))


class Sample(Struct, frozen=True):
    """One vendor's latest readings, by address."""

    verdict: Verdict
    devices: Mapping[str, Readings]
    silent: tuple[str, ...] = ()  # cards whose sysfs files do not answer

    @property
    def decisive(self) -> object:
        """The part of the sample that decisions depend on. Only a change in it wakes the loop."""
        devices = {
            address: (each.traits, each.faults, each.checked, *map(each.values.get, _JUDGED_VALUES))
            for address, each in self.devices.items()
        }
        return self.verdict, devices, self.silent


class LogBatch(Struct, frozen=True):
    incidents: tuple[Incident, ...]
    cursor: LogCursor
    readable: bool


class AskedLayout(Struct, frozen=True):
    name: str
    by: Literal["label", "command", "config"]
    answers: bool = False  # the agent, and not the vendor's own program, writes the layout's state label
    can_check: bool = False  # the driver is up, and no installer, hold or opt-out keeps the agent off it


class VendorState(Struct, frozen=True):
    name: str
    driver_version: str | None
    devices: tuple[DeviceState, ...]
    components: Mapping[Component, Verdict]
    gpudirect: GpuDirect | None  # None: the vendor has no accelerator here, or no way to do it
    offers: tuple[Offer, ...] = ()
    readable: bool = False  # the cards may be sampled: the driver is up, and readings are not off or paused
    resources: Mapping[str, Verdict] = {}  # by resource, the state of its device plugin
    cdi: CdiSpec | None = None
    annotations: Mapping[str, str] = {}  # for the Node
    claimable: tuple[Claimable, ...] = ()
    under_test: frozenset[str] = frozenset()  # addresses of the cards that are kept from pods during a check
    layout: AskedLayout | None = None


class Finding(Section, frozen=True):
    code: str
    severity: Severity
    subject: str
    evidence: str
    remedy: str
    device: str | None = None  # the address of the card that it is about
    fault: str | None = None  # the code of the fault that it is about

    @property
    def headline(self) -> str:
        return Evidence.parse(self.evidence).headline


class PathVerdict(Struct, frozen=True):
    """Whether one accelerator can do GPUDirect RDMA."""

    accelerator: Device
    pair: Pair | None
    verdict: Literal["peermem", "dmabuf", "builtin", "broken", "unknown", "none"]
    message: str
    promise: GpuDirect | None = None  # the route that a label may claim for it; None is unknown
    tested_at: float | None = None  # Unix time of the test that the verdict comes from; None: it is inferred

    @property
    def proven(self) -> bool:
        return self.tested_at is not None and self.verdict != "broken"


class ResourceVerdict(Struct, frozen=True):
    """Whether a pod can get a resource now. None is unknown."""

    name: str
    vendor: str
    allocatable: bool | None
    step: FailingStep | None
    message: str
    # Set if an absent or unasked kubelet is the only thing that is wrong or unknown.
    kubelet: Literal["absent", "not-asked"] | None = None


class Diagnosis(Struct, frozen=True):
    topology: Topology
    resources: tuple[ResourceVerdict, ...]
    paths: tuple[PathVerdict, ...]
    findings: tuple[Finding, ...]
    # Codes of the findings about the kubelet or the container runtime.
    of_serving: frozenset[str] = frozenset()
    exercised: Mapping[str, Exercised] = {}  # the results of `accelnode check` that are in force


class Change(Struct, frozen=True):
    """A component's new verdict, worth a log line and an Event."""

    name: str  # vendor.component
    verdict: Verdict
    before: Verdict | None
    finding: Finding | None = None  # set if the change is a new finding, which `verdict` then repeats

    @property
    def notable(self) -> bool:
        """Whether it deserves an Event: a component has reached a final state, or is no longer ready.

        Intermediate states do not count, nor does readiness that a reload or a repartition takes away.
        """
        if self.finding:
            return True
        if self.name.endswith((".health", ".metrics")):  # reported only on failure and recovery
            return any(each and each.state == "failed" for each in (self.verdict, self.before))
        if self.verdict.state == "waiting":
            was_ready = self.before is not None and self.before.state == "ready"
            return was_ready and not self.verdict.because("reloading", "repartitioning")
        return (
            self.verdict.state != "skipped"
            or self.before is not None
            or self.verdict.reason == "other-plugin"
        )


class ShownHold(Struct, frozen=True):
    vendor: str  # or `all`
    by: Literal["command", "annotation", "reload", "installer"]
    reason: str
    until: float | None = None


class NodeState(Struct, frozen=True):
    facts: HostFacts
    vendors: tuple[VendorState, ...]
    steps: tuple[Step, ...]
    labels: Labels
    drivers: Verdict  # of all vendors together, and with `labels.waitForPeermem` their peer memory
    condition: Verdict  # drivers, fabric, health and device plugins
    diagnosis: Diagnosis
    faults: Mapping[str, Mapping[str, Fault]]
    missing: Mapping[str, Mapping[str, Verdict]]  # by vendor and address
    attributed: bool | None  # the kubelet says which pods hold devices; None without a kubelet
    specs: Mapping[str, CdiSpec | None] = {}  # by name; None means that the spec is to be removed
    holds: tuple[ShownHold, ...] = ()
    policy: Policy = Policy()
    health: NodeHealth | None = None  # None: no verdict yet
    troubles: tuple[Trouble, ...] = ()  # the findings behind `health`
    repair: Verdict | None = None  # the Node's fault condition; failed for a lasting hardware fault
    cards: Mapping[str, Card] = {}
    tokens: Mapping[str, str] = {}
    node_group: str | None = None
    links: Mapping[str, int] = {}  # by address, the links to other cards that are up
    checks_due: tuple[str, ...] = ()  # vendors whose automatic check has yet to run
    other_plugins: Mapping[str, str] = {}  # by resource, the other plugin that has it or last had it

    @property
    def annotations(self) -> dict[str, str]:
        return {key: value for vendor in self.vendors for key, value in vendor.annotations.items()}

    @property
    def claimable(self) -> dict[str, Claimable]:
        return {device.name: device for vendor in self.vendors for device in vendor.claimable}

    def vendor(self, name: str) -> tuple[VendorFacts, VendorState] | None:
        pairs = zip(self.facts.vendors, self.vendors, strict=False)
        return next(((facts, state) for facts, state in pairs if facts.name == name), None)

    @property
    def readable(self) -> dict[str, VendorFacts]:
        names = {vendor.name for vendor in self.vendors if vendor.readable}
        return {vendor.name: vendor for vendor in self.facts.vendors if vendor.name in names}

    @property
    def findings(self) -> tuple[Finding, ...]:
        return self.diagnosis.findings

    @property
    def is_accepted(self) -> bool:
        """No check is due, no test has failed, and no card that `expect` has is missing."""
        refusals = "check-failed", "check-not-run", "expected-card-missing"
        return not (self.checks_due or any(each.code in refusals for each in self.findings))

    def alarms_of(self, device: Device) -> list[Finding]:
        address = str(device.address)
        return [each for each in self.findings if each.device == address and each.severity != "info"]

    def health_of(self, state: DeviceState) -> Literal["ok", "degraded", "failed", "unknown"] | None:
        """The one-word health that all reports show for a device. None if the agent skips the device."""
        if state.verdict.state == "skipped" and state.healthy is not False:
            return None
        severities = {each.severity for each in self.alarms_of(state.device)}
        if state.healthy is False or "error" in severities or state.verdict.state == "failed":
            return "failed"
        if state.healthy is None or state.verdict.state != "ready":
            return "unknown"
        return "degraded" if severities else "ok"

    @property
    def offers(self) -> dict[str, Offer]:
        return {offer.name: offer for vendor in self.vendors for offer in vendor.offers}

    @property
    def components(self) -> dict[str, Verdict]:
        return {f"{v.name}.{name}": verdict for v in self.vendors for name, verdict in v.components.items()}


class Holding(Struct, frozen=True):
    """Devices that the kubelet has given to a pod, through this agent or an earlier plugin."""

    resource: str
    ids: tuple[str, ...]
    nodes: tuple[str, ...] = ()
    owner: Owner | None = None


class KubeletFacts(Struct, frozen=True):
    socket: str
    looked_at: float = 0.0  # monotonic time at which the scan of the kubelet began
    present: bool = False
    own_sockets: tuple[str, ...] = ()  # the names of the offers for which an agent listens
    other_sockets: tuple[str, ...] = ()  # other plugins' sockets that have a listener
    # Resource -> the healthy ids that the kubelet counts. None: it does not say.
    allocatable: Mapping[str, frozenset[str]] | None = None
    checkpointed: Mapping[str, frozenset[str]] = {}  # the same from its checkpoint, perhaps stale
    holdings: tuple[Holding, ...] = ()
    containers: tuple[Holding, ...] = ()  # what pod-resources lists, each with its owner
    missing_socket: str | None = None  # path of the pod-resources socket, if it did not answer
    registered: frozenset[str] = frozenset()  # our resources that have an open stream
    # `registered`, plus resources that are registering or have just lost their registration
    engaged: frozenset[str] = frozenset()
    published: Mapping[str, frozenset[str]] = {}  # resource -> every id that we have listed for it
    # Resource -> why it is not registered. An error of the kubelet's directory has `socket` as its key.
    errors: Mapping[str, str] = {}
    listeners: Mapping[str, str] = {}  # another plugin's socket -> its process
    runtime: Runtime | None = None

    def registration_error(self, resource: str) -> str | None:
        """Why the resource cannot be registered. An error of the kubelet's directory comes before its own."""
        shared = None if resource in self.registered else self.errors.get(self.socket)
        return shared or self.errors.get(resource)


class Scan(Struct, frozen=True):
    """A node state, with what it was decided from."""

    state: NodeState
    memory: Memory
    kubelet: KubeletFacts | None
    samples: Mapping[str, Sample]
    memory_after: Memory | None = None  # `memory` after the decision on the samples
