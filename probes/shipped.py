"""The YAML files of the shipped vendors, which every start reads.

They skip `Document`'s limits, checks and tolerance of typing, so they must be written in canonical form.
A test reads each of them both ways.
"""

from __future__ import annotations

from pathlib import Path
from typing import TypeVar

import msgspec
import yaml

T = TypeVar("T")

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_shipped(path: str | Path, kind: type[T]) -> T:
    return msgspec.convert(_plain(yaml.compose(Path(path).read_bytes(), _Loader)), kind, strict=False)


def _plain(node: yaml.Node | None) -> object:
    """Converts a node to dicts and lists. Scalars stay strings, so that `class: 0300` keeps its zero."""
    if isinstance(node, yaml.MappingNode):
        return {key.value: _plain(value) for key, value in node.value}
    return list(map(_plain, node.value)) if isinstance(node, yaml.SequenceNode) else node and node.value
