"""`kubectl accelnode rollout`. It only annotates Nodes and watches: the agents coordinate through Leases."""

from __future__ import annotations

import secrets
import time

import click
import msgspec

from agent.cli import render
from agent.cli.kubectl import client
from agent.cli.kubectl.client import PluginError
from agent.cli.kubectl.options import check_name, connection_options, output_option, selector_option
from agent.cli.kubectl.rollout_progress import Rollout, conclude, draw_stop, follow
from agent.fleet.keys import RELOAD
from agent.fleet.nodes import Node
from agent.fleet.rollout import NOT_BEGUN, UNFINISHED, objection


@click.group()
@connection_options
def rollout() -> None:
    """Reload a driver across the fleet, a few nodes at a time."""


@rollout.command()
@click.argument("vendor", type=check_name, metavar="VENDOR")
@click.argument("names", nargs=-1, type=check_name, metavar="[NODE]...")
@click.option("--version", help="Skip the nodes that run it, and call the rest off if one ends with another.")
@click.option("--wait/--no-wait", default=True, help="Follow it to its end. Ctrl-C only stops watching.")
@click.option("--dry-run", is_flag=True, help="List the nodes, and change nothing.")
@selector_option
@output_option
@connection_options
def start(
    vendor: str,
    names: tuple[str, ...],
    version: str | None,
    wait: bool,
    dry_run: bool,
    selector: str,
    output: str,
) -> int:
    """Have each node evict the driver's users, run its installCommand if it has one, and reload.

    Nodes that are waiting or reloading are skipped. Running it again retries the nodes that failed, and
    without --version it also reloads those that are done.
    """
    job = Rollout(client.current(), vendor, selector, names)
    nodes = job.nodes()
    if lacking := set(names) - {node.name for node in nodes}:
        raise PluginError(f"no Node with {vendor} cards is named {', '.join(sorted(lacking))}")
    if not nodes:
        raise PluginError(f"no Node{' that matches' * bool(selector)} has {vendor} cards")
    standing = job.standing(nodes)
    states: dict[str, str] = {each.name: each.state for each in standing.nodes}
    states |= {stop.node: "failed" for stop in standing.stops if states.get(stop.node) not in UNFINISHED}
    chosen = [node for node in nodes if _is_due(node, vendor, states.get(node.name), version)]
    installing = sum(
        bool(known and known.installs) for n in chosen if (known := n.summary and n.summary.vendor(vendor))
    )
    verb = "Would ask" if dry_run else "Asking"
    share = f"{len(chosen)} of {len(nodes)} node{'s' * (len(nodes) != 1)}"
    render.say(f"{verb} {share} to reload {vendor}; {installing} with an installCommand.", err=True)
    if dry_run:
        report = {"nodes": [{"name": node.name, "driver": node.driver(vendor)} for node in chosen]}
        rows = [list(each.values()) for each in report["nodes"]]
        render.emit(report, output, lambda _: render.table("NODE DRIVER", rows) if rows else None)
        return 0
    token = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(2)}"
    job.annotate([node.name for node in chosen], token)
    return follow(job, output, version) if wait else conclude(job.standing(job.nodes()), output)


def _is_due(node: Node, vendor: str, state: str | None, version: str | None) -> bool:
    if why := objection(node):
        render.warn(f"{node.name} is left out: {why}")
        return False
    if state in UNFINISHED:
        return False
    return state == "failed" or version is None or node.driver(vendor) != version


@rollout.command()
@click.argument("vendor", required=False, type=check_name, metavar="[VENDOR]")
@click.option("-w", "--watch", is_flag=True, help="Follow it to its end.")
@selector_option
@output_option
@connection_options
def status(vendor: str | None, watch: bool, selector: str, output: str) -> int:
    """Show a rollout's progress and which node stopped it. Exits 1 if one failed, refused or stopped it."""
    job = Rollout(client.current(), vendor, selector)
    return follow(job, output, None) if watch else conclude(job.standing(job.nodes()), output)


@rollout.command()
@click.argument("vendor", type=check_name, metavar="VENDOR")
@selector_option
@output_option
@connection_options
def cancel(vendor: str, selector: str, output: str) -> int:
    """Cancel the reload on nodes that are still waiting. A node that has begun finishes its reload."""
    job = Rollout(client.current(), vendor, selector)
    nodes = job.nodes()
    standing = job.standing(nodes)
    job.annotate([node.name for node in nodes if RELOAD + vendor in node.annotations], None)
    called_off, running = standing.names(*NOT_BEGUN), standing.names("running")

    def draw(_: object) -> None:
        render.say(f"Called off {len(called_off)} of {len(standing.nodes)} nodes.")
        for name in running:
            render.say(f"{name} has begun, and goes on to its end.")
        for stop in standing.stops:
            draw_stop(stop, "It would stop the next rollout too.")

    report = {"calledOff": called_off, "running": running, "stoppedBy": msgspec.to_builtins(standing.stops)}
    render.emit(report, output, draw)
    return 0
