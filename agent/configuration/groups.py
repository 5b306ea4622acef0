"""Node groups: settings that are merged over the base on the Nodes that a selector matches."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence

from msgspec import Struct

from agent.configuration.schema import READ_AT_START, Config
from agent.configuration.selector import Selector, read_selector
from agent.fleet.keys import DOMAIN
from probes.document import Document
from probes.profile import Profile
from probes.vendors.labeller import Labeller, labeller_of

MAX_GROUPS = 64

_EARLY = "an agent needs it before it has read its Node"
_SHARED = "all nodes share the same Leases"
_ONE_POD = "the chart makes one pod for all nodes"
FIXED = {
    **dict.fromkeys(READ_AT_START.values(), _EARLY),
    **{f"maintenance.{key}": _SHARED for key in ("maxParallel", "leaseNamespace", "leaseSeconds")},
    "labels.featureFile": "it is for hosts without a cluster, where the base applies",
    "allocation.hami.directory": _ONE_POD,
    "nodeGroups": "groups do not nest",
}
_FIXED_FOR_VENDORS = dict.fromkeys(("driverImage", "pluginConfigs.directory"), _ONE_POD)
# Labels whose values depend on the settings: our own keys, then the placeholders in a profile's templates.
_OF_THE_OUTCOME = rf"{re.escape(DOMAIN)}(.*\.)?(node-group|health|wait|gpudirect|driver-container)"
_OUTCOMES = ("{replicas}", "{sharing}", "{migStrategy}", "{wait}")


class Group(Struct, frozen=True):
    name: str
    selector: Selector
    config: Config  # already merged over the base
    labellers: Mapping[str, Labeller] = {}  # by vendor

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Whether the selector matches a Node's labels.

        Unless it asks about partitions, it sees the labels of whole cards, so that partitioning them does not
        take a node out of its group.
        """
        for vendor, labeller in self.labellers.items():
            if not _of_partitions(self.selector, labeller):
                prefix = f"{DOMAIN}{vendor}."
                own = {key.removeprefix(prefix): labels[key] for key in labels if key.startswith(prefix)}
                labels = labeller.as_whole_cards(labels, own)
        return all(requirement.is_met(labels) for requirement in self.selector)


def read_groups(
    document: Document,
    base: Config,
    profiles: Sequence[Profile],
    complete: Callable[[Config, Sequence[Profile], Document], Config],
) -> tuple[Group, ...]:
    """Reads and validates `nodeGroups`. `base` is the decoded `document`. Raises DocumentError."""
    if len(base.node_groups) > MAX_GROUPS:
        raise document.error("nodeGroups", f"more than the limit of {MAX_GROUPS} groups")
    groups: dict[str, Group] = {}
    for given, (place, part) in zip(base.node_groups, group_parts(document), strict=True):
        if given.name in groups:
            raise document.error(f"{place}.name", f"another group is named {given.name!r}")
        selector = read_selector(document.part(f"{place}.selector"))
        config = part.decode(Config, base)
        if cause := _feedback_error(selector, base, config, profiles) or _count_selector_error(
            selector, base, config, profiles
        ):
            raise document.error(f"{place}.selector", cause)
        fixed = {f"vendors.{v}.{key}": why for v in config.vendors for key, why in _FIXED_FOR_VENDORS.items()}
        for key, why in (FIXED | fixed).items():
            if part.has_read(key):
                raise part.error(key, f"it cannot differ by node, because {why}")
        labellers = _labellers(selector, profiles)
        groups[given.name] = Group(given.name, selector, complete(config, profiles, part), labellers)
    return tuple(groups.values())


def group_parts(document: Document) -> Iterator[tuple[str, Document]]:
    """Each group's place in a document that has been decoded, and its `config`."""
    for place in document.places_of("nodeGroups"):
        yield place, document.part(f"{place}.config")


def _feedback_error(
    selector: Selector, base: Config, config: Config, profiles: Sequence[Profile]
) -> str | None:
    """An error if the group's settings can change a label that it selects on: nodes would flap in and out."""
    keys = {requirement.key for requirement in selector}
    changing = {key for key in keys if re.fullmatch(_OF_THE_OUTCOME, key)}
    for profile in profiles:
        templates = {key: value for family in profile.labels.values() for key, value in family.items()}
        changing |= {key for key in keys if any(each in templates.get(key, "") for each in _OUTCOMES)}
        ours, theirs = config.vendor(profile.name), base.vendor(profile.name)
        divides = (ours.mig_strategy, ours.mig_layouts) != (theirs.mig_strategy, theirs.mig_layouts)
        if divides and (labeller := labeller_of(profile)):
            changing |= _of_partitions(selector, labeller)
        if profile.opt_in and (profile.name in config.vendors) != (profile.name in base.vendors):
            changing |= {
                key for key in keys if key in templates or key.startswith(f"{DOMAIN}{profile.name}.")
            }
        elif (ours.enabled, ours.exclude, ours.include) != (theirs.enabled, theirs.exclude, theirs.include):
            own = f"{DOMAIN}{profile.name}."
            changing |= {key for key in keys if key in templates or key.startswith(own)} - {f"{own}present"}
    return (
        f"a group's settings can change {min(changing)}, so it cannot choose the group" if changing else None
    )


def _labellers(selector: Selector, profiles: Sequence[Profile]) -> dict[str, Labeller]:
    """The labellers of the vendors whose labels the selector names. No other vendor's code is imported."""
    keys = {requirement.key for requirement in selector}
    named = (each for each in profiles if any(keys & labels.keys() for labels in each.labels.values()))
    return {each.name: labeller for each in named if (labeller := labeller_of(each))}


def _of_partitions(selector: Selector, labeller: Labeller) -> set[str]:
    """The selector's keys that refer to partitions, such as MIG instances."""
    return {
        requirement.key
        for requirement in selector
        if any(labeller.names_partitions(requirement.key, value) for value in requirement.values or [""])
    }


def _count_selector_error(
    selector: Selector, base: Config, config: Config, profiles: Sequence[Profile]
) -> str | None:
    """An error if a group with its own `expect` selects on a card count.

    A node that loses a card would leave the very group whose `expect` should notice the loss.
    """
    counts = {
        key for each in profiles for keys in each.labels.values() for key in keys if keys[key] == "{count}"
    }
    for key in (requirement.key for requirement in selector if config.expect.vendors != base.expect.vendors):
        if key in counts or re.fullmatch(rf"{re.escape(DOMAIN)}[^.]+\.count(\..*)?", key):
            return f"a node that is a card short has another {key}, and so would escape the group's `expect`"
    return None
