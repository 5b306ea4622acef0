"""Limits concurrent reloads with Leases, one for each node that may reload at a time.

A Lease is never taken from another node. One that failed or expired stops the rollout until it is deleted.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from datetime import datetime, timezone

from msgspec import Struct

from agent.cluster.api import Api, ApiError, Json
from agent.cluster.backoff import LONGEST_BACKOFF
from agent.cluster.errors import printable
from agent.configuration.schema import MaintenanceConfig
from agent.fleet.keys import LEASE_FAILED, LEASE_LABEL
from agent.fleet.leases import TIME, failure_of, holder, trouble
from probes.utf8 import cut_to_bytes

_FAILURE_BYTES = 1024


class ReloadLeases(Struct, frozen=True):
    """Every method blocks on the API server, and may raise ApiError."""

    api: Api
    node: str
    config: MaintenanceConfig

    @property
    def _path(self) -> str:
        return f"/apis/coordination.k8s.io/v1/namespaces/{self.config.lease_namespace}/leases"

    def take(self) -> str | None:
        """Takes a Lease, or returns why it cannot. A node that failed may retry with its own Lease."""
        with self._attempt("taking a Lease"):
            return self._take()

    def _take(self) -> str | None:
        leases, now = self._leases(), datetime.now(timezone.utc)
        if self._keep(leases, None):
            return None
        for name, lease in leases.items():
            if why := trouble(lease, now):
                command = f"kubectl -n {self.config.lease_namespace} delete lease {printable(name)}"
                return f"the rollout has stopped: {printable(f'{holder(lease)} {why}')}. To go on: {command}"
        slots = [f"accelnode-reload-{number}" for number in range(self.config.max_parallel)]
        for name in [slot for slot in slots if slot not in leases][: max(len(slots) - len(leases), 0)]:
            body = {"metadata": {"name": name, "labels": {LEASE_LABEL: "true"}}, "spec": self._spec()}
            try:
                self.api.request("POST", self._path, None, body)
                return None
            except ApiError as error:
                if error.status != 409:
                    raise
        return "other nodes hold the Leases"

    def renew(self, failure: str | None = None) -> None:
        """Renews this node's Lease. `Retry-After` is capped, since it could outlast the Lease."""
        with self._attempt("renewing the Lease"):
            try:
                self._keep(self._leases(urgent=True), failure, urgent=True)
            except ApiError as error:
                error.retry_after = min(error.retry_after, self.config.lease_seconds / 4)
                raise

    def give_up(self, *, even_if_failed: bool = True, dry_run: bool = False) -> list[str]:
        with self._attempt("deleting the Lease"):
            own = self._own(self._leases())
            names = [name for name, lease in own.items() if even_if_failed or not failure_of(lease)]
            for name in () if dry_run else names:
                guard = {"preconditions": {"uid": own[name]["metadata"]["uid"]}}
                self.api.request("DELETE", f"{self._path}/{name}", None, guard)
        return names

    def _attempt(self, task: str) -> AbstractContextManager[None]:
        """`Backoff.attempt`, with the back-off kept below the time between two renewals."""
        return self.api.backoff.attempt(task, min(LONGEST_BACKOFF, self.config.lease_seconds / 4))

    def _keep(self, leases: dict[str, Json], failure: str | None, *, urgent: bool = False) -> bool:
        """Renews the Leases that this node holds, and returns whether there are any."""
        own = self._own(leases)
        for name, lease in own.items():
            # The failure annotation survives a retry. Only a success removes it, by deleting the Lease.
            notes = {"annotations": {LEASE_FAILED: cut_to_bytes(failure, _FAILURE_BYTES)}} if failure else {}
            body = {"metadata": lease["metadata"] | notes, "spec": self._spec()}
            self.api.request("PUT", f"{self._path}/{name}", None, body, urgent=urgent)
        return bool(own)

    def _leases(self, *, urgent: bool = False) -> dict[str, Json]:
        items = self.api.request("GET", self._path, {"labelSelector": LEASE_LABEL}, urgent=urgent)["items"]
        return {lease["metadata"]["name"]: lease for lease in items or ()}

    def _own(self, leases: dict[str, Json]) -> dict[str, Json]:
        return {name: lease for name, lease in leases.items() if holder(lease) == self.node}

    def _spec(self) -> Json:
        return {
            "holderIdentity": self.node,
            "leaseDurationSeconds": self.config.lease_seconds,
            "renewTime": datetime.now(timezone.utc).strftime(TIME),
        }
