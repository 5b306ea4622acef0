"""A host's configuration file, tried on a snapshot, must not make us write to this machine or a cluster."""

from __future__ import annotations

import os
import tempfile
from pathlib import Path

from msgspec.structs import replace

from agent.configuration.schema import DEFAULT_USAGE_DIR, Config

_OPTIONS = {
    "state_dir": "stateDir",
    "run_dir": "runDir",
    "cdi_dir": "cdiDir",
    "kubelet_dir": "kubeletDir",
    "device_plugin_dir": "devicePluginDir",
}


def without_host_paths(config: Config, file: Path) -> tuple[Config, tuple[str, ...]]:
    """Returns `config` without its paths into the real host, and the keys that were dropped.

    A path below the file's directory or the temporary directory stays, unless that directory is in /etc. A
    kubeconfig is always dropped, because it leads to a cluster wherever it is.
    """
    directories = file.absolute().parent, tempfile.gettempdir()
    scratch = {os.path.realpath(each) for each in directories if not _in_etc(each)} - {"/"}

    def foreign(path: str | None) -> bool:
        return bool(path) and not any(map(Path(os.path.realpath(path or "")).is_relative_to, scratch))

    options = [name for name in _OPTIONS if foreign(getattr(config, name))]
    config, dropped = replace(config, **dict.fromkeys(options)), [_OPTIONS[name] for name in options]
    if config.kubeconfig:
        config = replace(config, kubeconfig=None)
        dropped.append("kubeconfig")
    if foreign(config.labels.feature_file):
        config = replace(config, labels=replace(config.labels, feature_file=None))
        dropped.append("labels.featureFile")
    if config.monitors.directory != DEFAULT_USAGE_DIR and foreign(config.monitors.directory):
        config = replace(config, monitors=replace(config.monitors, directory=DEFAULT_USAGE_DIR))
        dropped.append("monitors.directory")
    return config, tuple(dropped)


def _in_etc(path: Path | str) -> bool:
    """Whether `path` is under /etc, either as written or after resolving symlinks."""
    return any(
        Path(spell(str(path))).is_relative_to(spell("/etc")) for spell in (os.path.abspath, os.path.realpath)
    )
