"""The processes of our PID namespace, and what they use."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    command: str
    threads: int
    descriptors: int
    kibibytes: int  # of its own: resident or swapped, and not backed by a file


def others():
    """Every process except this one, which is PID 1 and so inherits every orphan."""
    found = []
    for directory in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has ended
            status = dict(line.split(":", 1) for line in (directory / "status").read_text().splitlines())
            process = Process(
                pid=int(directory.name),
                parent=int(status["PPid"]),
                command=os.fsdecode((directory / "cmdline").read_bytes()).replace("\0", " ").strip(),
                threads=int(status["Threads"]),
                descriptors=len(os.listdir(directory / "fd")),
                kibibytes=sum(int(status.get(key, "0").split()[0]) for key in ("RssAnon", "VmSwap")),
            )
            found.append(process)
    return sorted((each for each in found if each.pid != os.getpid()), key=lambda each: each.pid)


def dump():
    """Each process's memory map and where its threads wait in the kernel, as text."""
    lines = []
    for each in others():
        directory = Path("/proc", str(each.pid))
        lines.append(str(each))
        with suppress(OSError):  # it has ended
            for task in directory.glob("task/*"):
                lines.append(f"thread {task.name} waits in {(task / 'wchan').read_text()}")
            lines.append((directory / "smaps").read_text())
    return "\n".join(lines)


def orphans(agent):
    """What earlier agents have left running. Those that have ended are reaped."""
    inherited = (each for each in others() if each.parent == os.getpid() and each.pid != agent)
    return [each for each in inherited if os.waitpid(each.pid, os.WNOHANG) == (0, 0)]
