"""Node labels as a function of the facts."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import get_args

from agent.allocation.offer import filled
from agent.configuration.schema import Config
from agent.decide.ids import variables_of
from agent.decide.label_text import sanitise
from agent.decide.labellers import labelled_host, replicas_of
from agent.fleet.keys import DOMAIN, HEALTH, NODE_GROUP
from agent.persistence.memory import Card, Memory, Reload
from agent.state import OWN_FAMILY, GpuDirect, Labels, PathVerdict, VendorState
from modules.policy import Policy, installer_at_work
from modules.verdict import Verdict
from probes.facts import Device, HostFacts, VendorFacts
from probes.gpudirect import has_route
from probes.profile import LABELLED_TRAITS, Profile
from probes.shapes import placeholders
from probes.unknown import NotRead, Unreadable
from probes.vendors.labeller import MAX_LENGTH, labeller_of

_NFD = "feature.node.kubernetes.io/"
_MODES = {"0302": "compute", "0300": "graphics"}


def wanted_labels(
    facts: HostFacts,
    vendors: Sequence[VendorState],
    drivers: Verdict,
    config: Config,
    memory: Memory,
    policy: Policy,
) -> dict[str, dict[str, str]]:
    cards = memory.cards
    own = {f"{DOMAIN}wait": _flag(drivers)}
    labels = {OWN_FAMILY: own}
    for vendor, state in zip(facts.vendors, vendors, strict=True):
        own |= _own_labels(vendor, state, cards) | _reload_pending(vendor, memory)
        if config.vendor(vendor.name).driver_image:
            runs = vendor.name in policy.containerised and not _is_being_replaced(vendor.name, memory.reload)
            runs &= not _awaits_rdma_container(facts, vendor, policy)
            own[f"{DOMAIN}{vendor.name}.driver-container"] = str(runs).lower()
        if not config.vendor(vendor.name).enabled:
            continue
        labels.setdefault("nfd", _host_labels(facts)).update(_pci_labels(vendor.devices))
        variables = _variables(facts, vendor, state, config, cards)
        if config.labels.wait_for_peermem and vendor.profile.provides_rdma:
            peermem = (each.components["peermem"] for each in vendors if "peermem" in each.components)
            variables["wait"] = _flag(state.components["driver"], *peermem)
        for family, templates in vendor.profile.labels.items():
            labels.setdefault(family, {}).update(_fill(templates, variables))
            labels[family].update(_by_card(vendor, templates, variables, cards))
        if (labeller := labeller_of(vendor.profile)) and vendor.cards:
            products = {str(device.address): _product(device, cards) for device in vendor.cards}
            theirs = labeller.labels(labelled_host(vendor, products, config, cards))
            labels[labeller.FAMILY] = _overlaid(labels[labeller.FAMILY], theirs)
    if route := _host_route(facts, vendors):
        own[f"{DOMAIN}gpudirect"] = route
    unwanted = {family for family, mode in config.labels.families.items() if mode == "off"}
    return {family: keys for family, keys in labels.items() if keys and family not in unwanted}


def _overlaid(labels: Mapping[str, str], over: Mapping[str, str | None]) -> dict[str, str]:
    kept = {key: value for key, value in labels.items() if key not in over}
    return kept | {key: sanitise(value) for key, value in over.items() if value is not None}


def _host_route(facts: HostFacts, vendors: Sequence[VendorState]) -> GpuDirect | None:
    """The weakest GPUDirect route on the host, ignoring vendors for which no route is known."""
    present = [
        (vendor, state)
        for vendor, state in zip(facts.vendors, vendors, strict=True)
        if any(card.role == "accelerator" for card in vendor.cards)
    ]
    routes = [state.gpudirect for vendor, state in present if has_route(vendor)]
    return weakest_route(routes or ["none"]) if present else None


def weakest_route(routes: Iterable[GpuDirect | None]) -> GpuDirect | None:
    """The route that can be promised for all the cards. None means unknown, in `routes` and in the result."""
    distinct = set(routes)
    known = min(filter(None, distinct), key=get_args(GpuDirect).index, default=None)
    return known if known == "none" or None not in distinct else None


def disproved_labels(paths: Iterable[PathVerdict]) -> set[str]:
    """The keys of the `gpudirect` labels that a failed test has disproved."""
    vendors = {path.accelerator.vendor for path in paths if path.tested_at is not None and not path.proven}
    return {f"{DOMAIN}{prefix}gpudirect" for name in vendors for prefix in ("", f"{name}.")}


def published_route(memory: Memory, vendor: str) -> GpuDirect | None:
    value = memory.boot.labels.get(OWN_FAMILY, {}).get(f"{DOMAIN}{vendor}.gpudirect")
    return next((route for route in get_args(GpuDirect) if route == value), None)


def lowered_flags(profile: Profile, config: Config) -> dict[str, dict[str, str]]:
    """By family, the wait flags of a vendor that has nothing to wait for."""
    families = profile.labels if config.vendor(profile.name).enabled else {}
    theirs = {
        family: {key: "false" for key, value in keys.items() if value == "{wait}"}
        for family, keys in families.items()
    }
    return {OWN_FAMILY: {f"{DOMAIN}{profile.name}.wait": "false"}} | {f: k for f, k in theirs.items() if k}


def _awaits_rdma_container(facts: HostFacts, vendor: VendorFacts, policy: Policy) -> bool:
    """Whether the vendor's driver container must wait for the RDMA driver container.

    A driver that is compiled before OFED's headers exist gets a stub for its peer-memory module.
    """
    rdma = (each for each in facts.rdma_vendors if each.name in policy.containerised)
    started = vendor.root is not None
    wanted = bool(vendor.peer_modules) and vendor.name not in policy.without_peermem
    return wanted and not started and any(installer_at_work(each, policy) for each in rdma)


def wait_flags(facts: HostFacts, vendor: VendorFacts, config: Config | None = None) -> set[str]:
    """The labels that a reload of this vendor's driver raises."""
    dependents = facts.vendors if vendor.profile.provides_rdma else [vendor]
    waiting = facts.rdma_vendors if config and config.labels.wait_for_peermem and vendor.peer_modules else []
    families = (keys for each in (vendor, *waiting) for keys in each.profile.labels.values())
    theirs = (key for keys in families for key, value in keys.items() if value == "{wait}")
    return {
        f"{DOMAIN}wait",
        f"{DOMAIN}{vendor.name}.wait",
        *theirs,
        *(f"{DOMAIN}{v.name}.peermem.wait" for v in dependents),
    }


