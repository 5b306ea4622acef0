"""`kubectl accelnode nodes` and `outliers`. They need only `list` on nodes."""

from __future__ import annotations

import textwrap
from collections import Counter
from functools import cache, partial

import click
import msgspec

from agent.cli import render
from agent.cli.kubectl import client
from agent.cli.kubectl.options import connection_options, output_option, selector_option
from agent.cli.render_layout import Json
from agent.fleet.outliers import Outlier, find_outliers


@click.command()
@selector_option
@output_option
@connection_options
def nodes(selector: str, output: str) -> int:
    """List the fleet, unhealthy nodes first, each with its reason."""
    found = sorted(client.current().nodes(selector), key=lambda node: (node.urgency, node.name))
    report = {"nodes": [node.to_json() for node in found]}
    if output == "yaml" and found:
        click.echo("".join(["nodes:\n", *map(_as_yaml_item, report["nodes"])]), nl=False)
    else:
        render.emit(report, output, partial(_draw_nodes, wide=output == "wide"))
    return 0


def _as_yaml_item(node: Json) -> str:
    """One node as a YAML list item.

    Dumping YAML is slower than listing the Nodes, and most differ only in name, so the rest is cached.
    """
    rest = {key: value for key, value in node.items() if key != "name"}
    return f"- {render.to_yaml({'name': node['name']})}{_indented_yaml(msgspec.json.encode(rest))}"


@cache
def _indented_yaml(encoded: bytes) -> str:
    return textwrap.indent(render.to_yaml(msgspec.json.decode(encoded)), "  ")


def _draw_nodes(report: Json, *, wide: bool) -> None:
    if not report["nodes"]:
        return render.say("No Node was found.", err=True)
    more = "GROUP DRIVERS GPUDIRECT CORDONED KERNEL AGENT" * wide
    render.table(f"NODE HEALTH CARDS {more} REASON", (_node_row(node, wide=wide) for node in report["nodes"]))
    tally = Counter(node["health"] or "unknown" for node in report["nodes"])
    return render.say(", ".join(f"{count} {health}" for health, count in tally.items()) + ".", err=True)


def _node_row(node: Json, *, wide: bool) -> list[object]:
    summary = node["summary"] or {}
    drivers = (f"{each['name']} {each['driver']}" for each in summary.get("vendors", ()) if "driver" in each)
    route = ", ".join(filter(None, (node["gpudirect"], node["gpudirectBasis"])))
    more = node["nodeGroup"], ", ".join(drivers), route, "cordoned" * node["cordoned"]
    return [
        node["name"],
        node["health"] or "unknown",
        ", ".join(f"{count} x {model}" for model, count in node["models"].items()),
        *((*more, summary.get("kernel"), summary.get("agent")) if wide else ()),
        node["reason"],
    ]


@click.command()
@selector_option
@output_option
@connection_options
def outliers(selector: str, output: str) -> int:
    """Name the nodes that differ from their peers, and how.

    Peers have the same models of accelerator and the same instance type.
    """
    fleet = client.current().nodes(selector)
    found = find_outliers(fleet)
    report = {
        "outliers": msgspec.to_builtins(found),
        "compared": sum(bool(node.summary and node.models) for node in fleet),
        "notCompared": [{"name": n.name, "why": n.unread} for n in fleet if n.has_agent and n.unread],
    }
    render.emit(report, output, partial(_draw_outliers, found, wide=output == "wide"))
    return 0


def _draw_outliers(found: list[Outlier], report: Json, *, wide: bool) -> None:
    rows = [[each.name, *[each.kind] * wide, difference] for each in found for difference in each.differences]
    rows += [[each["name"], *[None] * wide, f"not compared: {each['why']}"] for each in report["notCompared"]]
    if rows:
        render.table(f"NODE {'KIND' * wide} DIFFERENCE", rows)
    verb = "differs" if len(found) < 2 else "differ"
    render.say(f"Of {report['compared']} with cards, {len(found) or 'none'} {verb}.", err=True)
