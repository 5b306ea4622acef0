"""Speeds up imports, which take most of the start-up time."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def importing() -> Iterator[None]:
    """Pauses the garbage collector, then freezes the imported objects: they are never freed anyway."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
