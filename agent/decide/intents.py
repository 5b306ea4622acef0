"""What people ask of this node, through its labels and annotations or through a command."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import get_args

from msgspec.structs import replace

from agent.configuration.schema import Config, ReloadOptions
from agent.decide.requests import Kind, objection
from agent.fleet.keys import RELOAD as RELOAD
from agent.fleet.keys import RELOAD_STATUS as RELOAD_STATUS
from agent.persistence.memory import Hold, Memory, Reload
from agent.state import ShownHold
from modules.policy import Policy, installer_at_work, left_alone, opted_out
from probes.facts import HostFacts, VendorFacts
from probes.installers import pausing_labels
from probes.kernel import module_name
from probes.profile import Operand, Profile
from probes.text import real_name, safe_name

EVERY_VENDOR = "all"
OPERANDS = "accelnode.io/deploy.operands"
_DEPLOY = "accelnode.io/deploy."
_HOLD = "accelnode.io/hold"
_TEXT_LENGTH = 256
# An invalid request is stored under this prefix plus its key, with the cause. No real key has a colon.
_REFUSED = "refused:"


def remember_node(
    memory: Memory, profiles: Sequence[Profile], labels: Mapping[str, str], annotations: Mapping[str, str]
) -> Memory:
    """Stores the Node's relevant labels and annotations, for use while the API server is unreachable."""
    known = {
        key for profile in profiles for key in (*pausing_labels(profile.driver, labels), *profile.opt_outs)
    }
    # If the state file was lost, the Node's status annotation still says which token was acted on.
    acted = {
        RELOAD + key.removeprefix(RELOAD_STATUS): value.partition(": ")[0]
        for key, value in annotations.items()
        if key.startswith(RELOAD_STATUS)
    }
    vendors = tuple(profile.name for profile in profiles)
    bad_labels, bad_annotations = (
        _refused(labels, "label", vendors),
        _refused(annotations, "annotation", vendors),
    )
    kept = {key: value for key, value in labels.items() if key in known}
    for key, value in labels.items():
        # If two keys differ only in case, the one that opts out wins.
        wanted = key.lower().startswith(_DEPLOY) and key not in bad_labels
        if wanted and kept.get(key.lower(), "").lower() != "false":
            kept[key.lower()] = value
    requests = {
        key: safe_name(" ".join(value.split())[:_TEXT_LENGTH])
        for key, value in annotations.items()
        if key.lower().startswith((_HOLD, RELOAD)) and key not in bad_annotations
    }
    refused = {_REFUSED + key: cause for key, cause in (bad_labels | bad_annotations).items()}
    return replace(
        memory, node_labels=kept, node_annotations=requests | refused, tokens=acted | memory.tokens
    )


def _refused(keys: Mapping[str, str], kind: Kind, vendors: tuple[str, ...]) -> dict[str, str]:
    causes = {key: objection(key, value, kind, vendors) for key, value in keys.items()}
    return {key: f"the Node's {kind} does nothing: {cause}" for key, cause in causes.items() if cause}


def refused_requests(memory: Memory) -> dict[str, str]:
    """The Node's keys that look like requests but are invalid, each with the cause."""
    stored = memory.node_annotations.items()
    return {key.removeprefix(_REFUSED): cause for key, cause in stored if key.startswith(_REFUSED)}


def stands_down(memory: Memory) -> bool:
    """Whether the Node's label opts out of every vendor."""
    return (memory.node_labels or {}).get(OPERANDS, "").lower() == "false"


def is_opted_out(profile: Profile, config: Config, memory: Memory) -> bool:
    """Whether a label opts the vendor out entirely. Unlike `Policy`, it works for a vendor without cards."""
    labels, keys = memory.node_labels or {}, _opt_out_keys(profile, config)
    return any(labels.get(key, "").lower() == "false" for key, operand in keys.items() if operand == "all")


def policy_of(facts: HostFacts, config: Config, memory: Memory, wall: float) -> Policy:
    labels = memory.node_labels or {}
    policy = Policy(
        disabled=frozenset(name for name, vendor in config.vendors.items() if not vendor.enabled),
        without_peermem=frozenset(name for name, vendor in config.vendors.items() if not vendor.peermem),
        parameters={
            module_name(module): tuple(f"{name}={value}" for name, value in parameters.items())
            for vendor in config.vendors.values()
            for module, parameters in vendor.module_parameters.items()
        },
        node_labels=labels,
        settle_seconds=config.modules.settle_seconds,
        opt_outs={
            (vendor.name, operand): key
            for vendor in facts.vendors
            for key, operand in _opt_out_keys(vendor.profile, config).items()
            if labels.get(key, "").lower() == "false"
        },
        holds={
            vendor.name: hold.reason
            for hold in asked_holds(memory, wall)
            for vendor in facts.vendors
            if hold.vendor in (vendor.name, EVERY_VENDOR)
        },
    )
    wanted = (vendor.name for vendor in facts.vendors if _wants_container(vendor, config, policy))
    return replace(policy, containerised=frozenset(wanted))