def flags_at_shutdown(facts: HostFacts, vendors: Sequence[VendorState]) -> set[str]:
    """The flags to raise at shutdown: those that the next boot starts with. Skipped parts have none."""
    parts = {f"{v.name}.{name}": part for v in vendors for name, part in v.components.items()}
    flags = {
        flag
        for vendor in facts.vendors
        if parts[f"{vendor.name}.driver"].state != "skipped"
        for flag in wait_flags(facts, vendor)
    }
    return flags - {f"{DOMAIN}{name}.wait" for name, part in parts.items() if part.state == "skipped"}


def _is_being_replaced(vendor: str, reload: Reload | None) -> bool:
    """Whether a reload wants the driver's pod gone. The DaemonSet then recreates it from its new template."""
    return reload is not None and reload.vendor == vendor and reload.between("stop", "unload")


def _own_labels(vendor: VendorFacts, state: VendorState, cards: Mapping[str, Card]) -> dict[str, str]:
    models = Counter(_model(device, cards) for device in vendor.cards)
    values = {
        "present": "true",
        "count": str(len(vendor.cards)),
        "model": _common(models),
        "device-id": _common(device.function.device_id for device in vendor.cards),
        "memory": _trait("memory", vendor, cards),
        "driver-version": state.driver_version and sanitise(state.driver_version),
        "wait": _flag(state.components["driver"]),
        "peermem.wait": _flag(state.components["peermem"]) if "peermem" in state.components else None,
        "gpudirect": state.gpudirect,
    }
    if len(models) > 1:
        room = MAX_LENGTH - len(f"{vendor.name}.count.")
        short = Counter(sanitise(model, room) for model in models.elements())
        values |= {f"count.{model}": str(count) for model, count in short.items()}
    return {f"{DOMAIN}{vendor.name}.{name}": value for name, value in values.items() if value}


