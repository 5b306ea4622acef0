"""Draws `accelnode top`: one table, or a frame of the live view."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from agent.cli.render import tally
from agent.cli.render_layout import Json, grid, prose, say, table

if TYPE_CHECKING:
    from rich.console import RenderableType

_HEADERS = "ADDRESS MODEL HEALTH UTIL MEMORY TEMP POWER PODS"


def draw(report: Json) -> None:
    table(_HEADERS, _rows(report))
    if verdict := _verdict(report):
        say(verdict, err=True)


def view(report: Json, caption: str = "") -> RenderableType:
    """The table, and below it the count of errors and warnings, if there are any, and `caption`."""
    from rich.console import Group

    notes = filter(None, (_verdict(report), caption))
    return Group(grid(_HEADERS, _rows(report)), *map(prose, notes))


def active_faults(device: Json) -> list[str]:
    return [fault["code"] for fault in device.get("faults", ()) if fault["active"]]


def _health(device: Json) -> str:
    codes = [*device.get("findings", ()), *(active_faults(device) if device["healthy"] is False else ())]
    if device["reason"] == "switch-fault" or (device["state"] != "ready" and not codes):
        codes = [device["reason"], *codes]
    if codes:
        return ",".join(dict.fromkeys(codes))
    return "ok" if device["healthy"] else "unknown"


def _verdict(report: Json) -> str:
    alarming = any(finding["severity"] != "info" for finding in report.get("findings", ()))
    return f"{tally(report['findings'])}: run `accelnode doctor`." if alarming else ""


def _shown(readings: Json, template: str, *names: str, scale: float = 1) -> str | None:
    known = readings.keys() >= set(names)
    return template.format(*(readings[name] * scale for name in names)) if known else None


def _rows(report: Json) -> Iterator[list[object]]:
    for device in report["devices"]:
        shown = partial(_shown, device["readings"])
        yield [
            *(device["address"], device["model"] or device["vendor"], _health(device)),
            shown("{:.0f}%", "utilization", scale=100),
            shown("{:.1f}/{:.0f}G", "memoryUsed", "memoryTotal", scale=2**-30),
            shown("{:.0f}C", "temperature"),
            shown("{:.0f}W", "power"),
            " ".join(dict.fromkeys(f"{owner['namespace']}/{owner['pod']}" for owner in device["pods"])),
        ]
    for card in report["missing"]:
        yield [card["address"], card["vendor"], "missing", *[None] * 5]
