"""`kubectl accelnode rollout`. It only asks and watches: the agents take their turns by themselves."""

from __future__ import annotations

import math
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timezone
from functools import partial
from typing import Any

import click
import msgspec
from msgspec import Struct

from agent.cli import render
from agent.cli.kubectl import client
from agent.cli.kubectl.client import Kubectl, PluginError, Query, last_line
from agent.cli.kubectl.options import check_name, connection_options, output_option, selector_option
from agent.fleet.keys import DOMAIN, LEASE_LABEL, RELOAD
from agent.fleet.leases import Lease
from agent.fleet.nodes import Node
from agent.fleet.rollout import UNFINISHED, Progress, Stop, objection, progress_of, stops

_POLL = 2.0
_POLL_SHARE = 0.2  # of the time, so that a large fleet is listed less often
_AGENT_PATIENCE = 60.0
_NAMES_PER_COMMAND = 10  # past this burst, one kubectl keeps to five requests a second
_COMMANDS_AT_ONCE = 4
_DEFAULT_LEASES = "accelnode"  # for agents of the first release, which do not say


class Standing(Struct, frozen=True):
    nodes: Sequence[Progress]
    stops: Sequence[Stop]

    def count(self, *states: str) -> int:
        return sum(each.state in states for each in self.nodes)

    @property
    def tally(self) -> str:
        counts = Counter(each.state for each in self.nodes)
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    @property
    def status(self) -> int:
        return int(bool(self.stops or self.count("failed", "refused")))


class Rollout(Struct):
    kubectl: Kubectl
    vendor: str | None
    selector: str
    names: Sequence[str] = ()
    warned: bool = False
    asked_at: float = -math.inf

    def nodes(self, *, quiet: bool = False) -> list[Node]:
        terms = self.selector, self.vendor and f"{DOMAIN}{self.vendor}.present=true"
        found = self.kubectl.nodes(",".join(filter(None, terms)), quiet=quiet)
        return [node for node in found if node.name in self.names or not self.names]

    def standing(self, nodes: Sequence[Node]) -> Standing:
        progress = progress_of(nodes, self.vendor)
        held = self._leases(nodes) if nodes else []
        just_asked = time.monotonic() - self.asked_at < _AGENT_PATIENCE
        return Standing(
            progress, list(stops(progress, held, datetime.now(timezone.utc), just_asked=just_asked))
        )

    def annotate(self, names: Sequence[str], token: str | None) -> None:
        """None removes the request."""
        change = f"{RELOAD}{self.vendor}{'-' if token is None else f'={token}'}"

        def send(start: int) -> None:
            some = names[start : start + _NAMES_PER_COMMAND]
            done = self.kubectl.run("annotate", "--overwrite", "nodes", *some, change, quiet=True)
            if done.returncode:
                raise PluginError(f"not every Node could be annotated: {last_line(done.stderr)}")

        with ThreadPoolExecutor(_COMMANDS_AT_ONCE) as pool:
            list(pool.map(send, range(0, len(names), _NAMES_PER_COMMAND)))
        self.asked_at = time.monotonic()

    def _leases(self, nodes: Sequence[Node]) -> list[Lease] | None:
        """None if they cannot be read."""
        usual = self.kubectl.namespace or _DEFAULT_LEASES
        said = {node.summary.lease_namespace if node.summary else usual for node in nodes if node.has_agent}
        items = partial(self.kubectl.items, "leases", dict[str, Any], Query(LEASE_LABEL), quiet=True)
        try:
            return [lease for namespace in sorted(filter(None, said)) for lease in items(namespace)]
        except PluginError as error:
            if not self.warned:
                render.warn(f"a node that has fallen silent cannot be told, as {error}")
            self.warned = True
            return None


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

    Nodes that are under way are left to it, so the same command also retries one that has failed.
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
    render.say(
        f"{verb} {len(chosen)} of {len(nodes)} nodes to reload {vendor}; {installing} install first.",
        err=True,
    )
    if dry_run:
        report = {"nodes": [{"name": node.name, "driver": node.driver(vendor)} for node in chosen]}
        rows = [list(each.values()) for each in report["nodes"]]
        render.emit(report, output, lambda _: render.table("NODE DRIVER", rows) if rows else None)
        return 0
    token = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{secrets.token_hex(2)}"
    job.annotate([node.name for node in chosen], token)
    return _follow(job, output, version) if wait else _conclude(job.standing(job.nodes()), output)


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
    """Say how far it is, and which node has stopped it. Exits 1 if one has failed, refused or stopped it."""
    job = Rollout(client.current(), vendor, selector)
    return _follow(job, output, None) if watch else _conclude(job.standing(job.nodes()), output)


