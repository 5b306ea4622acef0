"""Requests reloads by annotating Nodes, and follows their progress through the annotations and Leases."""

from __future__ import annotations

import math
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
from agent.cli.kubectl.client import Kubectl, PluginError, Query
from agent.fleet.keys import DOMAIN, LEASE_LABEL, RELOAD
from agent.fleet.leases import Lease
from agent.fleet.nodes import Node
from agent.fleet.rollout import NOT_BEGUN, UNFINISHED, Progress, Stop, progress_of, stops
from probes.text import last_line

_POLL = 2.0
_POLL_SHARE = 0.2  # the most time spent listing, as a fraction, so a large fleet is polled less often
_AGENT_PATIENCE = 60.0
_NAMES_PER_COMMAND = 10  # after a burst of ten, kubectl throttles itself to five requests a second
_COMMANDS_AT_ONCE = 4
_DEFAULT_LEASES = "accelnode"  # the Lease namespace of first-release agents, which do not publish theirs


class Standing(Struct, frozen=True):
    nodes: Sequence[Progress]
    stops: Sequence[Stop]

    def names(self, *states: str) -> list[str]:
        return [each.name for each in self.nodes if each.state in states]

    @property
    def tally(self) -> str:
        counts = Counter(each.state for each in self.nodes)
        return ", ".join(f"{count} {state}" for state, count in counts.items())

    @property
    def status(self) -> int:
        return int(bool(self.stops or self.names("failed", "refused")))


class Rollout(Struct):
    kubectl: Kubectl
    vendor: str | None
    selector: str
    names: Sequence[str] = ()
    warned: bool = False
    asked_at: float = -math.inf

    def nodes(self) -> list[Node]:
        terms = self.selector, self.vendor and f"{DOMAIN}{self.vendor}.present=true"
        found = self.kubectl.nodes(",".join(filter(None, terms)))
        return [node for node in found if node.name in self.names or not self.names]

    def standing(self, nodes: Sequence[Node]) -> Standing:
        progress = progress_of(nodes, self.vendor)
        held = self._leases(nodes) if nodes else []
        just_asked = time.monotonic() - self.asked_at < _AGENT_PATIENCE
        return Standing(
            progress, list(stops(progress, held, datetime.now(timezone.utc), just_asked=just_asked))
        )

    def annotate(self, names: Sequence[str], token: str | None) -> None:
        """Sets the reload annotation to `token` on the named Nodes. None removes the annotation."""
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
        """The reload Leases in the namespaces that these nodes use. None if they cannot be read."""
        usual = self.kubectl.namespace or _DEFAULT_LEASES
        said = {node.summary.lease_namespace if node.summary else usual for node in nodes if node.has_agent}
        items = partial(self.kubectl.items, "leases", dict[str, Any], Query(LEASE_LABEL), quiet=True)
        try:
            return [lease for namespace in sorted(filter(None, said)) for lease in items(namespace)]
        except PluginError as error:
            if not self.warned:
                render.warn(f"an expired Lease will go unnoticed: {error}")
            self.warned = True
            return None


def follow(job: Rollout, output: str, version: str | None) -> int:
    """Prints each node's steps until the rollout ends or stops, and returns the exit status."""
    last, standing = Standing((), ()), job.standing(job.nodes())
    earlier = {each for each in standing.nodes if each.state == "done"}
    answered_at = time.monotonic()
    while True:
        known = {*earlier, *last.nodes}
        for each in (each for each in standing.nodes if each not in known and each.state not in NOT_BEGUN):
            _draw_step(each, standing)
            if each.state == "done" and version not in (None, each.driver):
                job.annotate(standing.names(*NOT_BEGUN), None)
                cause = f"{each.name} runs {each.driver or 'an unknown version'} and not {version}"
                raise PluginError(f"{cause}, so the others are called off. Does installCommand name it?")
        if standing.names("running", "waiting"):
            answered_at = time.monotonic()
        left = standing.names(*UNFINISHED)
        if standing.stops or not left or time.monotonic() - answered_at > _AGENT_PATIENCE:
            return conclude(standing, output) or int(bool(left))
        last, standing = standing, _poll_again(job, standing)


def _draw_step(node: Progress, standing: Standing) -> None:
    when = f"{time.strftime('%H:%M:%S')} {len(standing.names('done'))}/{len(standing.nodes)} "
    state = "" if node.state == "running" else f"{node.state}: "
    render.say(f"{node.name}: {state}{node.detail}", when, err=True)


def _poll_again(job: Rollout, last: Standing) -> Standing:
    """Waits, then fetches the rollout's state. Returns `last` during an outage, as the rollout goes on."""
    time.sleep(_POLL)
    began = time.monotonic()
    with suppress(PluginError):  # kubectl has already printed the error
        last = job.standing(job.nodes())
    time.sleep(max((time.monotonic() - began) / _POLL_SHARE - _POLL, 0))
    return last


def conclude(standing: Standing, output: str) -> int:
    report = {"nodes": msgspec.to_builtins(standing.nodes), "stoppedBy": msgspec.to_builtins(standing.stops)}
    render.emit(report, output, partial(_draw, standing, wide=output == "wide"))
    return standing.status


def _draw(standing: Standing, _: object, *, wide: bool) -> None:
    if standing.nodes:
        # A waiting node's detail only repeats why the rollout stopped, which is printed once below.
        rows = (
            (
                each.name,
                *[each.vendor] * wide,
                each.state,
                each.driver,
                each.detail * (wide or each.state != "waiting" or not standing.stops),
            )
            for each in standing.nodes
        )
        render.table(f"NODE {'VENDOR' * wide} STATE DRIVER DETAIL", rows)
    render.say(f"{standing.tally or 'No node has been asked to reload'}.")
    for stop in standing.stops:
        draw_stop(stop, "That stops the rollout.")


def draw_stop(stop: Stop, effect: str) -> None:
    click.echo()
    render.say(f"{stop.node} {stop.why}. {effect}")
    without = f" To go on without it: `kubectl -n {stop.namespace} delete lease {stop.lease}`"
    render.say(f"Fix that, and start the rollout again.{without * bool(stop.lease)}", "  Fix: ")