def _opt_out_keys(profile: Profile, config: Config) -> dict[str, Operand]:
    keys: dict[str, Operand] = {f"{_DEPLOY}{profile.name}.{each}": each for each in get_args(Operand)}
    keys |= {OPERANDS: "all", _DEPLOY + profile.name: "all"}
    return keys | (profile.opt_outs if config.maintenance.vendor_labels else {})


def _wants_container(vendor: VendorFacts, config: Config, policy: Policy) -> bool:
    unwanted = vendor.host_driver or left_alone(vendor, policy) or opted_out(vendor.name, "driver", policy)
    return config.vendor(vendor.name).driver_image is not None and not unwanted


def asked_holds(memory: Memory, wall: float) -> Iterator[ShownHold]:
    for vendor, hold in sorted(memory.holds.items()):
        if hold.until is None or wall < hold.until:
            yield ShownHold(vendor, "command", hold.reason, hold.until)
    for key, reason in sorted(memory.node_annotations.items()):
        if f"{key.lower()}.".startswith(f"{_HOLD}.") and reason.lower() != "false":
            vendor = key[len(_HOLD) + 1 :].lower() or EVERY_VENDOR
            yield ShownHold(vendor, "annotation", reason or f"the Node has {key}")
    if memory.reload and memory.reload.between("withdraw", "install"):
        yield ShownHold(memory.reload.vendor, "reload", "its driver is being reloaded")


def with_hold(memory: Memory, vendor: str, hold: Hold | None) -> Memory:
    """Sets the vendor's hold, or with None releases it. Releasing `all` also releases each vendor's hold."""
    holds = {
        name: each
        for name, each in memory.holds.items()
        if name != vendor and (hold or vendor != EVERY_VENDOR)
    }
    return replace(memory, holds=holds | ({vendor: hold} if hold else {}))


def shown_holds(facts: HostFacts, policy: Policy, memory: Memory, wall: float) -> tuple[ShownHold, ...]:
    installers = ((vendor.name, installer_at_work(vendor, policy)) for vendor in facts.vendors)
    pauses = (ShownHold(name, "installer", verdict.message) for name, verdict in installers if verdict)
    return (*asked_holds(memory, wall), *pauses)


def take_requests(facts: HostFacts, config: Config, policy: Policy, memory: Memory) -> Memory:
    """Starts a reload for a new token or driver image, unless a reload or layout change is under way."""
    images = {
        name: memory.driver_images.get(name) or config.vendor(name).driver_image or ""
        for name in policy.containerised
    }
    if facts.bus_readable and images != memory.driver_images:
        memory = replace(memory, driver_images=images)
    for vendor in facts.vendors if facts.live else ():
        if not can_begin(memory, vendor.name) or vendor.name in policy.holds:
            continue
        image = config.vendor(vendor.name).driver_image
        requests = {
            RELOAD + vendor.name: config.maintenance.remote_reloads
            and memory.node_annotations.get(RELOAD + vendor.name),
            f"image.{vendor.name}": images.get(vendor.name, image) != image and image,
        }
        for source, token in requests.items():
            # A stored token may be in the Node's own spelling, without `safe_name` applied.
            if token and memory.tokens.get(source) not in (token, real_name(token)):
                memory = replace(memory, tokens=memory.tokens | {source: token})
                return open_journal(memory, vendor.name, token, config.maintenance, takes_turn=True)
    return memory


def can_begin(memory: Memory, vendor: str) -> bool:
    is_free = memory.reload is None or (memory.reload.stranded and memory.reload.vendor == vendor)
    return is_free and memory.boot.relayout is None


def is_still_asked(reload: Reload, config: Config, memory: Memory) -> bool:
    asked = memory.node_annotations.get(RELOAD + reload.vendor), config.vendor(reload.vendor).driver_image
    return not reload.takes_turn or reload.token in asked or safe_name(reload.token) in asked


def open_journal(
    memory: Memory, vendor: str, token: str, options: ReloadOptions, *, takes_turn: bool
) -> Memory:
    """Starts a reload's journal, taking over the services and modules that a stranded one must restore.

    With `takes_turn`, the reload waits for a Lease before it begins.
    """
    choices = ReloadOptions(**{name: getattr(options, name) for name in ReloadOptions.__struct_fields__})
    before = memory.reload
    left = {"services": before.services, "modules": before.modules} if before else {}
    return replace(memory, reload=replace(Reload(vendor, token, choices, takes_turn), **left))