@rollout.command()
@click.argument("vendor", type=check_name, metavar="VENDOR")
@selector_option
@output_option
@connection_options
def cancel(vendor: str, selector: str, output: str) -> int:
    """Call off the nodes that are still waiting. One that has begun goes on to its end."""
    job = Rollout(client.current(), vendor, selector)
    nodes = job.nodes()
    standing = job.standing(nodes)
    job.annotate([node.name for node in nodes if RELOAD + vendor in node.annotations], None)
    called_off = [each.name for each in standing.nodes if each.state in ("asked", "waiting")]
    running = [each.name for each in standing.nodes if each.state == "running"]

    def draw(_: object) -> None:
        render.say(f"Called off {len(called_off)} of {len(standing.nodes)} nodes.")
        for name in running:
            render.say(f"{name} has begun, and goes on to its end.")
        for stop in standing.stops:
            _draw_stop(stop, "It would stop the next rollout too.")

    report = {"calledOff": called_off, "running": running, "stoppedBy": msgspec.to_builtins(standing.stops)}
    render.emit(report, output, draw)
    return 0


def _follow(job: Rollout, output: str, version: str | None) -> int:
    standing, told = job.standing(job.nodes()), dict[str, Progress]()
    earlier = {each.name for each in standing.nodes if each.state == "done"}
    answered_at = time.monotonic()
    while True:
        for each in standing.nodes:
            if (
                each != told.get(each.name)
                and each.state not in ("asked", "waiting")
                and each.name not in earlier
            ):
                done = f"{standing.count('done')}/{len(standing.nodes)}"
                state = "" if each.state == "running" else f"{each.state}: "
                render.say(
                    f"{each.name}: {state}{each.detail}", f"{time.strftime('%H:%M:%S')} {done} ", err=True
                )
            told[each.name] = each
        finished = (each for each in standing.nodes if each.state == "done" and each.name not in earlier)
        if wrong := next((each for each in finished if version not in (None, each.driver)), None):
            job.annotate([each.name for each in standing.nodes if each.state in ("asked", "waiting")], None)
            cause = f"{wrong.name} runs {wrong.driver or 'an unknown version'} and not {version}"
            raise PluginError(
                f"{cause}, so the others are called off. Does its installCommand name {version}?"
            )
        if standing.count("running", "waiting"):
            answered_at = time.monotonic()
        if (
            standing.stops
            or not standing.count(*UNFINISHED)
            or time.monotonic() - answered_at > _AGENT_PATIENCE
        ):
            return _conclude(standing, output) or int(bool(standing.count(*UNFINISHED)))
        standing = _look_again(job, standing)


def _look_again(job: Rollout, last: Standing) -> Standing:
    """The rollout goes on through an outage of the API server, and so does watching it."""
    time.sleep(_POLL)
    began = time.monotonic()
    with suppress(PluginError):  # kubectl has said why
        last = job.standing(job.nodes())
    time.sleep(max((time.monotonic() - began) / _POLL_SHARE - _POLL, 0))
    return last


def _conclude(standing: Standing, output: str) -> int:
    report = {"nodes": msgspec.to_builtins(standing.nodes), "stoppedBy": msgspec.to_builtins(standing.stops)}
    render.emit(report, output, partial(_draw, standing, wide=output == "wide"))
    return standing.status


def _draw(standing: Standing, _: object, *, wide: bool) -> None:
    if standing.nodes:
        # A node that waits repeats why, which is said once below.
        rows = (
            (
                each.name,
                *[each.vendor] * wide,
                each.state,
                each.driver,
                each.detail * (wide or each.state != "waiting"),
            )
            for each in standing.nodes
        )
        render.table(f"NODE {'VENDOR' * wide} STATE DRIVER DETAIL", rows)
    render.say(f"{standing.tally or 'No node has been asked to reload'}.")
    for stop in standing.stops:
        _draw_stop(stop, "That stops the rollout.")


def _draw_stop(stop: Stop, effect: str) -> None:
    click.echo()
    render.say(f"{stop.node} {stop.why}. {effect}")
    without = f" To go on without it: `kubectl -n {stop.namespace} delete lease {stop.lease}`"
    render.say(f"Mend that, and start the rollout again.{without * bool(stop.lease)}", "  Fix: ")
