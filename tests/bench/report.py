"""Results, as the Markdown tables of docs/performance.md."""

import os
import platform
import re
import sys
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Result:
    what: str
    figure: str
    comparison: str
    ratio: float | None
    target: str
    met: bool


def against(what, seconds, name, other, limit):
    """A time whose target is a multiple of another time."""
    ratio = seconds / other
    return Result(what, ms(seconds), f"{name}: {ms(other)}", ratio, f"at most {limit:g} x", ratio <= limit)


def ms(seconds):
    return f"{seconds * 1e3:.{2 if seconds < 0.002 else 1 if seconds < 0.1 else 0}f} ms"


def progress(text):
    print(f"bench: {text}", file=sys.stderr)


def describe_machine():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"Python {platform.python_version()}, load {os.getloadavg()[0]:.1f} at the start"
    )


def print_table(header, rows):
    print(f"\n| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for row in rows:
        print(f"| {' | '.join(map(str, row))} |")


def print_results(results):
    print_table(
        ("What", "Figure", "In the same run", "Ratio", "Target", "Result"),
        (
            (
                *(each.what, each.figure, each.comparison),
                "" if each.ratio is None else f"{each.ratio:.2f}",
                each.target,
                "met" if each.met else "MISSED",
            )
            for each in results
        ),
    )
