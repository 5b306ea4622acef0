"""Which vendor gets a card or a resource name that two of them want."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from probes.devices import is_sought
from probes.profile import Profile
from probes.vendors import packages
from probes.vendors.clashes import is_pooled, leaving_cards_to, resource_names

if TYPE_CHECKING:
    from agent.configuration.schema import Config

_POOLED = "the pooled vendors"


class Claim(NamedTuple):
    key: str  # the configuration key that sets the resource name, or could
    resource: str
    owner: str
    group: str  # claims with the same group may share a resource
    yields: bool = False  # loses a clash: the default of a vendor that may postdate the configuration


def claims(config: Config, profiles: Sequence[Profile]) -> Iterator[Claim]:
    """Every claim to a resource name. Defaults come first, so a clash is reported at a key the user wrote."""
    for profile in sorted(profiles, key=lambda each: config.vendor(each.name).resource_name is not None):
        name, key = profile.name, f"vendors.{profile.name}.resourceName"
        given, defaults = config.vendor(name).resource_name, resource_names(profile)
        is_newer = (profile.replaceable or name in packages().folders) and not profile.standalone
        if profile.provides_rdma and config.rdma.pools and (is_pooled(profile) or not is_newer):
            continue
        group = _POOLED if is_pooled(profile) else name
        for resource, place in defaults.items():
            if not given or place != "resource.name":
                yield Claim(key, resource, name, group, is_newer)
        if given:
            yield Claim(key, given, name, group)
    for name, vendor in config.vendors.items():
        for model, resource in vendor.resource_by_model.items():
            yield Claim(f"vendors.{name}.resourceByModel.{model}", resource, name, name)
    pools = {f"rdma.pools[{index}]": pool.resource_name for index, pool in enumerate(config.rdma.pools)}
    pools |= {f"rdma.sriov[{index}]": pool.resource_name for index, pool in enumerate(config.rdma.sriov)}
    yield from (Claim(key, resource, key, key) for key, resource in pools.items())


def taken_resources(config: Config, profiles: Sequence[Profile]) -> dict[str, dict[str, str]]:
    """By vendor, the default resource names that it loses to another claim, each with the winner."""
    first: dict[str, Claim] = {}
    taken: dict[str, dict[str, str]] = {}
    for claim in sorted(claims(config, profiles), key=lambda each: each.yields):
        if (winner := first.setdefault(claim.resource, claim)).group != claim.group and claim.yields:
            taken.setdefault(claim.owner, {})[claim.resource] = winner.owner
    return taken


def in_effect(
    config: Config, profiles: Sequence[Profile], contested: Iterable[tuple[str, str]]
) -> list[Profile]:
    """The profiles to scan with, in which no card and no resource name has two owners."""
    taken = taken_resources(config, profiles)
    by_name = {each.name: _without(each, taken.get(each.name, {}), config) for each in profiles}
    # (winner, loser) pairs. The later profile wins if the configuration disables or restricts the first.
    pairs = [
        (later, first) if _makes_room(config, by_name[first]) else (first, later)
        for first, later in contested
    ]
    return [
        leaving_cards_to(
            profile,
            [
                by_name[winner]
                for winner, loser in pairs
                if loser == name and is_sought(by_name[winner], config.vendors)
            ],
        )
        for name, profile in by_name.items()
    ]


def _makes_room(config: Config, profile: Profile) -> bool:
    wanted = config.vendor(profile.name)
    return bool(wanted.exclude) or not (
        wanted.enabled and wanted.device_plugin and is_sought(profile, config.vendors)
    )


def _without(profile: Profile, taken: dict[str, str], config: Config) -> Profile:
    if not taken or (resource := profile.resource) is None:
        return profile
    if resource.name in taken and not config.vendor(profile.name).resource_name:
        return replace(profile, resource=None)
    by_device = {ids: name for ids, name in resource.name_by_device.items() if name not in taken}
    return replace(profile, resource=replace(resource, name_by_device=by_device))
