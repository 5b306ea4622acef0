"""Samples taken through real workers, from the stand-ins for the vendors' libraries."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from agent.telemetry.sampler import Sampler
from probes.root import HostRoot
from probes.versions import Library

SOURCES = Path(__file__).parent / "libraries"
LIVE = HostRoot("/", live=True)


def build_library(directory, source, soname, *defines):
    if not shutil.which("cc"):
        pytest.skip("the stand-in libraries need a C compiler")
    options = "-shared", "-fPIC", "-w", f"-Wl,-soname,{soname}", f'-DTROUBLE="{directory}/trouble"', *defines
    subprocess.run(["cc", *options, "-o", directory / soname, SOURCES / source], check=True)
    return Library("/", str(directory / soname))


def set_trouble(library, words):
    """Replaces the trouble file atomically, since a hanging call keeps rereading it."""
    new = Path(library.path).with_name("next-trouble")
    new.write_text(words)
    new.replace(new.with_name("trouble"))


def sample(vendor, *troubles, root=LIVE, deadline=60):
    """One sample for each trouble, from one sampler."""

    async def take():
        sampler, samples = Sampler(root), []
        for trouble in troubles or [None]:
            if trouble is not None:
                set_trouble(vendor.library, trouble)
            samples.append(await sampler.sample(vendor, deadline))
        await sampler.close()
        return samples if troubles else samples[0]

    return asyncio.run(take())


def workers(library):
    def command(process):
        try:
            return os.fsdecode((process / "cmdline").read_bytes())
        except OSError:
            return ""

    return [process.name for process in Path("/proc").glob("[0-9]*") if library.path in command(process)]
