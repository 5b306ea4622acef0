"""Device numbers that CDI specs have written down, and that a driver reload can leave stale."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import yaml
from msgspec import Struct

from probes.root import HostRoot

DIRECTORIES = ("/etc/cdi", "/var/run/cdi")
_MAX_BYTES = 2 << 20
_MAX_DEPTH = 32
_MAX_DIRECTIVES = 100  # libyaml compares each %TAG with every earlier one


class PinnedMajor(Struct, frozen=True):
    spec: str
    node: str
    major: int


class CdiSpecs:
    """Parses each spec again only when it has changed."""

    def __init__(self, directories: list[HostRoot]) -> None:
        self._directories = directories
        self._known: dict[tuple[str, str | None], tuple[PinnedMajor, ...]] = {}

    def pinned_majors(self) -> tuple[PinnedMajor, ...]:
        known = {}
        for directory in self._directories:
            for name in (*directory.glob("*.yaml"), *directory.glob("*.json")):
                path = f"{directory.path}/{name}"
                key = path, directory.stamp(name)
                cached = self._known.get(key)
                known[key] = _pinned(path, directory.read(name, _MAX_BYTES)) if cached is None else cached
        self._known = known
        return tuple(dict.fromkeys(pin for pins in known.values() for pin in pins))


def _pinned(path: str, data: bytes | None) -> tuple[PinnedMajor, ...]:
    ascii_text = (data or b"").replace(b"\0", b"")  # dropping NULs makes UTF-16 searchable too
    if not data or b"major" not in ascii_text:  # skips parsing our own specs, which are long and pin no major
        return ()
    if ascii_text.count(b"%TAG") > _MAX_DIRECTIVES:
        return ()
    try:
        return tuple(
            PinnedMajor(path, node.get("hostPath") or node["path"], int(node["major"]))
            for node in _flat_mappings(data)
            if "major" in node and "path" in node
        )
    except (yaml.YAMLError, ValueError):
        return ()  # another program's file, whose errors the runtime will report


def _flat_mappings(data: bytes) -> Iterator[dict[str, Any]]:
    """The scalar entries of every mapping, from the event stream: no recursion and no alias expansion."""
    open_collections: list[list[str | None]] = []
    for event in yaml.parse(data, getattr(yaml, "CSafeLoader", yaml.SafeLoader)):
        if isinstance(event, yaml.NodeEvent) and open_collections:
            open_collections[-1].append(getattr(event, "value", None))
        if isinstance(event, yaml.CollectionStartEvent):
            if len(open_collections) == _MAX_DEPTH:
                return
            open_collections.append([])
        elif isinstance(event, yaml.CollectionEndEvent):
            items = open_collections.pop()
            if isinstance(event, yaml.MappingEndEvent):
                yield {
                    key: value for key, value in zip(items[::2], items[1::2], strict=True) if key and value
                }
