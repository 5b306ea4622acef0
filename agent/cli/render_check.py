"""Draws the rows of `accelnode check`. Like every `render*` module, it also runs in the kubectl plugin."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import click

from agent.cli.render_layout import Json, say, table
from probes.evidence import Evidence

_RESULTS = {"fail": "failed", "pass": "passed", "unknown": "unknown", "skipped": "skipped"}


def tally(checks: Iterable[Json]) -> str:
    counts = Counter(check["result"] for check in checks)
    return (
        ", ".join(f"{counts[result]} {word}" for result, word in _RESULTS.items() if counts[result]) or "none"
    )


def draw(report: Json) -> None:
    if report["checks"]:
        table("SUBJECT CHECK RESULT DETAIL", map(_row, report["checks"]))
    draw_failures(report["checks"])
    # Many cards may be skipped for the same reason, so print each remedy once.
    for remedy in dict.fromkeys(
        c["remedy"] for c in report["checks"] if c["remedy"] and c["result"] != "fail"
    ):
        click.echo()
        say(remedy, "To check more: ")


def _row(check: Json) -> list[object]:
    reason = Evidence.parse(check["evidence"]).headline if check["result"] in ("skipped", "unknown") else ""
    return [
        check["subject"],
        check["name"],
        check["result"],
        "; ".join(filter(None, (check["measured"], reason))),
    ]


def draw_failures(checks: Iterable[Json], node: str = "") -> None:
    for check in (each for each in checks if each["result"] == "fail"):
        click.echo()
        say(f"{node} {check['name']}: {check['subject']}".lstrip())
        say(check["measured"], "  Measured: ")
        say(check["expected"], "  Expected: ")
        evidence = Evidence.parse(check["evidence"])
        for line in (evidence.headline, *evidence.quoted):
            if line and line != check["measured"]:
                say(line, "  > ")
        say(check["remedy"], "  Fix: ")
