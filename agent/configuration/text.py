"""The configuration file's text, and what stands in for it while the file is empty."""

from __future__ import annotations

import fcntl
import os
import signal
import time
import zlib
from pathlib import Path

from msgspec import Struct

from probes.document import Document
from probes.text_files import MAX_BYTES, read_bounded

KEPT_COPIES = "last-good-config-*.yaml"
WRITER_PATIENCE = 10.0


class ConfigText(Struct, frozen=True):
    source: str = ""
    data: bytes = b""  # empty too if the file has only comments, or is optional and missing

    @property
    def document(self) -> Document:
        return Document(self.source, self.data)


def read_text(path: Path, *, optional: bool = False) -> tuple[ConfigText, Document]:
    """Reads and parses the file. A missing `optional` file counts as empty. Raises DocumentError."""
    data = b"" if optional and not os.path.lexists(path) else read_bounded(path, MAX_BYTES)
    document = Document(str(path), data)
    return ConfigText(str(path), b"" if document.empty else data), document


def read_at_start(path: Path, *, optional: bool) -> tuple[ConfigText, Document]:
    """Like `read_text`, but waits for an empty file's writer: `generator > config.yaml` truncates first."""
    text, document = read_text(path, optional=optional)
    if text.data or not os.path.isfile(path):
        return text, document
    give_up = time.monotonic() + WRITER_PATIENCE
    while _has_writer(path) and time.monotonic() < give_up:
        time.sleep(0.05)
    return read_text(path, optional=optional)


def _has_writer(path: Path) -> bool:
    """Linux refuses a read lease on a file that any process has open for writing. See fcntl(2)."""
    try:
        with path.open("rb") as file:  # closing it ends the lease
            # A writer that opens the file now would send us SIGIO, which kills. Ask for the ignored SIGURG.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def kept_copy(state_dir: Path, path: Path) -> Path:
    """Where an agent saves the last good text of `path`, for the next agent to use while `path` is empty."""
    return state_dir / KEPT_COPIES.replace("*", f"{zlib.crc32(os.fsencode(os.path.abspath(path))):08x}")