def _reload_pending(vendor: VendorFacts, memory: Memory) -> dict[str, str]:
    """The `reload-pending` label, which keeps its published value while a module's file cannot be read.

    The upgrade of a module that has no version goes unnoticed.
    """
    key, published = f"{DOMAIN}{vendor.name}.reload-pending", memory.boot.labels.get(OWN_FAMILY, {})
    if any(module.outdated for module in vendor.modules):
        return {key: "true"}
    if any(isinstance(module.needs_reload, (NotRead, Unreadable)) for module in vendor.modules):
        return {key: published[key]} if key in published else {}
    return {key: "false"}


def _product(device: Device, cards: Mapping[str, Card]) -> str | None:
    """The driver's own name for the card, remembered so that a reload does not change it."""
    card = cards.get(str(device.address))
    return sanitise(device.identity.product or (card and card.product) or "") or None


def _model(device: Device, cards: Mapping[str, Card]) -> str:
    return _product(device, cards) or sanitise(device.model or "") or device.function.device_id or "unknown"


def _trait(name: str, vendor: VendorFacts, cards: Mapping[str, Card]) -> str | None:
    """The trait's value, or None if the cards differ: selectors compare it as a number, so no `mixed`."""
    found = {
        cards[address].traits.get(name) for d in vendor.cards if (address := str(d.address)) in cards
    } - {None}
    return sanitise(found.pop() or "") if len(found) == 1 else None


def _common(values: Iterable[str | None]) -> str | None:
    distinct = set(values)
    if not distinct or None in distinct:
        return None
    return distinct.pop() if len(distinct) == 1 else "mixed"


def _flag(*verdicts: Verdict) -> str:
    return "false" if all(verdict.done for verdict in verdicts) else "true"


def _host_labels(facts: HostFacts) -> dict[str, str]:
    values = {f"system-os_release.{key}": sanitise(value) for key, value in facts.platform.os_release.items()}
    values |= {
        f"kernel-version.{part}": str(number)
        for part, number in zip(("major", "minor", "revision"), facts.kernel.version, strict=False)
    }
    values["kernel-version.full"] = sanitise(re.sub(r"[^-A-Za-z0-9_.]", "_", facts.kernel.release or ""))
    return {_NFD + name: value for name, value in values.items() if value}


def _pci_labels(devices: Sequence[Device]) -> dict[str, str]:
    names = []
    for device in devices:
        function = device.function
        for prefix in (f"pci-{function.vendor_id}", f"pci-{function.class_code[:4]}_{function.vendor_id}"):
            names += [f"{prefix}.present"] + [f"{prefix}.sriov.capable"] * (function.total_vfs is not None)
        if device.role == "nic":
            names += ["network-sriov.capable"] * bool(function.total_vfs)
            names += ["network-sriov.configured"] * bool(function.active_vfs)
    return {_NFD + name: "true" for name in names}


