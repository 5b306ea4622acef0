"""Turns free text, such as a product's name, into what a label or a resource name may hold."""

from __future__ import annotations

import re

from probes.vendors.labeller import MAX_LENGTH


def sanitise(text: str, limit: int = MAX_LENGTH) -> str:
    """A label value as GPU Feature Discovery makes it: invalid characters dropped, words joined by `-`."""
    words = re.sub(r"[^-A-Za-z0-9_. ]", "", text).split()
    return "-".join(words).strip("-_.")[:limit].rstrip("-_.")
