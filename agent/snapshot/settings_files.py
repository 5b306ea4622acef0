"""The settings that a snapshot is taken with, written anew: no comments, and no values meant for programs."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec

from agent.configuration.schema import Config
from agent.snapshot.free_text import REDACTED, map_strings, without_secrets
from probes.nccl_topology import StatedPlace, format_topology
from probes.pci import PciAddress
from probes.profile import Profile
from probes.shapes import placeholders
from probes.vendors.profiles import folder_profiles

# These go to a module, a program or a container. No report depends on them.
_PASSED_ON = frozenset(
    ("moduleParameters", "env", "partialEnv", "idleEnv", "arguments", "commands", "installCommand")
)
_REGULAR_EXPRESSIONS = ("pattern", "ready")
_HARMLESS = re.compile(r"\{\w+\}|[0-9]{1,3}")


def stored_config(config: Config) -> Any:
    return map_strings(msgspec.to_builtins(config), _stored_value)


def parameter_values(config: Config) -> set[str]:
    modules = (module for vendor in config.vendors.values() for module in vendor.module_parameters.values())
    return {value for parameters in modules for value in parameters.values()}


def stored_profiles(profiles: Sequence[Profile]) -> Iterator[Any]:
    """What the user's files add to the shipped profiles, as one document for each vendor."""
    bases = {name: msgspec.to_builtins(profile) for name, profile in folder_profiles().items()}
    for profile in profiles:
        tree, base = msgspec.to_builtins(profile), None if profile.standalone else bases.get(profile.name)
        if added := _difference(tree, base):
            # Without these, the loader would guess from which other keys there are.
            if "programs" in added.get("container", ()):
                added["container"]["optionalPrograms"] = tree["container"]["optionalPrograms"]
            said = {"name": profile.name, "standalone": profile.standalone}
            yield map_strings(said | added, _stored_value)


def stored_topology(places: Mapping[PciAddress, StatedPlace]) -> bytes:
    return format_topology(places, {}).encode()


def _difference(tree: Any, base: Any) -> Any:
    """A profile's mappings merge with those of its base, and everything else replaces."""
    if not (isinstance(tree, dict) and isinstance(base, dict)):
        return tree
    return {key: _difference(value, base.get(key)) for key, value in tree.items() if value != base.get(key)}


def _stored_value(keys: tuple[str, ...], text: str) -> str:
    if not _PASSED_ON.isdisjoint(keys):
        # A finding may be about a variable's placeholder.
        names = placeholders(text) if keys[0] in ("resource", "container") else ()
        return text if _HARMLESS.fullmatch(text) else REDACTED + "".join(f"{{{name}}}" for name in names)
    return text if keys[-1] in _REGULAR_EXPRESSIONS else without_secrets(text)
