"""Files that a person wrote, as bytes and as text, within a limit of size."""

from __future__ import annotations

import io
import json
from pathlib import Path

MAX_BYTES = 256 << 10


class DocumentError(Exception):
    """An invalid document. The message names the file, the place and the cause."""


def read_bounded(path: Path, limit: int) -> bytes:
    """Reads at most `limit` + 1 bytes, so that the parser can tell a file that is too large."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise DocumentError(f"{path}: {error.strerror}") from None


def check_size(source: str, data: bytes, limit: int = MAX_BYTES) -> None:
    if len(data) > limit:
        size = f"{limit >> 10} KiB" if limit % (1 << 20) else f"{limit >> 20} MiB"
        raise DocumentError(f"{source}: larger than the limit of {size}")


def file_stamp(path: Path) -> tuple[int, int, int] | None:
    """A value that changes with the file, also when a ConfigMap's symlink is switched."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def text_of(source: str, data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with any line ends."""
    try:
        return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(f"{source}:{line}: not UTF-8 text") from None


def decode_text(source: str, data: bytes) -> str:
    """Like `text_of`, but turns no-break spaces into plain ones, so not for formats with quoted values."""
    return text_of(source, data).replace("\xa0", " ")
