"""Read the host and return frozen facts. Nothing here writes, and only the worker loads a library."""

import probes.released  # noqa: F401
