"""Mistakes that the file and the profiles show, whatever the host."""

from __future__ import annotations

import re
from collections.abc import Container, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache

from agent.configuration.rdma_pools import Selectors
from agent.configuration.schema import Config, HamiConfig, MonitorsConfig, VendorConfig
from agent.decide.mistakes.mistake import Mistake, suggestion
from agent.decide.offers import resource_of
from probes.fault_table import table_of
from probes.globs import matches
from probes.kernel import module_name
from probes.profile import Profile
from probes.vendors import module_of, packages
from probes.vendors.clashes import is_left_out

_REMOVE = "Remove it."
_IN_DRA = "allocation.mode is dra, which gives each device to one claim"
# Until the mode has changed, the old resource names tell the agent which pods to wait for.
_AFTER_THE_CHANGE = "Remove it once the nodes have changed mode, or use the device-plugin mode."
_IPOIB = "ib_ipoib"


def _keys(kind: type[VendorConfig | HamiConfig]) -> dict[str, tuple[str, object]]:
    """Each field's key in the file, and its default."""
    pairs = zip(kind.__struct_fields__, kind.__struct_encode_fields__, strict=True)
    return {name: (key, getattr(kind(), name)) for name, key in pairs}


_VENDOR_KEYS, _HAMI_KEYS = _keys(VendorConfig), _keys(HamiConfig)
_SHARING = ("rename_shared", "one_per_container", "replica_policy")
_REPLICATING = ("replicas", "replicas_by_resource", *_SHARING)
_SHAPING = (*_REPLICATING, "resource_by_model", "mig_strategy", "partition_strategy")


def in_file(
    config: Config, profiles: Sequence[Profile], present: Container[str] | None = None
) -> Iterator[Mistake]:
    """With `present`, mistakes that concern only vendors outside it are left out."""
    here = [profile for profile in profiles if present is None or profile.name in present]
    for profile in here:
        if profile.name in config.vendors:
            yield from _vendor(config, profile)
            yield from _modules(config, profile, profiles)
            yield from _shadowed_models(config, profile.name)
            yield from _unknown_resources(config, profile)
    if present is None:
        yield from _replaced(config, profiles)
    if any(profile.provides_rdma for profile in here):
        yield from _pools(config)
    yield from _allocation(config)
    yield from _toolkit(config, profiles, here)
    yield from _severities(config, profiles)
    yield from _quotas(config.monitors)


def _replaced(config: Config, profiles: Sequence[Profile]) -> Iterator[Mistake]:
    """Reports settings for a vendor that another profile replaces. `enabled: false` is no mistake there."""
    for name in (each for each in config.vendors if config.vendors[each].enabled):
        if is_left_out(name, profiles) and name not in packages().names:
            cause = f"another profile is used in place of {name}"
            yield Mistake(f"vendors.{name}", cause, "Move its settings to that vendor, or remove it.")


def _vendor(config: Config, profile: Profile) -> Iterator[Mistake]:
    wanted, told = config.vendors[profile.name], set()
    for fields, cause, remedy in _void_keys(config, profile):
        for field in fields:
            key, default = _VENDOR_KEYS[field]
            value = getattr(wanted, field)
            if value != default and field not in told and (field, value) != ("replicas", _usual(profile)):
                told.add(field)
                yield Mistake(f"vendors.{profile.name}.{key}", cause, remedy)


def _usual(profile: Profile) -> int:
    return profile.resource.replicas if profile.resource else 1


def _void_keys(config: Config, profile: Profile) -> Iterator[tuple[Sequence[str], str, str]]:
    """Yields the fields that have no effect for this vendor, with cause and remedy. The first cause wins."""
    name, allocation = profile.name, config.allocation
    if not profile.peermem.modules:
        yield ["peermem"], f"{name} has no peer-memory module", _REMOVE
    if not profile.nodes.per_partition:
        has_names = profile.resource and profile.resource.partition_name
        yield (
            ["mig_strategy"],
            f"{name} has no MIG devices",
            "Set partitionStrategy instead." if has_names else _REMOVE,
        )
        yield ["mig_layouts"], f"{name} has no MIG devices", _REMOVE
    if profile.nodes.per_partition:
        yield ["partition_strategy"], f"{name}'s partitions are MIG devices", "Set migStrategy instead."
    elif not (profile.resource and profile.resource.partition_name):
        yield ["partition_strategy"], f"{name}'s profile has no resource.partitionName", _REMOVE
    if not module_of(name, "imex"):
        yield ["imex"], f"{name} has no IMEX channels", _REMOVE
    elif not config.vendor(name).imex.channel_ids:
        yield ["imex"], "it names no channel", "Set channelIDs, or remove it."
    if not profile.container.hooks:
        yield ["cdi_hooks"], f"{name} has no CDI hooks", _REMOVE
    elif allocation.delivery in ("mounts", "runtime") and allocation.mode != "dra":
        cause = f"hooks need CDI, and allocation.delivery is {allocation.delivery}"
        yield ["cdi_hooks"], cause, "Remove one of the two."
    if config.resource_name(profile) is None:
        yield ["device_plugin", "take_over", *_SHAPING], f"{name} has no resource", "Give it a resourceName."
    if profile.resource and profile.resource.pooled:
        cause = f"{name}'s cards are offered as a pool"
        fields: Sequence[str] = *_SHARING, "resource_by_model", "replicas_by_resource"
        yield fields, cause, "Remove it, and divide the cards with rdma.pools."
        if config.rdma.pools:
            cause = "the configured RDMA pools replace the default one"
            yield ["resource_name", "replicas"], cause, "Remove it, and set it on a pool."
    if allocation.mode == "dra":
        yield _REPLICATING, _IN_DRA, _AFTER_THE_CHANGE
    if max((config.replicas(profile), *config.vendor(name).replicas_by_resource.values())) == 1:
        # replicaPolicy also chooses among the MIG devices of several cards, so it applies without replicas.
        fields = _SHARING if config.vendor(name).mig_strategy == "none" else _SHARING[:2]
        yield fields, "it applies only with more than one replica", "Set replicas, or remove it."


