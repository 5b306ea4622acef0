"""A host's configuration file, tried on a snapshot, must not make us write to this machine or a cluster."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from msgspec.structs import replace

from agent.config import DEFAULT_USAGE_DIR, Config

_OPTIONS = {
    "state_dir": "stateDir",
    "run_dir": "runDir",
    "cdi_dir": "cdiDir",
    "kubelet_dir": "kubeletDir",
    "device_plugin_dir": "devicePluginDir",
    "kubeconfig": "kubeconfig",
}


def without_host_paths(config: Config, file: Path) -> tuple[Config, tuple[str, ...]]:
    """Also returns the keys that it dropped. A path below the file's directory or the temporary one stays."""
    scratch = {os.path.realpath(file.absolute().parent), os.path.realpath(tempfile.gettempdir())} - {"/"}

    def foreign(path: str | None) -> bool:
        return bool(path) and not any(map(Path(os.path.realpath(path or "")).is_relative_to, scratch))

    options = [name for name in _OPTIONS if foreign(getattr(config, name))]
    config, dropped = replace(config, **dict.fromkeys(options)), [_OPTIONS[name] for name in options]
    if foreign(config.labels.feature_file):
        config = replace(config, labels=replace(config.labels, feature_file=None))
        dropped.append("labels.featureFile")
    if config.monitors.directory != DEFAULT_USAGE_DIR and foreign(config.monitors.directory):
        config = replace(config, monitors=replace(config.monitors, directory=DEFAULT_USAGE_DIR))
        dropped.append("monitors.directory")
    return config, tuple(dropped)
