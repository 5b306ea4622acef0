"""What the agent must not forget when it restarts. Times are seconds since boot."""

from __future__ import annotations

import time
from typing import Literal, get_args

from msgspec.structs import replace

from agent.configuration.schema import ReloadOptions
from agent.fleet.summary import Trouble
from modules.history import ModuleHistory
from modules.verdict import Verdict
from modules.verify import Firmware
from probes.document import Section
from probes.layouts import Layout
from probes.vendors.sharing import Sharing

FORMAT_VERSION = 1


class Card(Section, frozen=True, omit_defaults=True):
    vendor: str
    id: str | None = None  # as the kubelet knows it; set when the card is first usable
    uuid: str | None = None
    product: str | None = None
    # From the vendor's library, kept so that labels stay while it does not answer.
    traits: dict[str, str] = {}


class Fault(Section, frozen=True):
    """The record of one fault code on one card."""

    count: int
    at: float
    line: str
    active: bool
    ongoing: bool = False  # the vendor's health check still reports it


class Tally(Section, frozen=True):
    """One of a port's error counters, as a leaky bucket."""

    count: int
    at: float  # when it last changed
    level: float = 0.0


class LogCursor(Section, frozen=True):
    next: int = 0  # a sequence number of the kernel log
    lost: int = 0  # records that were overwritten before we read them


class Hold(Section, frozen=True):
    reason: str
    until: float | None = None  # Unix time, since a hold outlives a reboot


ReloadStep = Literal[
    "turn",  # waits for the node's Lease; the name is stored in state files
    "withdraw",
    "cordon",
    "evict",
    "stop",
    "unload",
    "install",
    "load",
    "start",
    "verify",
    "uncordon",
    "finish",
]
RELOAD_STEPS: tuple[ReloadStep, ...] = get_args(ReloadStep)


class Reload(Section, frozen=True):
    """A reload's journal. A step is written before it begins, and can be repeated."""

    vendor: str
    token: str
    options: ReloadOptions
    takes_turn: bool  # the reload needs a Lease before it begins
    step: ReloadStep = "turn"
    boot_id: str | None = None
    progress: str = ""
    draining: bool = False  # evicting the devices' own pods was not enough
    services: tuple[str, ...] = ()  # the services that were running
    modules: tuple[str, ...] = ()  # the modules that were loaded, in the order of their removal
    failure: str | None = None  # from then on, the remaining steps only put things back
    stranded: bool = False  # the driver has not come back, and the rest waits until it does
    installs: bool = False  # the install command has yet to succeed

    @property
    def has_taken_away(self) -> bool:
        """Whether the reload has stopped services or unloaded modules.

        That can hold at an early step too: after falling back to a drain, or in the retry of a stranded
        reload.
        """
        return bool(self.modules or self.services)

    @property
    def setback(self) -> str:
        rest = "The node stays out of service until the driver works" if self.stranded else "Backing out"
        return f"{(self.failure or '').rstrip('.')}. {rest}"

    def between(self, first: ReloadStep, last: ReloadStep) -> bool:
        return RELOAD_STEPS.index(first) <= RELOAD_STEPS.index(self.step) <= RELOAD_STEPS.index(last)


class Outcome(Section, frozen=True):
    token: str
    result: Literal["done", "refused", "failed"]
    message: str


# As in a reload, the step "turn" waits for the node's Lease.
LayoutStep = Literal["turn", "cordon", "evict", "stop", "apply", "start", "verify", "uncordon", "finish"]
LAYOUT_STEPS: tuple[LayoutStep, ...] = get_args(LayoutStep)


class LayoutChange(Section, frozen=True):
    """The journal of a change of MIG layout. A reboot voids it, and the cards are then compared afresh."""

    vendor: str
    name: str
    cards: dict[str, Layout]  # by address, the new layout of each card that changes
    options: ReloadOptions
    step: LayoutStep
    disturbs: bool  # a card was on offer, or a pod has to move
    takes_turn: bool  # the change needs a Lease before it begins
    services: tuple[str, ...] = ()  # running services that would keep a card from changing its mode
    releases: tuple[str, ...] = ()  # the cards that are to be offered at the end
    applied: bool = False
    progress: str = ""
    failure: Verdict | None = None  # from then on, the remaining steps only put things back

    def between(self, first: LayoutStep, last: LayoutStep) -> bool:
        return LAYOUT_STEPS.index(first) <= LAYOUT_STEPS.index(self.step) <= LAYOUT_STEPS.index(last)