def modules_of(profile: Profile) -> tuple[str, ...]:
    """The modules that the profile names. Those that it finds by modalias are not included."""
    names = (
        *(name for link in profile.driver.modules for name in link.names),
        *profile.driver.optional_modules,
        *(peer.name for peer in profile.peermem.modules),
    )
    return tuple(dict.fromkeys(map(module_name, names)))


def loads_by_modalias(profile: Profile) -> bool:
    return profile.driver.all_by_modalias or any(link.modalias for link in profile.driver.modules)


def not_its_module(key: str, vendor: str, module: str, known: tuple[str, ...]) -> Mistake:
    return Mistake(
        key,
        f"the agent loads no such module for {vendor}; {suggestion(module, known)}",
        "Correct it. Options of any other module belong in /etc/modprobe.d.",
    )


def _modules(config: Config, profile: Profile, profiles: Sequence[Profile]) -> Iterator[Mistake]:
    parameters, own = config.vendors[profile.name].module_parameters, modules_of(profile)
    by_modalias = loads_by_modalias(profile)
    # A replaceable profile may name a module that this vendor finds by modalias, which is no mistake.
    owners = [each for each in profiles if not (by_modalias and each.replaceable)]
    last = {module_name(given): given for given in parameters}
    for given in parameters:
        key, module = f"vendors.{profile.name}.moduleParameters.{given}", module_name(given)
        if last[module] != given:
            yield Mistake(key, f"{last[module]} is the same module, and replaces it", "Join the two.")
        elif module in own:
            continue
        elif module == _IPOIB and profile.provides_rdma:
            if not config.rdma.ipoib:
                yield Mistake(key, "the agent loads it only with rdma.ipoib", "Set that, or remove this.")
        elif owner := next((each.name for each in owners if module in modules_of(each)), None):
            yield Mistake(key, f"it is a module of {owner}", f"Move it below vendors.{owner}.")
        elif own and not by_modalias:
            yield not_its_module(key, profile.name, module, own)


def _shadowed_models(config: Config, vendor: str) -> Iterator[Mistake]:
    """Reports `resourceByModel` patterns that an earlier pattern shadows.

    If a pattern of only stars and text matches a later pattern's text, it matches all that the later would.
    """
    wide: list[str] = []
    for pattern in config.vendors[vendor].resource_by_model:
        if first := next((each for each in wide if fnmatchcase(pattern.lower(), each.lower())), None):
            key = f"vendors.{vendor}.resourceByModel.{pattern}"
            yield Mistake(
                key, f"{first!r} comes first and takes all its cards", "Put the narrower one first."
            )
        elif "*" in pattern and not re.search(r"[?\[]", pattern):
            wide = [*wide[-31:], pattern]  # keeps the cost linear


def _unknown_resources(config: Config, profile: Profile) -> Iterator[Mistake]:
    wanted = config.vendors[profile.name]
    resource = resource_of(profile, config) if wanted.replicas_by_resource else None
    names = tuple(name for name in (resource.aliases if resource else ()) if not name.endswith(".shared"))
    for glob in wanted.replicas_by_resource if names else ():
        if not any(matches(name, [glob]) or matches(glob, [name]) for name in names):
            key = f"vendors.{profile.name}.replicasByResource.{glob}"
            yield Mistake(
                key, f"{profile.name} has no such resource; {suggestion(glob, names)}", "Correct it."
            )


