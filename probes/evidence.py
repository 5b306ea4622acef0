"""The evidence of a finding or a check, which JSON and stored files hold as one string."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec import Struct

_SEPARATOR = " | "


class Evidence(Struct, frozen=True):
    headline: str  # our own sentence
    quoted: Sequence[str] = ()  # lines from the kernel log or a library that bear it out

    @classmethod
    def parse(cls, text: str) -> Evidence:
        headline, *quoted = text.split(_SEPARATOR)
        return cls(headline, tuple(quoted))

    def __str__(self) -> str:
        return _SEPARATOR.join((self.headline, *self.quoted))