class LayoutStatus(Section, frozen=True):
    """How a vendor's cards compared with the layout `name`, in this boot."""

    name: str = ""
    verdict: Verdict | None = None
    released: dict[str, int | None] = {}  # by address, the driver binding during which a card may be offered
    # By address, the layout last tried, until it is seen to hold. It is not retried automatically.
    attempted: dict[str, Layout] = {}
    failure: Verdict | None = None  # how that change ended


class KeptLayout(Section, frozen=True):
    commanded: str | None = None  # the layout that `accelnode mig` asked for
    held: dict[str, Layout] = {}  # by address, the layout that the card's pods got their partitions from
    answers: bool = False  # the vendor's own layout manager was not in charge at the last check
    # A layout change's Lease; "marked" if it is marked as failed.
    lease: Literal["taken", "marked"] | None = None


class Claim(Section, frozen=True):
    """A ResourceClaim that the kubelet has had prepared."""

    namespace: str
    name: str
    devices: dict[str, tuple[str, ...]]  # each device's requests
    pods: tuple[str, ...] = ()  # UIDs
    observes: bool = False  # the claim has admin access, and shares the devices with their owner


class Check(Section, frozen=True):
    """One row of `accelnode check`."""

    name: str
    subject: str
    result: Literal["pass", "fail", "skipped", "unknown"]
    measured: str | None = None
    expected: str | None = None
    evidence: str = ""
    remedy: str = ""
    rates: dict[str, float] = {}  # bytes a second, by direction
    shortfall: int = 0  # cards that are missing
    at: float | None = None  # Unix time of a failure that is older than the results stored with it

    @property
    def is_broken(self) -> bool:
        """Whether it failed for a reason other than a low rate."""
        return self.result == "fail" and not self.rates


class Exercised(Section, frozen=True):
    """The last tests of a card, of an RDMA device, or of the path between the two."""

    checks: tuple[Check, ...]
    at: float  # Unix time
    boot_id: str | None
    drivers: dict[str, str | None]  # their versions, by vendor
    address: str | None = None  # of the card
    uuid: str | None = None

    def time_of(self, check: Check) -> float:
        return self.at if check.at is None else check.at


class NodeChoice(Section, frozen=True, omit_defaults=True):
    """What the Node's labels have chosen among the settings. The mappings are by vendor."""

    known: bool = True  # False: the settings depend on labels that have never been read
    group: str | None = None  # None: the base
    asked: dict[str, str] = {}  # the name of a configuration of the vendor's own plugin
    sharing: dict[str, Sharing] = {}  # from the last such configuration that could be used
    errors: dict[str, str] = {}  # why the requested configuration cannot be used
    unserved: tuple[str, ...] = ()  # vendors with such an error, and no earlier settings to go on with
    layouts: dict[str, str] = {}  # the name of a MIG layout
    managed_layouts: tuple[str, ...] = ()  # vendors whose own program manages the layout on this node


