"""One setting that does nothing."""

from __future__ import annotations

from functools import lru_cache

from msgspec import Struct

from probes.document import suggest

MAX_MISTAKES = 20  # reported at a time, since a suggestion takes a search

# A mistake stays until someone fixes it, and is found again in every decision.
suggestion = lru_cache(maxsize=4 * MAX_MISTAKES)(suggest)


class Mistake(Struct, frozen=True):
    key: str  # dotted, as the document knows its line
    cause: str
    remedy: str
