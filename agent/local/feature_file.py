"""A feature file, for hosts where Node Feature Discovery is to do the labelling."""

from __future__ import annotations

from pathlib import Path

from agent.configuration.schema import LabelsConfig
from agent.local.files import write_if_changed
from agent.state import OWN_FAMILY, Labels


def publish_features(path: Path, labels: Labels, config: LabelsConfig) -> None:
    # `auto` families are left out: without the Node we cannot tell whether their real owner writes them.
    families = {OWN_FAMILY, *(family for family, mode in config.families.items() if mode == "on")}
    pairs = sorted(pair for family in families for pair in labels.get(family, {}).items())
    data = "".join(["# Written by accelnode.\n", *(f"{key}={value}\n" for key, value in pairs)]).encode()
    write_if_changed(path, data)