class BootMemory(Section, frozen=True):
    """The part of the memory that a reboot discards."""

    id: str | None = None
    modules: dict[str, ModuleHistory] = {}
    firmware: dict[str, Firmware] = {}
    seen: frozenset[str] = frozenset()  # addresses of the cards that have been on the bus
    labels: dict[str, dict[str, str]] = {}
    setbacks: dict[str, float] = {}  # since when a label or a component has been worse than published
    reported: dict[str, Verdict] = {}  # by vendor.component, the last reported verdict
    faults: dict[str, dict[str, Fault]] = {}  # by address and code
    log: LogCursor = LogCursor()
    ports: frozenset[str] = frozenset()  # RDMA ports that have been up, as address/number
    reloads: dict[str, Outcome] = {}  # the outcome of each vendor's last reload
    counters: dict[str, dict[str, Tally]] = {}  # by address/port and counter; one at zero is left out
    links: dict[str, int] = {}  # by address, the most links to other cards that it has had up
    announced: dict[str, float | None] = {}  # findings that have had an Event, and when they ended
    # By vendor, as of the last time that the vendor was settled.
    troubles: dict[str, tuple[Trouble, ...]] = {}
    to_repair: frozenset[str] = frozenset()  # addresses of the cards that the fault condition names
    # Faults that may stem from a reset or an unload, or from before the agent started. The fault condition
    # leaves one out while the vendor's library finds nothing wrong, or has not been asked yet.
    doubted: frozenset[str] = frozenset()
    checked: dict[str, str] = {}  # by vendor, the driver version that the automatic check has run on
    check_error: str | None = None  # why the automatic check could not run, until it has
    layouts: dict[str, LayoutStatus] = {}  # by vendor, where layouts are enabled
    relayout: LayoutChange | None = None
    unregistered: dict[str, str] = {}  # by resource, why the kubelet does not have it

    def shifted(self, seconds: float) -> BootMemory:
        """The same memory, with its times moved to a clock that is `seconds` ahead."""
        faults = {
            address: {code: replace(fault, at=fault.at + seconds) for code, fault in codes.items()}
            for address, codes in self.faults.items()
        }
        return replace(
            self,
            modules={name: past.shifted(seconds) for name, past in self.modules.items()},
            setbacks={name: since + seconds for name, since in self.setbacks.items()},
            faults=faults,
            counters={
                port: {name: replace(tally, at=tally.at + seconds) for name, tally in tallies.items()}
                for port, tallies in self.counters.items()
            },
        )


class Memory(Section, frozen=True):
    format_version: int = FORMAT_VERSION
    cards: dict[str, Card] = {}  # by PCI address
    rivals: dict[str, str] = {}  # resource -> the other plugin that it was left to
    # The Node's labels that announce an installer's work or opt out. None: the Node was never seen.
    node_labels: dict[str, str] | None = None
    node_annotations: dict[str, str] = {}  # the Node's annotations that hold a driver or ask for a reload
    holds: dict[str, Hold] = {}  # by vendor, or `all`
    reload: Reload | None = None
    tokens: dict[str, str] = {}  # the last request token that was acted on, by its source
    driver_images: dict[str, str] = {}  # by vendor, the image that its driver container was started from
    claims: dict[str, Claim] = {}  # by UID
    boot: BootMemory = BootMemory()
    cabled: frozenset[str] = frozenset()  # RDMA ports that have had a link in any boot, as address/number
    choice: NodeChoice | None = None  # None: no setting depends on labels, or they have never been read
    exercised: dict[str, Exercised] = {}  # by subject
    layouts: dict[str, KeptLayout] = {}  # by vendor

    @property
    def outcomes(self) -> dict[str, Outcome]:
        """How each vendor's last reload ended, including a failed one that is still rolling back."""
        if (reload := self.reload) and reload.failure:
            return self.boot.reloads | {reload.vendor: Outcome(reload.token, "failed", reload.setback)}
        return self.boot.reloads

    def in_boot(self, boot_id: str | None) -> Memory:
        return self if boot_id in (None, self.boot.id) else replace(self, boot=BootMemory(boot_id))

    def with_boot(self, **changes: object) -> Memory:
        return replace(self, boot=replace(self.boot, **changes))

    def with_layout_status(self, vendor: str, **changes: object) -> Memory:
        status = replace(self.boot.layouts.get(vendor, LayoutStatus()), **changes)
        return self.with_boot(layouts=self.boot.layouts | {vendor: status})

    def with_kept_layout(self, vendor: str, **changes: object) -> Memory:
        kept = replace(self.layouts.get(vendor, KeptLayout()), **changes)
        return replace(self, layouts=self.layouts | {vendor: kept})


def uptime() -> float:
    """Seconds since boot. Unlike the wall clock it never steps, and it means the same to the next process."""
    return time.clock_gettime(time.CLOCK_BOOTTIME)
