"""Shell patterns. Compiling one costs a thousand matches, so literal prefixes are compared first."""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import lru_cache

_WILDCARD = re.compile(r"[*?\[]")


def matches(name: str, patterns: Iterable[str]) -> bool:
    for pattern in patterns:
        stem = _stem(pattern)
        if name == pattern if stem == pattern else name.startswith(stem) and fnmatchcase(name, pattern):
            return True
    return False


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    patterns = tuple(patterns)
    stems = tuple(map(_stem, patterns))
    return [name for name in names if name.startswith(stems) and matches(name, patterns)]


@lru_cache(maxsize=1024)
def _stem(pattern: str) -> str:
    """The pattern's literal prefix, up to the first wildcard."""
    return _WILDCARD.split(pattern, 1)[0]
