"""Load one module with the host's own modprobe, which knows how the host compresses and signs them."""

from __future__ import annotations

import asyncio
import os
from contextlib import closing
from functools import partial

from msgspec import Struct

from modules.command import Completed, find_program, run
from probes.kernel import read_kernel
from probes.kernel_log import BLOCK_RECORDS, KernelLog
from probes.root import HostRoot
from probes.slow_reads import start_thread


class Load(Struct, frozen=True):
    """A decision to load, with what is needed to explain its failure."""

    vendor: str
    module: str
    root: str = "/"
    parameters: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()
    log_tags: tuple[str, ...] = ()
    peermem: bool = False
    peer_api: bool | None = None
    dmabuf: bool = False
    circumstances: str = ""  # a digest of the load's inputs; a HOPELESS failure is retried when it changes
    other_names: tuple[str, ...] = ()  # other names that the module may have in the kernel
    after_upgrade: bool = False  # the loaded driver is older than the files, and may lack their symbols
    distribution: str | None = None


class Attempt(Struct, frozen=True):
    load: Load
    modprobe: Completed
    loaded: bool
    kernel_lines: tuple[str, ...] | None = ()
    locked_down: bool = False
    privileged: bool = True


async def attempt_load(host: HostRoot, load: Load, deadline: float) -> Attempt:
    root = host.nested(load.root)
    modprobe = find_program(root, "modprobe")
    if modprobe is None:
        return Attempt(load, Completed(None, f"the host has no modprobe under {load.root}"), loaded=False)
    with closing(KernelLog(host, skip_old=True)) as log:
        completed = await run(root, [modprobe, "-b", "--", load.module, *load.parameters], deadline)
        lines = await _new_lines(log) if log.readable else None
    # The exit status is no proof: `-b` and `install` rules exit 0 without loading anything.
    kernel = await asyncio.wrap_future(start_thread(partial(read_kernel, host)))
    entries = map((kernel.modules or {}).get, (load.module, *load.other_names))
    return Attempt(
        load=load,
        modprobe=completed,
        loaded=any(entry and entry.live for entry in entries),
        kernel_lines=lines,
        locked_down=kernel.lockdown is not None,
        privileged=os.geteuid() == 0,
    )


async def _new_lines(log: KernelLog) -> tuple[str, ...]:
    lines = []
    for record in log.new_records():
        lines.append(record.text)
        if len(lines) % BLOCK_RECORDS == 0:  # yield: after a flood, the whole ring buffer is unread
            await asyncio.sleep(0)
    return tuple(lines)
