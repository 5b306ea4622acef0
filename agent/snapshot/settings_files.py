"""Serialises the settings for a snapshot, without comments or values that are passed on to programs."""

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

# Values under these keys go to a module, a program or a container. No report needs them: redact them.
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
            # State optionalPrograms and standalone, or the loader would infer them from the other keys.
            if "programs" in added.get("container", ()):
                added["container"]["optionalPrograms"] = tree["container"]["optionalPrograms"]
            said = {"name": profile.name, "standalone": profile.standalone}
            yield map_strings(said | added, _stored_value)


def stored_topology(places: Mapping[PciAddress, StatedPlace]) -> bytes:
    return format_topology(places, {}).encode()


def _difference(tree: Any, base: Any) -> Any:
    """Returns what `tree` changes in `base`. Mappings merge, as in a profile, and other values replace."""
    if not (isinstance(tree, dict) and isinstance(base, dict)):
        return tree
    return {key: _difference(value, base.get(key)) for key, value in tree.items() if value != base.get(key)}


def _stored_value(keys: tuple[str, ...], text: str) -> str:
    if not _PASSED_ON.isdisjoint(keys):
        # Keep a variable's {placeholders}, because a finding may be about one.
        names = placeholders(text) if keys[0] in ("resource", "container") else ()
        return text if _HARMLESS.fullmatch(text) else REDACTED + "".join(f"{{{name}}}" for name in names)
    return text if keys[-1] in _REGULAR_EXPRESSIONS else without_secrets(text)
