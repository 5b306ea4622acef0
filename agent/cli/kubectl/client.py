"""Reaches the cluster by running kubectl.

That way the kubeconfig, the connection flags and credential plugins behave as in any kubectl command. The
Python client would differ: of several kubeconfig files it takes the last one's context, not the first's.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Sequence
from datetime import datetime, timezone
from functools import cached_property
from typing import Any, Generic, TypeVar, cast
from urllib.parse import urlencode

import click
import msgspec
from msgspec import Struct, field

from agent.fleet.nodes import Node, NodeObject
from probes.text import last_line

_PAGE = 500
_APIS = {"nodes": "/api/v1", "pods": "/api/v1", "leases": "/apis/coordination.k8s.io/v1"}

T = TypeVar("T")


class PluginError(Exception):
    """A failure whose message is shown to the operator as it is."""


class _ListMetadata(Struct, frozen=True):
    token: str = field(default="", name="continue")


class _Page(Struct, Generic[T], frozen=True):
    items: list[T] | None
    metadata: _ListMetadata = _ListMetadata()


class Query(Struct, frozen=True):
    labels: str = ""
    fields: str = ""


class Kubectl(Struct, frozen=True, dict=True):
    flags: Sequence[str] = ()
    namespace: str | None = None  # the agents' namespace, if -n was given

    def run(self, *arguments: str, quiet: bool = False) -> subprocess.CompletedProcess[bytes]:
        """Runs kubectl and captures stdout. Unless `quiet`, errors and login prompts reach the terminal."""
        command = [os.environ.get("KUBECTL_PATH") or "kubectl", *self.flags, *arguments]
        try:
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE if quiet else None)
        except OSError as error:
            raise PluginError(f"kubectl cannot be run: {error.strerror}") from None

    def items(
        self, resource: str, kind: type[T], query: Query, namespace: str | None = None, *, quiet: bool = False
    ) -> Iterator[T]:
        """Lists a resource page by page, in all namespaces unless one is given."""
        token, page_of = "", cast(Any, _Page)
        while True:
            done = self.run("get", *self._listing(resource, query, namespace, token), quiet=quiet)
            if done.returncode:
                said = last_line(done.stderr)
                raise PluginError(f"the {resource} cannot be listed" + f": {said}" * bool(said))
            try:
                page: _Page[T] = msgspec.json.decode(done.stdout, type=page_of[kind])
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise PluginError(f"the answer is no list of {resource}: {error}") from None
            yield from page.items or ()
            if not (token := page.metadata.token):
                return

    def _listing(self, resource: str, query: Query, namespace: str | None, token: str) -> list[str]:
        """The arguments for one page. A plain `get` gathers all pages in memory before it prints one."""
        if self._server_has_path:  # as behind Rancher. Before 1.34, --raw would leave that path out.
            place = f"--namespace={namespace}" if namespace else "--all-namespaces"
            selectors = f"--selector={query.labels}", f"--field-selector={query.fields}"
            return [resource, place, *selectors, f"--chunk-size={_PAGE}", "--output=json"]
        path = f"{_APIS[resource]}{f'/namespaces/{namespace}' if namespace else ''}/{resource}"
        parameters = {"labelSelector": query.labels, "fieldSelector": query.fields, "continue": token}
        return [f"--raw={path}?{urlencode({k: v for k, v in parameters.items() if v} | {'limit': _PAGE})}"]

    @cached_property
    def _server_has_path(self) -> bool:
        given = [flag.removeprefix("--server=") for flag in self.flags if flag.startswith("--server=")]
        view = "config", "view", "--minify", "--output=jsonpath={.clusters[0].cluster.server}"
        server = given[-1] if given else self.run(*view, quiet=True).stdout.decode(errors="replace")
        return "/" in server.rpartition("://")[2].rstrip("/")

    def nodes(self, selector: str = "", name: str = "") -> list[Node]:
        """Lists Nodes. Even a single `name` is fetched by `list`, so that `get` permission is not needed."""
        query = Query(selector, name and f"metadata.name={name}")
        now = datetime.now(timezone.utc)
        return [Node.read(node, now) for node in self.items("nodes", NodeObject, query)]


def current() -> Kubectl:
    """A Kubectl with the connection flags that were given, before or after the subcommand."""
    given = click.get_current_context().meta
    return Kubectl(given.get("flags", ()), given.get("namespace"))
