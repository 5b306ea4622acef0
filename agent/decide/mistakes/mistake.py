"""One setting that does nothing."""

from __future__ import annotations

from functools import lru_cache

from msgspec import Struct

from probes.document import suggest

MAX_MISTAKES = 20  # reported at a time, since each suggestion needs a fuzzy search

# Cached, because a mistake is found again in every decision until someone fixes it.
suggestion = lru_cache(maxsize=4 * MAX_MISTAKES)(suggest)


class Mistake(Struct, frozen=True):
    key: str  # the dotted path by which the configuration document finds its line
    cause: str
    remedy: str
