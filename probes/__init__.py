"""Reads the host and returns frozen facts. Nothing here writes, and only workers load a vendor's library."""

import probes.released  # noqa: F401
