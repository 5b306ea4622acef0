"""A card's attributes: values that its profile names in sysfs."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from probes.profile import Attribute
from probes.root import HostRoot

_MAX_CHARACTERS = 4096  # a sysfs file's own limit
_MAX_CHIPS = 64


def read_attributes(function: HostRoot, wanted: Mapping[str, Attribute]) -> dict[str, str]:
    """One that cannot be read is left out. An empty file is an empty value."""
    values = {name: _read(function, attribute) for name, attribute in wanted.items()}
    return {name: value for name, value in values.items() if value is not None}


def _read(function: HostRoot, attribute: Attribute) -> str | None:
    pattern = attribute.file or attribute.entry
    paths = function.glob(pattern) if pattern else []
    if not paths:
        return None
    text = function.text(paths[0]) if attribute.file else os.path.basename(paths[0])
    if text is None:
        return None
    text = text[:_MAX_CHARACTERS]
    return " ".join(re.findall(attribute.pattern, text) if attribute.pattern else text.split())


def minors_in(text: str | None) -> tuple[int, ...]:
    """The attribute `minor` has a number for each chip. If any word is no number, none is trusted."""
    words = (text or "").split()
    sound = len(words) <= _MAX_CHIPS and all(re.fullmatch("[0-9]{1,7}", word) for word in words)
    return tuple(dict.fromkeys(map(int, words))) if sound else ()
