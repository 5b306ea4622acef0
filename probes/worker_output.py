"""Keeps what a vendor's code prints out of a worker's answers."""

from __future__ import annotations

import os
from typing import TextIO


def take_stdout() -> TextIO:
    """Returns the real stdout, line-buffered. Whatever else is printed there from now on goes to stderr."""
    answers = os.fdopen(os.dup(1), "w", buffering=1, encoding="utf-8")
    os.dup2(2, 1)
    return answers
