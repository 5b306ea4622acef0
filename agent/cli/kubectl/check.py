"""`kubectl accelnode check`: `accelnode check` in the agents of several nodes, a few at a time."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor, as_completed

import click

from agent.cli import render, render_check
from agent.cli.kubectl import client
from agent.cli.kubectl.agents import Agent
from agent.cli.kubectl.client import Kubectl, PluginError
from agent.cli.kubectl.options import check_name, connection_options, output_option, selector_option
from agent.cli.render_layout import Json

_TEXTS = "name", "subject", "result", "evidence", "remedy"


@click.command()
@click.argument("names", nargs=-1, type=check_name, metavar="[NODE]...")
@selector_option
@click.option("--all", "everything", is_flag=True, help="Every node that has cards.")
@click.option("--passive", is_flag=True, help="Open no device.")
@click.option("--parallel", type=click.IntRange(1, 64), default=3, show_default=True, help="Nodes at a time.")
@output_option
@connection_options
def check(
    names: tuple[str, ...], selector: str, everything: bool, passive: bool, parallel: int, output: str
) -> int:
    """Test the idle cards of some nodes. Exits 1 unless every node passes.

    A card is kept from pods while it is tested.
    """
    if [bool(names), bool(selector), everything].count(True) != 1:
        raise click.UsageError("name the nodes, or give either --selector or --all")
    kubectl = client.current()
    nodes = list(dict.fromkeys(names)) or [
        node.name for node in kubectl.nodes(selector) if node.models or (selector and not node.summary)
    ]
    if not nodes:
        raise PluginError("no Node with cards was found")
    pool, reports = ThreadPoolExecutor(parallel), []
    try:
        for done in as_completed([pool.submit(_check, kubectl, node, passive=passive) for node in nodes]):
            reports.append(report := done.result())
            render.say(f"[{len(reports)}/{len(nodes)}] {report['name']}: {report['result']}", err=True)
    finally:
        pool.shutdown(cancel_futures=True)  # after Ctrl-C, start no more nodes
    reports.sort(key=lambda each: (each["result"] == "pass", each["name"]))
    render.emit({"nodes": reports}, output, _draw)
    return int(any(each["result"] != "pass" for each in reports))


def _check(kubectl: Kubectl, node: str, *, passive: bool) -> Json:
    try:
        agent = Agent.find(kubectl, node)
        status, report = agent.report("check", "--quiet", *["--passive"] * passive)
        with agent.drawing():
            checks = [{**each, **{key: str(each[key]) for key in _TEXTS}} for each in report["checks"]]
            checks = [{"measured": None, "expected": None, **each} for each in checks]
    except PluginError as error:
        return {"name": node, "result": "unknown", "reason": str(error), "checks": []}
    # A measured rate is "unknown" only for lack of anything to compare it with, so it raises no doubt.
    doubts = [each for each in checks if each["result"] == "unknown" and each["measured"] is None]
    result, reason = "pass", None
    if any(each["result"] == "fail" for each in checks):
        result = "fail"
    elif status or doubts:
        result = "unknown"
        reason = "{name}: {evidence}".format_map(doubts[0]) if doubts else "no card could be tested"
    return {"name": node, "result": result, "reason": reason, "checks": checks}


def _draw(report: Json) -> None:
    nodes = report["nodes"]
    rows = (
        (each["name"], each["result"], render_check.tally(each["checks"]), each["reason"]) for each in nodes
    )
    render.table("NODE RESULT CHECKS REASON", rows)
    for each in nodes:
        render_check.draw_failures(each["checks"], each["name"])
