"""Go programs, such as the API server, count a string's length in bytes of UTF-8."""

from __future__ import annotations


def cut_to_bytes(text: str, limit: int) -> str:
    """Truncates `text` to `limit` bytes of UTF-8, on a character boundary. A lone surrogate becomes `?`."""
    return text[:limit].encode(errors="replace")[:limit].decode(errors="ignore")
