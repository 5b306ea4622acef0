"""Finds a node's agent, and runs a command in its container."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager

from msgspec import Struct

from agent.cli import render
from agent.cli.kubectl.client import Kubectl, PluginError, Query
from agent.cli.render_layout import Json
from probes.document import Section
from probes.text import last_line

_CONTAINER = "accelnode"
_EXIT_NOTICE = "command terminated with exit code "  # kubectl's own last line
_MOST_LINES = 200


class _Container(Section, frozen=True):
    name: str
    args: tuple[str, ...] = ()


class _Spec(Section, frozen=True, rename={"host_pid": "hostPID"}):
    containers: tuple[_Container, ...]
    host_pid: bool = False


class _ContainerStatus(Section, frozen=True):
    name: str
    state: dict[str, dict[str, object]] = {}


class _Status(Section, frozen=True):
    phase: str = "Pending"
    container_statuses: tuple[_ContainerStatus, ...] = ()


class _Metadata(Section, frozen=True):
    name: str
    namespace: str


class _Pod(Section, frozen=True):
    metadata: _Metadata
    spec: _Spec
    status: _Status = _Status()

    @property
    def is_agent(self) -> bool:
        """Whether this is an agent's pod. Judged by the spec, because labels vary with the Helm release.

        Requiring `hostPID` keeps an unprivileged pod from posing as the agent.
        """
        runs = (each.name == _CONTAINER and each.args[:1] == ("run",) for each in self.spec.containers)
        return self.spec.host_pid and any(runs)

    @property
    def trouble(self) -> str | None:
        states = next((each.state for each in self.status.container_statuses if each.name == _CONTAINER), {})
        if "running" in states:
            return None
        return str(
            next((state["reason"] for state in states.values() if "reason" in state), self.status.phase)
        )


class Agent(Struct, frozen=True):
    kubectl: Kubectl
    node: str
    namespace: str
    pod: str

    @classmethod
    def find(cls, kubectl: Kubectl, node: str) -> Agent:
        namespace = kubectl.namespace or _namespace_of(kubectl, node)
        try:
            here = kubectl.items("pods", _Pod, Query(fields=f"spec.nodeName={node}"), namespace)
            pods = [pod for pod in here if pod.is_agent]
        except PluginError as error:
            advice = "" if namespace else ". Name the agents' namespace with -n"
            raise PluginError(f"the agent of {node} cannot be found, as {error}{advice}") from None
        if not pods:
            where = f" in the namespace {namespace}" if namespace else ""
            raise PluginError(
                f"{node} has no agent's pod{where}. Under systemd, run `accelnode` on the host."
            )
        pod = min(pods, key=lambda each: each.trouble is not None)
        if pod.trouble:
            name = f"{pod.metadata.namespace}/{pod.metadata.name}"
            raise PluginError(f"the agent of {node} is not running: its pod {name} is {pod.trouble}")
        return cls(kubectl, node, pod.metadata.namespace, pod.metadata.name)

    def run(self, *command: str) -> tuple[int, bytes]:
        """Runs a command in the agent's container. Returns its status and stdout, and prints its stderr."""
        target = f"--namespace={self.namespace}", f"--container={_CONTAINER}", self.pod
        done = self.kubectl.run("exec", *target, "--", *command, quiet=True)
        lines = done.stderr.decode(errors="replace").splitlines()
        if done.returncode and not any(line.startswith(_EXIT_NOTICE) for line in lines):
            raise PluginError(f"the agent of {self.node} cannot be reached: {last_line(done.stderr)}")
        for line in lines[:_MOST_LINES]:
            if not line.startswith(_EXIT_NOTICE):
                render.say(line, err=True)
        return done.returncode, done.stdout

    def report(self, *arguments: str) -> tuple[int, Json]:
        """Runs an accelnode command, and returns its exit status and JSON report.

        The plugin draws the report: only it knows the terminal, and a node's raw output is not trusted.
        """
        status, output = self.run("accelnode", *arguments, "--output=json")
        try:
            report = json.loads(output)
        except (ValueError, RecursionError):
            report = None
        if not isinstance(report, dict):
            raise PluginError(f"the agent of {self.node} gave no report")
        return status, report

    @contextmanager
    def drawing(self) -> Iterator[None]:
        """Turns a failure to draw a report of unexpected shape into a one-line PluginError."""
        try:
            yield
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise PluginError(f"the report of {self.node} cannot be drawn ({error!r}); try -o json") from None


def _namespace_of(kubectl: Kubectl, name: str) -> str | None:
    """The agent's namespace, from the Node's summary. None, as for the first release, means search all."""
    found = kubectl.nodes(name=name)
    if not found:
        raise PluginError(f"the cluster has no Node named {name}")
    return found[0].summary.namespace if found[0].summary else None
