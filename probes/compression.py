"""Reads a stream that is plain, or compressed with xz, gzip, bzip2 or zstd."""

from __future__ import annotations

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

_PIECE_BYTES = 1 << 20
_OPENERS: dict[bytes, Callable[[BinaryIO], Any]] = {
    b"\xfd7zXZ": lzma.open,
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
}
_ZSTD = b"\x28\xb5\x2f\xfd"


def decompressed(file: BinaryIO, limit: int) -> Iterator[bytes]:
    """Yields the content in pieces. Raises OSError for damaged data, and OverflowError past `limit` bytes."""
    magic = file.read(6)
    file.seek(0)
    errors: tuple[type[Exception], ...] = (EOFError, lzma.LZMAError, zlib.error)
    stream = next((opener(file) for start, opener in _OPENERS.items() if magic.startswith(start)), file)
    if magic.startswith(_ZSTD):
        import zstandard

        stream, errors = zstandard.ZstdDecompressor().stream_reader(file), (zstandard.ZstdError,)
    try:
        while piece := stream.read(_PIECE_BYTES):
            limit -= len(piece)
            if limit < 0:
                raise OverflowError
            yield piece
    except errors as error:
        raise OSError(str(error)) from None
