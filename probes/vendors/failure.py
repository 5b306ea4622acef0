"""How the failure of an installed package's code reaches a decision."""

from __future__ import annotations

from probes.vendors.reader import DriverInfo, Identity

# By vendor, why the last scrape had none of its exporter's names.
exporter_failures: dict[str, str] = {}


class PackageError(Exception):
    """Names the function and the cause."""


class FailedIdentity(Identity, frozen=True):
    failure: str = ""


class FailedDriver(DriverInfo, frozen=True):
    failure: str = ""
