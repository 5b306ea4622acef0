"""Writes, rotates and trims usage logs.

Paths are untrusted: anyone who may create a PodUsageMonitor chooses part of a path that root writes to.
"""

from __future__ import annotations

import heapq
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from agent.configuration.schema import MonitorsConfig

_NAME = re.compile(r"(?a)\w[-\w.]{0,62}")
_DEPTH = 4
_ROTATED = 2
_FILE_COST = 64 << 10  # bytes added to each file's size, so that a quota also limits the number of files
# Trimming has to list every log, so trim to well below the quota to make it rare.
_TRIM_TO = 0.9


class LogError(Exception):
    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def log_name(base: str, namespace: str, logdir: str, pod: str) -> PurePosixPath:
    """Returns a pod's log path relative to `base`, always inside its namespace's folder. Raises LogError."""
    path = PurePosixPath(logdir.strip())
    if path.is_absolute():
        if not path.is_relative_to(base):
            raise LogError("InvalidLogDir", f"logdir must be relative, or inside {base}")
        path = path.relative_to(base)
        path = path.relative_to(namespace) if path.is_relative_to(namespace) else path
    if len(path.parts) > _DEPTH or not all(
        _NAME.fullmatch(part) and ".jsonl" not in part for part in path.parts
    ):
        raise LogError(
            "InvalidLogDir", f"logdir may have {_DEPTH} levels of letters, digits, '-', '_' and '.'"
        )
    if not _NAME.fullmatch(namespace) or not re.fullmatch(r"[a-z0-9][-a-z0-9.]*", pod):
        raise LogError("InvalidName", "the namespace or the pod has a name that cannot be a file's")
    return PurePosixPath(namespace, path, f"{pod[:240]}.jsonl")


class UsageLogs:
    def __init__(self, base: Path, config: MonitorsConfig) -> None:
        self._base = base
        self._quota = int(config.namespace_quota_mebibytes * (1 << 20))
        self._file_limit = min(int(config.file_mebibytes * (1 << 20)), self._quota // 4)
        self._total_quota = int(config.total_quota_mebibytes * (1 << 20))
        self._free_share = config.min_free_percent / 100
        self._used: Counter[str] | None = None  # bytes by namespace; may be too high until the next recount
        self._total = 0  # the sum of `_used`

    def append(self, name: PurePosixPath, line: bytes) -> None:
        try:
            self._base.mkdir(parents=True, exist_ok=True)
            disk = os.statvfs(self._base)
            if disk.f_bavail < disk.f_blocks * self._free_share:
                raise LogError("DiskFull", "the disk is nearly full, so samples are dropped")
            with self._folder(name.parent) as folder:
                created = self._write(folder, name.name, line)
            self._keep_to_quota(name, len(line) + created * _FILE_COST)
        except OSError as error:
            raise LogError("WriteFailed", f"cannot write {name}: {error.strerror}") from None

    @contextmanager
    def _folder(self, path: PurePosixPath) -> Iterator[int]:
        """Creates and opens a folder without following symlinks, which a pod that mounts it could plant."""
        with ExitStack() as stack:
            folder = os.open(self._base, os.O_DIRECTORY)
            stack.callback(os.close, folder)
            for part in path.parts:
                with suppress(FileExistsError):
                    os.mkdir(part, 0o750, dir_fd=folder)
                folder = os.open(part, os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folder)
                stack.callback(os.close, folder)
            yield folder

    def _write(self, folder: int, name: str, line: bytes) -> bool:
        """Appends the line, rotating a full file first. Returns whether a new file was started."""
        with suppress(FileNotFoundError):
            if os.stat(name, dir_fd=folder, follow_symlinks=False).st_size + len(line) > self._file_limit:
                for age in range(_ROTATED, 0, -1):
                    with suppress(FileNotFoundError):
                        younger = f"{name}.{age - 1}" if age > 1 else name
                        os.replace(younger, f"{name}.{age}", src_dir_fd=folder, dst_dir_fd=folder)
        flags = os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
        with open(os.open(name, flags, 0o640, dir_fd=folder), "ab", buffering=0) as file:
            size = file.seek(0, os.SEEK_END)
            # A crash can leave half a line. End that line, so that it does not corrupt the new one.
            torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            file.write(b"\n" * torn + line)
        return size == 0

    def _keep_to_quota(self, written: PurePosixPath, cost: int) -> None:
        """A namespace over its quota loses its oldest logs. Over the total, the largest namespace does."""
        namespace = written.parts[0]
        if self._used is not None:
            self._used[namespace] += cost
            self._total += cost
            if self._used[namespace] <= self._quota and self._total <= self._total_quota:
                return
        files: dict[str, list[tuple[PurePosixPath, int]]] = defaultdict(list)
        used: Counter[str] = Counter()
        self._used = used
        for _, path, size in sorted(self._files(), reverse=True):
            used[path.parts[0]] += size
            if path != written:
                files[path.parts[0]].append((path, size))
        self._total = used.total()

        def delete_oldest(of: str) -> None:
            path, size = files[of].pop()
            self._delete(path)
            used[of] -= size
            self._total -= size

        over_quota = used[namespace] > self._quota
        while over_quota and used[namespace] > self._quota * _TRIM_TO and files[namespace]:
            delete_oldest(namespace)
        largest = [(-size, name) for name, size in used.items()]
        heapq.heapify(largest)
        over_total = self._total > self._total_quota
        while over_total and self._total > self._total_quota * _TRIM_TO and largest:
            _, name = heapq.heappop(largest)
            if files[name]:
                delete_oldest(name)
                heapq.heappush(largest, (-used[name], name))

    def _files(self) -> Iterator[tuple[int, PurePosixPath, int]]:
        for directory, below, names, folder in os.fwalk(self._base):
            place = PurePosixPath(directory).relative_to(self._base)
            if len(place.parts) > _DEPTH:  # anything deeper was not written by the agent
                below.clear()
            for name in (name for name in names if place.parts and ".jsonl" in name):
                with suppress(FileNotFoundError):
                    found = os.stat(name, dir_fd=folder, follow_symlinks=False)
                    yield found.st_mtime_ns, place / name, found.st_size + _FILE_COST

    def _delete(self, path: PurePosixPath) -> None:
        with self._folder(path.parent) as folder:
            os.unlink(path.name, dir_fd=folder)
        with suppress(OSError):  # stops at the first folder that is not empty
            for empty in list(path.parents)[:-2]:
                with self._folder(empty.parent) as folder:
                    os.rmdir(empty.name, dir_fd=folder)
