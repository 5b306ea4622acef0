"""The daemon and the command line."""

import probes.released  # noqa: F401

__version__ = "0.1.0"
