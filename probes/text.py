"""Text from a host or a user, made safe for logs, JSON, metrics and terminals."""

from __future__ import annotations

import os
import re
import time

_MARK = "\ufffd"
# Controls, line separators, bidirectional overrides, bytes that are not UTF-8, and the mark itself.
_UNSAFE = "\x01-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\udc80-\udcff\ufffd"
_PLAIN = b"\0\t\n" + bytes(range(0x20, 0x7F))
_IN_TEXT = re.compile(f"[{_UNSAFE}]")
_IN_NAME = re.compile(f"[\0\t\n{_UNSAFE}]")
_ESCAPES = re.compile(f"(?:{_MARK}(?!00|2[ef])[0-9a-f]{{2}})+")  # never NUL, a dot or a slash


def safe_text(data: bytes) -> str:
    """Decodes a file and escapes unsafe bytes. Tabs, newlines and NULs stay, as they separate fields."""
    if not data.translate(None, _PLAIN):  # ten times as fast, for the megabytes of depmod's indexes
        return data.decode()
    return _IN_TEXT.sub(_escape, data.replace(b"\r\n", b"\n").decode("utf-8-sig", "surrogateescape"))


def safe_name(name: str) -> str:
    """Escapes one line, such as a file name. Each unsafe byte becomes U+FFFD and two hex digits."""
    return name if name.isascii() and name.isprintable() else _IN_NAME.sub(_escape, name)


def real_name(name: str) -> str:
    """Undoes `safe_name`, to open the file that it names."""
    if _MARK not in name:
        return name
    return _ESCAPES.sub(lambda found: os.fsdecode(bytes.fromhex(found[0].replace(_MARK, ""))), name)


def last_line(output: bytes | None) -> str:
    """The last line of a program's output, which usually says why it failed. It is not escaped."""
    return (output or b"").decode(errors="replace").strip().rpartition("\n")[2]


def timestamp(seconds: float | None = None) -> str:
    """RFC 3339 in UTC, for a Unix time or for now."""
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(seconds))


def _escape(found: re.Match[str]) -> str:
    return "".join(f"{_MARK}{byte:02x}" for byte in found[0].encode(errors="surrogateescape"))
