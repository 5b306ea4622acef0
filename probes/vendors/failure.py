"""How the failure of an installed package's code reaches a decision."""

from __future__ import annotations

from probes.vendors.reader import DriverInfo, Identity

# By vendor, why its exporter's metrics were missing from the last scrape.
exporter_failures: dict[str, str] = {}


class PackageError(Exception):
    """An installed package's code has failed. The message names the function and the cause."""


class FailedIdentity(Identity, frozen=True):
    failure: str = ""


class FailedDriver(DriverInfo, frozen=True):
    failure: str = ""
