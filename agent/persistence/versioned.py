"""What every stored file shares: a format version, and being set aside, not overwritten, if unreadable."""

from __future__ import annotations

import logging
import time
from pathlib import Path
from typing import TypeVar

import msgspec

from probes.document import Section

log = logging.getLogger(__name__)

_MAX_BYTES = 4 << 20

T = TypeVar("T")


class _Header(Section, frozen=True):
    format_version: int


def decode_stored(data: bytes, kind: type[T], version: int) -> T:
    """Decodes a stored file, or raises ValueError.

    The version is checked first, because a file of another version may not fit `kind`.
    """
    try:
        found = msgspec.json.decode(data, type=_Header).format_version
        if found == version:
            return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from None
    which = "needs a newer accelnode" if found > version else "no release has written"
    raise ValueError(f"it has format {found}, which {which}")


def read_stored(path: Path, kind: type[T], version: int) -> T:
    with path.open("rb") as file:
        return decode_stored(file.read(_MAX_BYTES), kind, version)


def set_aside(path: Path, why: ValueError) -> str:
    """Renames an unusable file to `*.bad`, and returns the message that it logs."""
    aside = path.with_name(f"{path.name}.{time.strftime('%Y%m%dT%H%M%S')}.bad")
    path.replace(aside)
    log.error("%s", message := f"{path} cannot be used ({why}); it is kept as {aside}")
    return message
