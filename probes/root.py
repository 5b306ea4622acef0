"""The one way to read a host, whether it is `/`, a mount of `/` in a container, or a snapshot.

A read that cannot be done returns None, which means unknown and not zero. `examine` and `contents` say why.
Names and text come out safe to print, and reads below /sys and /proc have a deadline.
"""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Callable, Container, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct
from msgspec.structs import replace

from probes.globs import matching
from probes.kernel_files import DEADLINE, NoAnswerError, read_files
from probes.recording import Recording
from probes.text import real_name, safe_name, safe_text
from probes.unknown import NotRead, Unknown, Unreadable, Unsupported, from_errno

MAX_LINKS = 40  # the kernel's own limit
MAX_FILE_BYTES = 32 << 20  # twenty times the largest modules.alias of a distribution kernel
_PIECE_BYTES = 16 << 10
_KERNEL_TREES = ("sys", "proc")
_NOWHERE = ("x" * 256,)  # longer than any file name, so every read below it fails


class HostRoot(Struct, frozen=True):
    """A host's file tree and a working directory in it. Symlinks and `..` never lead out."""

    directory: str
    live: bool
    cwd: tuple[str, ...] = ()
    recording: Recording | None = None
    strict: bool = False  # a read that misses its deadline raises NoAnswerError, and does not return None

    @classmethod
    def open(cls, directory: Path | str) -> HostRoot:
        root = cls(os.path.realpath(directory), live=False)
        sys = root.stat("/sys")
        return replace(root, live=sys is not None and _is_sysfs(sys.st_dev))

    @property
    def path(self) -> str:
        """The working directory as the host names it, with no symlink in it."""
        return "/" + "/".join(self.cwd)

    def at(self, path: str) -> HostRoot:
        """Like `cd`: relative reads from the result skip the walk down to it."""
        try:
            return HostRoot(self.directory, self.live, self._walk(path), self.recording, self.strict)
        except OSError:
            return replace(self, cwd=_NOWHERE)

    def inside(self, path: str) -> HostRoot:
        """Like `at`, but faster, for a `path` that came from this class and so has no symlink in it."""
        return HostRoot(self.directory, self.live, tuple(_names(path)), self.recording, self.strict)

    def nested(self, path: str) -> HostRoot:
        """A root inside this one, such as a driver container's."""
        return HostRoot(str(self.at(path).locate(".")), self.live, (), self.recording, self.strict)

    def locate(self, path: str, *, follow: bool = True) -> Path:
        """Where this process finds the host's `path`. It need not exist."""
        return Path(self._local(self._walk(path, follow=follow)))

    def path_on_host(self, local: Path) -> str:
        """The reverse of `locate`. A path outside this root keeps its name."""
        return "/" + str(local).removeprefix(self.directory).lstrip("/")

    def stat(self, path: str, *, follow: bool = True) -> os.stat_result | None:
        try:
            local, found = self._find(path, follow=follow)
        except OSError:
            return None
        if self.recording:
            self.recording.saw(self.directory, local)
        return found

    def exists(self, path: str) -> bool:
        return self.stat(path) is not None

    def stamp(self, path: str) -> str | None:
        """A string that changes whenever the file is rewritten or replaced."""
        found = self.stat(path)
        return f"{found.st_ino}:{found.st_size}:{found.st_mtime_ns}" if found else None

    def link(self, path: str) -> str | None:
        """A symlink's own text, whether or not its target exists."""
        try:
            return safe_name(os.readlink(self._visit(path, follow=False)))
        except OSError:
            return None

    def link_name(self, path: str) -> str | None:
        target = self.link(path)
        return os.path.basename(target.rstrip("/")) if target else None

    def names(self, path: str = ".", *patterns: str) -> list[str] | None:
        try:
            every = list(map(safe_name, os.listdir(self._visit(path))))
        except OSError:
            return None
        names = sorted(matching(every, patterns) if patterns else every)
        for name in names if self.recording else ():
            self.stat(f"{path}/{name}", follow=False)
        return names

    def inodes(self) -> dict[str, int] | None:
        """The inode of each entry of the working directory, at the cost of one listing."""
        try:
            with os.scandir(self._visit(".")) as entries:
                return {safe_name(entry.name): entry.inode() for entry in entries}
        except OSError:
            return None

    def glob(self, pattern: str) -> list[str]:
        """Existing paths that match, relative or absolute as the pattern is."""
        paths = ["/" if pattern.startswith("/") else ""]
        for part in _names(pattern):
            if set(part) & set("*?["):
                paths = [
                    os.path.join(path, name) for path in paths for name in self.names(path or ".", part) or ()
                ]
            else:
                paths = [child for path in paths if self.exists(child := os.path.join(path, part))]
        return paths

    def excerpt(
        self,
        path: str,
        reduce: Callable[[BinaryIO], bytes],
        limit: int | None = None,
        deadline: float = DEADLINE,
    ) -> bytes | None:
        return _known(self.examine(path, reduce, limit, deadline))

    def examine(
        self,
        path: str,
        reduce: Callable[[BinaryIO], bytes],
        limit: int | None = None,
        deadline: float = DEADLINE,
    ) -> bytes | Unknown:
        """Returns `reduce(file)`. A recording keeps only that excerpt, so `reduce` must be idempotent.

        Give a `limit` for a kernel file that a driver serves. Without one it is streamed, with no deadline.
        """
        try:
            local, found = self._find(path)
        except OSError as error:
            return from_errno(error.errno)
        data: bytes | Unknown
        # Opening a device node can have side effects and a FIFO never ends, so check the type first.
        if stat.S_ISCHR(found.st_mode):  # /dev/null, with which people and container runtimes mask a file
            data = Unsupported()
        elif not stat.S_ISREG(found.st_mode):
            data = Unreadable("Not a regular file")
        elif limit is not None and self._is_kernel_file(local):
            (content,) = self._read_kernel_files([local], limit, deadline)
            data = reduce(io.BytesIO(content)) if isinstance(content, bytes) else content
        else:
            data = _stream(local, reduce)
        if self.recording:
            self.recording.read(local, _known(data))
        return data

    def contents(self, paths: Sequence[str], limit: int = MAX_FILE_BYTES) -> list[bytes | Unknown]:
        """Each file's bytes, or why there are none. Kernel files are read in one batch, which is cheaper."""
        files = [None] if self.recording else list(map(self._kernel_file, paths))
        if any(file is None for file in files):
            return [self.examine(path, partial(read_up_to, limit=limit), limit) for path in paths]
        found = iter(self._read_kernel_files([file for file in files if isinstance(file, str)], limit))
        return [file if isinstance(file, Unknown) else next(found) for file in files]

    def read(self, path: str, limit: int = MAX_FILE_BYTES) -> bytes | None:
        return self.read_all([path], limit)[0]

    def read_all(self, paths: Sequence[str], limit: int = MAX_FILE_BYTES) -> list[bytes | None]:
        return list(map(_known, self.contents(paths, limit)))

    def text(self, path: str, *, needed: bool = False) -> str | None:
        return self.texts([path], needed=[path] if needed else ())[0]

    def texts(self, paths: Sequence[str], *, needed: Container[str] = ()) -> list[str | None]:
        """Each file's text, or None. List as `needed` those for which unreadable must not pass for absent.

        In a strict root, a needed file that exists and cannot be read raises NoAnswerError, as if it blocked.
        """
        contents = self.contents(paths)
        for path, content in zip(paths, contents, strict=True):
            if isinstance(content, Unreadable) and path in needed and self.strict:
                raise NoAnswerError(os.path.join(self.path, path), content.why)
        return [text_of(_known(each)) for each in contents]

    def integer(self, path: str, base: int = 10) -> int | None:
        return parse_integer(self.text(path), base)

    def fields(self, path: str, separator: str, *, needed: bool = False) -> dict[str, str]:
        """A file of `key<separator>value` lines, split at the first separator."""
        return parse_fields(self.text(path, needed=needed), separator)

    def search(self, path: str, word: bytes) -> bool | None:
        """Whether a file too large to hold has `word` as one of its words. An empty file is unknown."""

        def reduce(file: BinaryIO) -> bytes:
            found = b""
            for block in _whole_lines(file):
                if word in block and word in block.split():
                    return word + b"\n"
                found = b"...\n"
            return found

        found = self.excerpt(path, reduce)
        return word in found if found else None

    def runs(self, command: str) -> bool | None:
        """Whether a process has this name, cut to the kernel's 15 characters. None without /proc."""
        if self.text("/proc/1/comm") is None:
            return None
        processes = replace(self, recording=None).at("/proc")  # keeps other processes out of a snapshot
        files = [f"{pid}/comm" for pid in processes.names(".", "[0-9]*") or ()]
        for file, name in zip(files, processes.texts(files), strict=True):
            if name == command[:15]:
                return self.text(f"/proc/{file}") is not None
        return False

    def _kernel_file(self, path: str) -> str | Unreadable | Unsupported | None:
        """The local path of a sysfs or procfs file, or why it cannot be found. None for any other file."""
        if self._needs_no_walk(path):
            return self._local((*self.cwd, path))
        try:
            local, found = self._find(path)
        except OSError as error:
            return from_errno(error.errno)
        return local if stat.S_ISREG(found.st_mode) and self._is_kernel_file(local) else None

    def _needs_no_walk(self, path: str) -> bool:
        """Whether the path is safe without resolving its links, as it is for most reads.

        sysfs has no device node and no link that leads out, and a process's `comm` is a plain file.
        """
        below = self.cwd[:1] == ("sys",) or (self.cwd == ("proc",) and path.endswith("/comm"))
        return self.live and below and not path.startswith("/") and ".." not in path and "\0" not in path

    def _is_kernel_file(self, local: str) -> bool:
        return local[len(self.directory.rstrip("/")) + 1 :].partition("/")[0] in _KERNEL_TREES

    def _read_kernel_files(
        self, files: list[str], limit: int, deadline: float = DEADLINE
    ) -> list[bytes | Unknown]:
        try:
            contents = read_files(files, limit, deadline)
        except NoAnswerError as error:
            if self.strict:
                raise NoAnswerError(safe_name(error.path.removeprefix(self.directory.rstrip("/")))) from None
            return [NotRead()] * len(files)
        return [from_errno(each) if isinstance(each, int) else each for each in contents]

    def _visit(self, path: str, *, follow: bool = True) -> str:
        if not self.recording and self._needs_no_walk(path):
            return self._local((*self.cwd, path))
        local = self._local(self._walk(path, follow=follow))
        if self.recording:
            self.recording.saw(self.directory, local)
        return local

    def _find(self, path: str, *, follow: bool = True) -> tuple[str, os.stat_result]:
        """The local path and its lstat. The last component is resolved only if it is a symlink."""
        direct = not self.recording and self._needs_no_walk(path)
        local = self._local((*self.cwd, path) if direct else self._walk(path, follow=False))
        found = os.lstat(local)
        if follow and stat.S_ISLNK(found.st_mode):
            local = self._local(self._walk(path))
            found = os.lstat(local)
        return local, found

    def _local(self, parts: tuple[str, ...] | list[str]) -> str:
        return f"{self.directory.rstrip('/')}/{real_name('/'.join(parts))}"

    def _walk(self, path: str, *, follow: bool = True) -> tuple[str, ...]:
        if "\0" in path:
            raise OSError(errno.EINVAL, "NUL in a path")
        # The common case: a plain name in this directory.
        if not follow and "/" not in path and path.strip("."):
            return (*self.cwd, path)
        done = [] if path.startswith("/") else list(self.cwd)
        ahead = _names(path)[::-1]
        links, top = 0, self.directory.rstrip("/")
        while ahead:
            name = ahead.pop()
            if name == "..":
                del done[-1:]
                continue
            done.append(name)
            if not ahead and not follow:
                break
            try:
                target = safe_name(os.readlink(local := f"{top}/{real_name('/'.join(done))}"))
            except OSError:
                continue
            if self.recording:
                self.recording.saw(self.directory, local)
            links += 1
            if links > MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            done = [] if target.startswith("/") else done[:-1]
            ahead += _names(target)[::-1]
        return tuple(done)


