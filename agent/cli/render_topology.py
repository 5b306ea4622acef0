"""Draws `accelnode topo`: a distance matrix and a PCIe tree."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import groupby

import click

from agent.cli.render_layout import Json, fill, printable, say, terminal_width

_PIPED_MATRIX_WIDTH = 100
_LEGEND = (
    ("* its pair", "PIX one switch", "PXB several switches", "PHB one root complex"),
    ("NODE one NUMA node", "SYS across NUMA nodes, or not known to be nearer"),
)


def draw(report: Json) -> None:
    if not report["devices"]:
        say("No accelerator or NIC was found.")
        return
    names = {device["address"]: device["name"] for device in report["devices"]}
    pairs = {pair["accelerator"]: pair for pair in report["pairs"]}
    width = terminal_width()
    lines = [
        *_matrix(report, names, pairs, width or _PIPED_MATRIX_WIDTH),
        *(line for entries in _LEGEND for line in fill(entries, width, "", "", gap="   ")),
        "",
        *_roots(report["devices"], names, pairs, width),
    ]
    click.echo("\n".join(map(printable, lines)))
    if report["hidden"]:
        click.echo()
        _explain_hidden([device for device in report["devices"] if device["role"] == "accelerator"])


def _explain_hidden(accelerators: list[Json]) -> None:
    alone = [device["address"] for device in accelerators if not device["switches"]]
    if len(alone) == len(accelerators):
        say("No switch shows above the accelerators, as in a VM that hides them. The pairs are a guess.")
        say("Give the cloud's NCCL topology file as --topology-file.")
    else:
        guess = "its pair is" if len(alone) == 1 else "their pairs are"
        say(f"No switch shows above {', '.join(alone)}. If a VM hides switches, {guess} a guess.")
        say("In that case, give the cloud's NCCL topology file as --topology-file.")


def _matrix(report: Json, names: Mapping[str, str], pairs: Mapping[str, Json], width: int) -> Iterator[str]:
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
    if accelerators and label + sum(widths.values()) > width:  # too wide: drop the NICs' rows
        rows, groups = accelerators, [accelerators, list(names)[len(accelerators) :]]
    fitting = max(1, (width - label) // max(widths.values()))
    for group in groups:
        step = len(group) if label + sum(widths[column] for column in group) <= width else fitting
        for block in (group[start : start + step] for start in range(0, len(group), step or 1)):
            yield " " * label + "".join(f" {names[column]:{widths[column] - 1}}" for column in block).rstrip()
            for row in rows:
                cells = (f" {cell(row, column):{widths[column] - 1}}" for column in block)
                yield f"{names[row]:{label}}{''.join(cells)}".rstrip()
            yield ""


def _roots(
    devices: list[Json], names: Mapping[str, str], pairs: Mapping[str, Json], width: int | None
) -> Iterator[str]:
    def describe(device: Json) -> Iterator[str]:
        pair = pairs.get(device["address"])
        ending = f"-> {names[pair['nic']]} {pair['distance']}" if pair else ",".join(device["rdmaDevices"])
        return filter(None, (device["name"], device["address"], device["model"], device["link"], ending))

    def branches(below: list[Json], depth: int, indent: str) -> Iterator[str]:
        # A switch with only one card below it says nothing about distances, so it is not drawn.
        def switch(device: Json) -> str:
            return "".join(device["switches"][depth : depth + 1]) or str(device["address"])

        groups = [(name, list(group)) for name, group in groupby(sorted(below, key=switch), switch)]
        for index, (name, group) in enumerate(groups, 1):
            twig, trunk = ("└─ ", "   ") if index == len(groups) else ("├─ ", "│  ")
            if len(group) == 1:
                hanging = indent + trunk + " " * (len(group[0]["name"]) + 2)
                yield from fill(describe(group[0]), width, indent + twig, hanging, gap="  ")
            else:
                yield f"{indent}{twig}switch {name}"
                yield from branches(group, depth + 1, indent + trunk)

    for root, group in groupby(sorted(devices, key=lambda d: str(d["root"])), lambda d: str(d["root"])):
        below = list(group)
        yield root + ("" if below[0]["numaNode"] is None else f"  NUMA node {below[0]['numaNode']}")
        yield from branches(below, 0, "")