def _variables(
    facts: HostFacts, vendor: VendorFacts, state: VendorState, config: Config, cards: Mapping[str, Card]
) -> dict[str, str]:
    values = {"wait": _flag(state.components["driver"]), "loaded": "true" if vendor.loaded else None}
    if vendor.cards:
        replicas, wanted = replicas_of(vendor.profile, config), config.vendor(vendor.name)
        product = _common(_product(device, cards) for device in vendor.cards)
        if product and replicas > 1 and not wanted.rename_shared:  # with renameShared, `.shared` says so
            product = f"{product[: MAX_LENGTH - 7]}-SHARED"
        mode = _common(_MODES.get(device.function.class_code[:4]) for device in vendor.cards)
        values |= {
            "count": str(len(vendor.cards)),
            "model": _common(_model(device, cards) for device in vendor.cards),
            "product": product,
            "migStrategy": None if wanted.mig_strategy == "none" else wanted.mig_strategy,
            "machine": _machine(facts),
            "mode": mode if mode in _MODES.values() else "unknown",
            "replicas": str(replicas),
            "sharing": "time-slicing" if replicas > 1 else "none",
        }
    values |= {name: _trait(name, vendor, cards) for name in LABELLED_TRAITS}
    if state.driver_version:
        major, minor, revision, *_ = (*state.driver_version.split("."), "", "")
        values |= {"driverVersion": state.driver_version, "driverMajor": major}
        values |= {"driverMinor": minor, "driverRevision": revision}
    return {name: value for name, value in values.items() if value is not None}


def _machine(facts: HostFacts) -> str | None:
    """The machine type: `unknown` without DMI, as in GPU Feature Discovery, and None until it is read."""
    all_read = all(silence.answered for silence in facts.silent_parts.values())
    return "unknown" if facts.platform.machine is None and all_read else facts.platform.machine


def _fill(templates: Mapping[str, str], variables: Mapping[str, str]) -> dict[str, str]:
    """Fills in label templates, leaving out those that use an unknown variable."""
    values = {key: filled(template, variables) for key, template in templates.items()}
    return {key: sanitise(value) for key, value in values.items() if value is not None}


def _by_card(
    vendor: VendorFacts, templates: Mapping[str, str], common: Mapping[str, str], cards: Mapping[str, Card]
) -> dict[str, str]:
    """The labels made of per-card attributes. If cards differ: no label, or a count for each value."""
    profile, labels = vendor.profile, {}
    names = {*profile.attributes, "deviceId"} - common.keys()
    own = {key: text for key, text in templates.items() if not names.isdisjoint(placeholders(text))}
    known = (
        (each, cards.get(str(each.address), Card(vendor.name))) for each in (vendor.cards if own else ())
    )
    by_card = [_fill(own, {**variables_of(*each), **common}) for each in known]
    for key in own:
        counts = Counter(value for each in by_card if (value := each.get(key)))
        if len(counts) == 1:
            labels[key] = next(iter(counts))
        elif key in profile.counted_labels:
            room = MAX_LENGTH - len(key.rpartition("/")[2]) - 1
            short = Counter(sanitise(value, max(room, 0)) for value in counts.elements())
            labels |= {f"{key}.{value}": str(count) for value, count in short.items() if value}
    return labels


def is_wait_flag(key: str) -> bool:
    return key.endswith(("/wait", ".wait"))


def vendor_of(key: str, profiles: Iterable[Profile]) -> str | None:
    """The vendor whose cards a label describes, or None for a label of the whole host."""
    for each in profiles:
        prefixes = (f"{DOMAIN}{each.name}.", *(f"{counted}." for counted in each.counted_labels))
        if key.startswith(prefixes) or any(key in keys for keys in each.labels.values()):
            return each.name
        if (labeller := labeller_of(each)) and labeller.gives(key):
            return each.name
    return None


def setbacks(published: Labels, wanted: Labels) -> dict[str, tuple[str, str]]:
    """Changes that would evict the DaemonSet pods selecting on a label: key -> family, value to keep."""
    found = {}
    for family, keys in published.items():
        for key, value in keys.items():
            new = wanted.get(family, {}).get(key)
            raised = is_wait_flag(key) and (value, new) == ("false", "true")
            lost = key.startswith(DOMAIN) and key.endswith("gpudirect") and value not in (new, "none")
            if (new is None and key not in (HEALTH, NODE_GROUP)) or raised or lost:
                found[key] = family, value
    return found
