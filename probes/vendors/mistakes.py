"""Finds profile settings that are valid YAML and yet cannot work on any host."""

from __future__ import annotations

from collections.abc import Iterator

from probes.document import suggest
from probes.profile import ENV_VARIABLES, ID_VARIABLES, LABEL_VARIABLES, LABELLED_TRAITS, Node, Profile
from probes.shapes import placeholders
from probes.vendors import sources

Mistakes = Iterator[tuple[str, str]]  # the dotted key, and the cause

_RESERVED = ("units", "numberedFor", "partitions", "address", "deviceId", "resource")
_NO_MINOR = "nothing gives a card's minor number. Say where sysfs has it, under attributes.minor"


def _templates(profile: Profile) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Yields each template's key, its text, and the placeholders that it may use besides attributes."""
    variables: dict[str, dict[str, str]] = {}
    if resource := profile.resource:
        variables |= {"resource.env": resource.env, "resource.partialEnv": resource.partial_env}
        yield "resource.id", resource.id or "", ID_VARIABLES
    if runtime := profile.container.runtime:
        variables |= {"container.runtime.env": runtime.env, "container.runtime.idleEnv": runtime.idle_env}
    for key, env in variables.items():
        yield from ((f"{key}.{name}", value, ENV_VARIABLES) for name, value in env.items())
    for family, labels in profile.labels.items():
        yield from ((f"labels.{family}.{key}", value, LABEL_VARIABLES) for key, value in labels.items())


def undeclared_names(profile: Profile) -> Mistakes:
    for key, template, given in _templates(profile):
        known = (*given, *profile.attributes)
        for name in placeholders(template):
            if name not in known:
                yield key, f"{{{name}}} is not declared under 'attributes'; {suggest(name, known)}"


def uses_minor(profile: Profile) -> bool:
    return any(_needing_minor(profile))


def mistakes_of(profile: Profile, *, has_reader: bool, reads_minor: bool) -> Mistakes:
    yield from _matches(profile)
    if not (reads_minor or "minor" in profile.attributes):
        yield from ((key, _NO_MINOR) for key in _needing_minor(profile))
    yield from _nodes(profile, has_reader)
    yield from _attributes(profile, has_reader)
    yield from _readings(profile)
    yield from _names(profile)


def _needing_minor(profile: Profile) -> Iterator[str]:
    for index, node in enumerate(profile.nodes.per_device):
        if "{minor}" in node.path:
            yield f"nodes.perDevice[{index}].path"
    for key, template, _ in _templates(profile):
        if "{minor}" in template:
            yield key
    for index, event in enumerate(profile.health.events):
        if "(?P<address>" not in event.pattern:
            yield f"health.events[{index}].pattern"


def _matches(profile: Profile) -> Mistakes:
    if not profile.pci.match:
        yield "pci.match", "it is empty, so no card matches"
    for index, match in enumerate(profile.pci.match):
        if not (match.classes and set(match.devices) - set(match.except_devices)):
            yield f"pci.match[{index}]", "it can match no card, given its classes and devices"


def _nodes(profile: Profile, has_reader: bool) -> Mistakes:
    nodes = profile.nodes
    lists = {"shared": nodes.shared, "perDevice": nodes.per_device, "perPartition": nodes.per_partition}
    for kind, listed in lists.items():
        for index, node in enumerate(listed):
            for key, cause in _node(node, shared=kind == "shared"):
                yield f"nodes.{kind}[{index}].{key}", cause
    if nodes.per_partition and not has_reader:
        yield "nodes.perPartition", "only a reader finds partitions, and this vendor has none"


def _node(node: Node, *, shared: bool) -> Mistakes:
    if "{name}" in node.path and not node.sysfs:
        yield "path", "nothing fills {name}. Give a 'sysfs' glob, whose matches do"
    if shared and "{minor}" in node.path:
        yield "path", "a shared node is no card's, so nothing fills {minor}. Move it to nodes.perDevice"
    if shared and node.sysfs and not node.sysfs.lstrip("/").startswith("sys/"):
        yield "sysfs", "a shared node has no PCI function to look below. Move it to nodes.perDevice"
    if not shared and "*" in node.path:
        yield "path", "only a shared node may have a *. Use {name} with a 'sysfs' glob"
    if node.container_path and (not shared or placeholders(node.container_path) or "*" in node.path):
        yield "containerPath", "it is for one shared node, and takes no placeholder"


def _attributes(profile: Profile, has_reader: bool) -> Mistakes:
    has_code = has_reader or profile.telemetry.source or profile.telemetry.sysfs
    for name, attribute in profile.attributes.items():
        if name in _RESERVED:
            yield f"attributes.{name}", "the agent keeps a value of its own under this name. Choose another"
        if attribute.file or attribute.entry:
            continue
        if attribute.pattern is not None or not has_code:
            why = "a pattern needs something to search" if has_code else "no reader or source gives it"
            yield f"attributes.{name}", f"{why}. Give a 'file' or an 'entry'"
    for key, template, _ in _templates(profile):
        for name in placeholders(template):
            if key.startswith("container.runtime.idleEnv."):
                yield key, f"it is the same for all cards, so nothing fills {{{name}}}"
            elif name in (*LABELLED_TRAITS, "product") and not (has_code or name in profile.attributes):
                yield key, f"nothing fills {{{name}}}. Say where sysfs has it, under attributes.{name}"


def _readings(profile: Profile) -> Mistakes:
    telemetry = profile.telemetry
    if telemetry.kind == "library" and not telemetry.library:
        yield "telemetry.source", f"{telemetry.source} calls a library. Name it in telemetry.library"
    if telemetry.kind == "tool" and not telemetry.program:
        yield "telemetry.source", f"{telemetry.source} runs a program. Name it in telemetry.program"
    if telemetry.sysfs and sources()[telemetry.sysfs].kind != "sysfs":
        yield "telemetry.sysfs", f"{telemetry.sysfs} does not read files. Give it as telemetry.source"
    if profile.check.api and not profile.check.libraries:
        yield "check.api", f"{profile.check.api} calls a library. Name it in check.libraries"


def _names(profile: Profile) -> Mistakes:
    if route := profile.gpudirect.own_route:
        if not profile.provides_rdma:
            yield "gpudirect.ownRoute", "it is for a NIC, and no match has that role"
        if route.attribute not in profile.attributes:
            yield "gpudirect.ownRoute.attribute", f"{route.attribute} is not declared under 'attributes'"
    for index, key in enumerate(profile.counted_labels):
        if not any(key in labels for labels in profile.labels.values()):
            yield f"countedLabels[{index}]", f"{key} is not under 'labels'"
    if profile.resource and profile.resource.id and not {*placeholders(profile.resource.id)} - {"resource"}:
        yield "resource.id", "every card would have this id. Put {minor}, {address} or an attribute in it"
