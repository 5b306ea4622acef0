"""Imports an installed package's modules for `config check`, in a process that they may end or hang.

Usage: try_package VENDOR. It prints a line for each failure, and last of all `done`.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator
from functools import partial

from probes.pci import PciAddress
from probes.vendors import packages
from probes.vendors.exporter import Exported
from probes.vendors.failure import PackageError
from probes.vendors.guards import GuardedSource, exporter_in, imported, reader_in
from probes.worker_output import take_stdout

_NEEDED = {"library": ("Library",), "tool": ("only", "parse"), "sysfs": ("add_readings",), "api": ("Api",)}


def _try_module(kind: str, module: str) -> None:
    for name in _NEEDED[kind]:
        if not callable(getattr(imported(module), name, None)):
            raise PackageError(f"{module} has no {name}")
    if kind == "tool":
        source = GuardedSource(module)
        _ = source.BANNER, source.QUERIES, source.only(0)


def _try_exporter(vendor: str, module: str) -> None:
    """Runs the exporter's functions on a card of which nothing is known yet."""
    exporter = exporter_in(vendor, module)
    exporter.labels(Exported(PciAddress(0, 1, 0, 0), 0, {}, "node", ("", "", "")))
    if exporter.fault_values:
        exporter.fault_values([])


def _attempts(vendor: str) -> Iterator[Callable[[], object]]:
    folder = packages().folders[vendor]
    if "reader.py" in folder.files:
        yield partial(reader_in, f"{folder.module}.reader")
    if "exporter.py" in folder.files:
        yield partial(_try_exporter, vendor, f"{folder.module}.exporter")
    yield from (partial(_try_module, kind, module) for kind, module in folder.sources.values())
    yield from (partial(_try_module, "api", module) for module in folder.apis.values())


def main(vendor: str) -> None:
    with take_stdout() as answers:
        for attempt in _attempts(vendor):
            try:
                attempt()
            except PackageError as error:
                print(error, file=answers)
        print("done", file=answers)
    os._exit(0)  # the package may have started a thread


if __name__ == "__main__":
    main(*sys.argv[1:])
