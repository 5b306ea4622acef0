"""A PCI function's vital product data."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator

_LARGE_ITEM = 0x80
_READ_ONLY_FIELDS = 0x90
_DIGEST = b"#"


def fields(vpd: bytes) -> Iterator[tuple[bytes, bytes]]:
    """The read-only fields, each a keyword of two letters and its value."""
    while len(vpd) >= 3 and vpd[0] & _LARGE_ITEM:
        end = 3 + int.from_bytes(vpd[1:3], "little")
        body, vpd = vpd[3:end] if vpd[0] == _READ_ONLY_FIELDS else b"", vpd[end:]
        while len(body) >= 3:
            yield body[:2], body[3 : 3 + body[2]]
            body = body[3 + body[2] :]


def digest_of(vpd: bytes, keyword: str) -> bytes:
    """A VPD with only that field, hashed because its value identifies the card. Empty without the field."""
    value = dict(fields(vpd)).get(keyword.encode())
    if not value:
        return b""
    if not value.startswith(_DIGEST):  # in a snapshot it is a digest already
        value = _DIGEST + hashlib.sha256(value).hexdigest()[:12].encode()
    field = keyword.encode() + bytes([len(value)]) + value
    return bytes([_READ_ONLY_FIELDS]) + len(field).to_bytes(2, "little") + field