def _pools(config: Config) -> Iterator[Mistake]:
    rdma = config.rdma
    if config.allocation.mode == "dra":
        lists = {"sharedConfig" if rdma.shared_config else "pools": rdma.pools, "sriov": rdma.sriov}
        yield from (Mistake(f"rdma.{key}", _IN_DRA, _AFTER_THE_CHANGE) for key, some in lists.items() if some)
        return
    earlier: dict[Selectors, str] = {}
    for index, pool in enumerate(rdma.sriov):
        if first := earlier.get(Selectors()) or earlier.get(pool.selectors):
            cause = f"{first} comes first and takes all its virtual functions"
            yield Mistake(f"rdma.sriov[{index}]", cause, "Narrow the earlier pool's selectors.")
        earlier.setdefault(pool.selectors, pool.resource_name)


def _allocation(config: Config) -> Iterator[Mistake]:
    mode, delivery = config.allocation.mode, config.allocation.delivery
    if mode == "dra" and delivery in ("mounts", "runtime"):
        yield Mistake("allocation.delivery", "allocation.mode is dra, which always delivers by CDI", _REMOVE)
    for field, (key, default) in _HAMI_KEYS.items() if mode not in ("hami", "off") else ():
        if getattr(config.allocation.hami, field) != default:
            remedy = "Set the mode to hami, or remove it."
            yield Mistake(f"allocation.hami.{key}", f"allocation.mode is {mode}", remedy)


def _toolkit(config: Config, profiles: Sequence[Profile], here: Sequence[Profile]) -> Iterator[Mistake]:
    """Checks `addRuntime` and `setAsDefault`.

    The other keys also serve `accelnode runtime configure`, so they have an effect without `enabled`.
    """
    toolkit, key = config.container_toolkit, "containerToolkit.addRuntime"
    name = toolkit.add_runtime
    if name is None:
        if toolkit.set_as_default:
            yield Mistake(
                "containerToolkit.setAsDefault", "no runtime is added", "Set addRuntime, or remove it."
            )
    elif name not in (names := tuple(profile.name for profile in profiles)) and name not in packages().names:
        yield Mistake(key, f"unknown vendor; {suggestion(name, names)}", "Correct it.")
    elif profile := next((each for each in here if each.name == name), None):
        if not profile.container.runtime:
            yield Mistake(key, f"{name} has no container runtime of its own", _REMOVE)
        elif not toolkit.enabled:
            yield Mistake(key, "containerToolkit.enabled is false", "Set that to true, or remove this.")


def _severities(config: Config, profiles: Sequence[Profile]) -> Iterator[Mistake]:
    if not config.health.severities:
        return
    events = [event for profile in profiles for event in profile.health.events]
    numbered = tuple(event.code for event in events if "(?P<number>" in event.pattern)
    codes = (
        *table_of(None),
        *(code for each in profiles for code in table_of(each) if code.rpartition("-")[0] not in numbered),
        *(code for event in events if event.code not in numbered for code in event.codes),
    )
    codes = tuple(dict.fromkeys(codes))
    for pattern in config.health.severities:
        if not _names_a_fault(pattern, codes, numbered):
            number = int(re.sub("[^0-9]", "", pattern) or 0) or "*"
            choices = (*(f"{code}-{number}" for code in numbered), *codes)
            cause = f"no fault has this code; {suggestion(pattern, choices)}"
            yield Mistake(f"health.severities.{pattern}", cause, "Correct it.")


@lru_cache(maxsize=1024)
def _names_a_fault(pattern: str, codes: tuple[str, ...], numbered: tuple[str, ...]) -> bool:
    # A numbered code takes any number. If some number matches, so does one built from the pattern's digits.
    digits = re.sub("[^0-9?]", "", pattern).replace("?", "1")
    numbers = {"1", *(digits[start:] for start in range(len(digits))), f"1{digits}"}
    examples = (f"{code}-{int(number)}" for code in numbered for number in numbers)
    return any(fnmatchcase(code, pattern) for code in (*codes, *examples))


def _quotas(monitors: MonitorsConfig) -> Iterator[Mistake]:
    """Reports configured limits that can never be reached. Defaults are not reported."""
    usual, namespace = MonitorsConfig(), monitors.namespace_quota_mebibytes
    if namespace != usual.namespace_quota_mebibytes and namespace > monitors.total_quota_mebibytes:
        cause = f"it is above monitors.totalQuotaMebibytes, {monitors.total_quota_mebibytes:g}"
        yield Mistake("monitors.namespaceQuotaMebibytes", cause, "Lower it, or raise the total quota.")
    if monitors.file_mebibytes != usual.file_mebibytes and monitors.file_mebibytes > namespace / 4:
        cause = f"a log is rotated at a quarter of monitors.namespaceQuotaMebibytes, {namespace / 4:g}"
        yield Mistake("monitors.fileMebibytes", cause, "Lower it, or raise the namespace quota.")
