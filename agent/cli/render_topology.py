"""`accelnode topo` for people: a matrix and a tree, in 100 columns."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby

import click

from agent.cli.render import printable
from agent.report import Json

_WIDTH = 100
_LEGEND = """\
* its pair   PIX one switch   PXB several switches   PHB one root complex
NODE one NUMA node   SYS across NUMA nodes, or not known to be nearer"""


def draw(report: Json) -> None:
    if not report["devices"]:
        click.echo("No accelerator or NIC was found.")
        return
    names = {device["address"]: device["name"] for device in report["devices"]}
    pairs = {pair["accelerator"]: pair for pair in report["pairs"]}
    click.echo(
        "\n".join([*_matrix(report, names, pairs), _LEGEND, "", *_roots(report["devices"], names, pairs)])
    )
    if report["hidden"]:
        click.echo(
            "\nNo switch shows above the accelerators, as in a VM that hides them. The pairs are a guess."
        )
        click.echo("Give the cloud's NCCL topology file as --topology-file.")


def _matrix(report: Json, names: Mapping[str, str], pairs: Mapping[str, Json]) -> Iterator[str]:
    def cell(row: str, column: str) -> str:
        paired = row in pairs and pairs[row]["nic"] == column
        return "-" if row == column else str(report["distances"][row][column]) + "*" * paired

    label = max(map(len, names.values())) + 1
    widths = {
        column: 1 + max(len(name), *(len(cell(row, column)) for row in names))
        for column, name in names.items()
    }
    rows, groups = list(names), [list(names)]
    accelerators = [device["address"] for device in report["devices"] if device["role"] == "accelerator"]
    if accelerators and label + sum(widths.values()) > _WIDTH:  # few care how far one NIC is from another
        rows, groups = accelerators, [accelerators, list(names)[len(accelerators) :]]
    fitting = (_WIDTH - label) // max(widths.values())
    for group in groups:
        step = len(group) if label + sum(widths[column] for column in group) <= _WIDTH else fitting
        for block in (group[start : start + step] for start in range(0, len(group), step or 1)):
            yield " " * label + "".join(f" {names[column]:{widths[column] - 1}}" for column in block).rstrip()
            for row in rows:
                cells = (f" {cell(row, column):{widths[column] - 1}}" for column in block)
                yield f"{names[row]:{label}}{''.join(cells)}".rstrip()
            yield ""


def _roots(devices: list[Json], names: Mapping[str, str], pairs: Mapping[str, Json]) -> Iterator[str]:
    def describe(device: Json) -> str:
        pair = pairs.get(device["address"])
        ending = f"-> {names[pair['nic']]} {pair['distance']}" if pair else ",".join(device["rdmaDevices"])
        words = device["name"], device["address"], (device["model"] or "")[:28], device["link"], ending
        return printable("  ".join(filter(None, words)))

    def branches(below: list[Json], depth: int, indent: str) -> Iterator[str]:
        # A switch with one card below it tells nothing of who is near whom.
        def switch(device: Json) -> str:
            return "".join(device["switches"][depth : depth + 1]) or str(device["address"])

        groups = [(name, list(group)) for name, group in groupby(sorted(below, key=switch), switch)]
        for index, (name, group) in enumerate(groups, 1):
            twig, trunk = ("└─ ", "   ") if index == len(groups) else ("├─ ", "│  ")
            if len(group) == 1:
                yield indent + twig + describe(group[0])
            else:
                yield f"{indent}{twig}switch {name}"
                yield from branches(group, depth + 1, indent + trunk)

    for root, group in groupby(sorted(devices, key=lambda d: str(d["root"])), lambda d: str(d["root"])):
        below = list(group)
        yield root + ("" if below[0]["numaNode"] is None else f"  NUMA node {below[0]['numaNode']}")
        yield from branches(below, 0, "")
