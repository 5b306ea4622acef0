"""The cluster, through kubectl itself.

So the kubeconfig, the connection flags and the credential plugins all mean what they do in any other command.
The Python client would differ: of several kubeconfig files it takes the last one's context, not the first's.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, timezone
from typing import Any, Generic, TypeVar
from urllib.parse import urlencode

import click
import msgspec
from msgspec import Struct, field

from agent.fleet.nodes import Node, NodeObject

_PAGE = 500

T = TypeVar("T")


class PluginError(Exception):
    """In words for the operator."""


class _ListMetadata(Struct, frozen=True):
    token: str = field(default="", name="continue")


class _Page(Struct, Generic[T], frozen=True):
    items: list[T] | None
    metadata: _ListMetadata = _ListMetadata()


class Kubectl(Struct, frozen=True):
    flags: Sequence[str] = ()
    namespace: str | None = None  # the agents', if it was given

    def run(self, *arguments: str, quiet: bool = False) -> subprocess.CompletedProcess[bytes]:
        """Unless it is `quiet`, kubectl has the terminal for its errors and for a login's prompts."""
        command = [os.environ.get("KUBECTL_PATH") or "kubectl", *self.flags, *arguments]
        try:
            return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE if quiet else None)
        except OSError as error:
            raise PluginError(f"kubectl cannot be run: {error.strerror}") from None

    def items(
        self, path: str, kind: type[T], query: Mapping[str, str], *, quiet: bool = False
    ) -> Iterator[T]:
        """A page at a time. `kubectl get` would gather all pages in memory before it printed one."""
        query, what = {key: value for key, value in query.items() if value}, path.rpartition("/")[2]
        page_of: Any = _Page
        while True:
            done = self.run("get", f"--raw={path}?{urlencode({**query, 'limit': _PAGE})}", quiet=quiet)
            if done.returncode:
                said = (done.stderr or b"").decode(errors="replace").strip().rpartition("\n")[2]
                raise PluginError(f"the {what} cannot be listed" + f": {said}" * bool(said))
            try:
                page: _Page[T] = msgspec.json.decode(done.stdout, type=page_of[kind])
            except (ValueError, RecursionError) as error:
                raise PluginError(f"the answer is no list of {what}: {error}") from None
            yield from page.items or ()
            if not page.metadata.token:
                return
            query["continue"] = page.metadata.token

    def nodes(self, selector: str = "", name: str = "", *, quiet: bool = False) -> list[Node]:
        """By a list, also for one `name`, so that no other permission is needed."""
        query = {"labelSelector": selector, "fieldSelector": name and f"metadata.name={name}"}
        now = datetime.now(timezone.utc)
        return [Node.read(node, now) for node in self.items("/api/v1/nodes", NodeObject, query, quiet=quiet)]


def current() -> Kubectl:
    """With the connection flags, from before the command's name and after it."""
    given = click.get_current_context().meta
    return Kubectl(given.get("flags", ()), given.get("namespace"))