def _names(path: str) -> list[str]:
    return [name for name in path.split("/") if name not in ("", ".")]


def _known(content: bytes | Unknown) -> bytes | None:
    return content if isinstance(content, bytes) else None


def _stream(local: str, reduce: Callable[[BinaryIO], bytes]) -> bytes | Unknown:
    try:
        with open(local, "rb", buffering=0) as file:
            return reduce(file)
    except OSError as error:
        return from_errno(error.errno) if error.errno else Unreadable(str(error))


def text_of(data: bytes | None) -> str | None:
    return None if data is None else safe_text(data).strip()


def parse_integer(text: str | None, base: int = 10) -> int | None:
    try:
        return int(text or "", base)
    except ValueError:
        return None


def parse_fields(text: str | None, separator: str) -> dict[str, str]:
    lines = (line.partition(separator) for line in (text or "").splitlines())
    return {key.strip(): value.strip() for key, found, value in lines if found}


def read_up_to(file: BinaryIO, limit: int) -> bytes:
    data = bytearray()
    # In pieces: /proc/sys allocates the size that is asked for, and fails on a large one.
    while len(data) < limit and (piece := file.read(min(_PIECE_BYTES, limit - len(data)))):
        data += piece
    return bytes(data)


def _whole_lines(file: BinaryIO) -> Iterator[bytes]:
    rest = b""
    while piece := file.read(1 << 18):
        block, _, rest = (rest[-_PIECE_BYTES:] + piece).rpartition(b"\n")
        yield block
    if rest:
        yield rest


def _is_sysfs(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    try:
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    return any(line.split()[2] == number and " - sysfs " in line for line in mounts)
