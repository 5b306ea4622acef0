"""Packs and unpacks a snapshot's tar archive. Root may unpack a stranger's, so nothing in it is trusted."""

from __future__ import annotations

import io
import os
import shutil
import tarfile
from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile

from probes.compression import decompressed
from probes.document import DocumentError
from probes.recording import Entry, Link

MAX_BYTES = 256 << 20  # unpacked
MAX_ENTRIES = 100_000
MAX_DEPTH = 64


def pack(entries: Mapping[str, Entry], *, compress: bool) -> bytes:
    buffer = io.BytesIO()
    with (
        tarfile.open(fileobj=buffer, mode="w:gz")
        if compress
        else tarfile.open(fileobj=buffer, mode="w") as archive
    ):
        for name, entry in sorted(entries.items()):
            member = tarfile.TarInfo(name)
            if isinstance(entry, Link):
                member.type, member.linkname = tarfile.SYMTYPE, entry.target
            elif entry is None:
                member.type, member.mode = tarfile.DIRTYPE, 0o755
            else:
                member.size = len(entry)
            archive.addfile(member, io.BytesIO(entry) if isinstance(entry, bytes) else None)
    return buffer.getvalue()


def unpack(source: Path, destination: Path) -> Path:
    """Unpacks `source`, and returns its host root: `destination`, or the single folder that wraps it."""
    try:
        # Decompress to a file first, so that the limit covers the tar headers as well as the contents.
        with source.open("rb") as file, TemporaryFile() as plain:
            plain.writelines(decompressed(file, MAX_BYTES))
            plain.seek(0)
            with tarfile.open(fileobj=plain, mode="r:") as archive:
                _extract(archive, destination)
    except OverflowError:
        raise DocumentError(f"{source}: unpacks to more than the limit of {MAX_BYTES >> 20} MiB") from None
    except ValueError as error:
        raise DocumentError(f"{source}: {error}") from None
    except (tarfile.TarError, OSError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise DocumentError(f"{source}: cannot be read as a tar archive: {cause}") from None
    top = list(destination.iterdir())
    wrapped = len(top) == 1 and not top[0].is_symlink() and os.path.lexists(top[0] / "sys")
    return top[0] if wrapped else destination


def _extract(archive: tarfile.TarFile, destination: Path) -> None:
    links: dict[PurePosixPath, str] = {}
    size = 0
    for count, member in enumerate(archive, 1):
        name = PurePosixPath(member.name)
        if count > MAX_ENTRIES or len(name.parts) > MAX_DEPTH:
            raise ValueError(f"more than the limit of {MAX_ENTRIES} entries or {MAX_DEPTH} levels")
        target = os.path.join(name.parent if member.issym() else "", member.linkname)
        if (
            name.is_absolute()
            or ".." in name.parts
            or os.path.normpath(target).partition("/")[0] in ("", "..")
        ):
            raise ValueError(f"{member.name!r} leads outside the archive's folder")
        path = destination / name
        (path if member.isdir() else path.parent).mkdir(parents=True, exist_ok=True)
        if member.issym():
            links[name] = member.linkname
        elif not member.isdir():
            # A hard link becomes a copy, and a device an empty file. No owner or mode is kept.
            with path.open("wb") as copy:
                if member.islnk():
                    copy.write((destination / os.path.normpath(target)).read_bytes())
                elif member.isreg() and member.size <= MAX_BYTES and (content := archive.extractfile(member)):
                    shutil.copyfileobj(content, copy)
                size += max(copy.tell(), member.size)
            if size > MAX_BYTES:
                raise OverflowError
    # Create symlinks last, so that nothing is written through one. An entry below a link fails this check.
    for name, target in links.items():
        if os.path.lexists(destination / name):
            raise ValueError(f"{str(name)!r} is a link, and the archive also writes to it")
        (destination / name).symlink_to(target)
