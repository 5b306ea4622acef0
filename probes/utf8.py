"""Go programs, such as the API server, count a string's length in bytes of UTF-8."""

from __future__ import annotations


def cut_to_bytes(text: str, limit: int) -> str:
    """The longest run of whole characters that fits. A lone surrogate has no UTF-8, and becomes `?`."""
    return text[:limit].encode(errors="replace")[:limit].decode(errors="ignore")
