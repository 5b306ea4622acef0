"""Reads the named configurations of a vendor's own device plugin, from a mounted ConfigMap's directory."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from agent.configuration.schema import Config, PluginConfigs
from probes.document import DocumentError, suggest
from probes.text import safe_name
from probes.text_files import MAX_BYTES, read_bounded
from probes.vendors import module_of
from probes.vendors.sharing import Sharing

MAX_FILES = 256


class NamedConfigs(Struct, frozen=True):
    """The parsed files. A bad file's error is stored, not raised: it affects only nodes that select it."""

    label: str  # the Node label that selects a file
    directory: Path
    files: Mapping[str, Sharing | str] = {}
    error: str | None = None  # why the directory cannot be used

    @property
    def errors(self) -> list[str]:
        return [each for each in (self.error, *self.files.values()) if isinstance(each, str)]

    def choose(self, asked: str | None, config: PluginConfigs) -> Sharing | str | None:
        """Picks a file as NVIDIA's plugin does. A string is an error; None keeps our own settings."""
        if self.error:
            return self.error
        name = asked or config.default or self._fallback(config.fallback_strategies)
        if name is None or name in self.files:
            return self.files.get(name or "")
        source = f"the Node's label {self.label}" if asked else "pluginConfigs.default"
        advice = suggest(name, self.files) if self.files else "it is empty"
        return f"{source} names {name!r}, which {self.directory} does not have; {advice}"

    def _fallback(self, strategies: Sequence[str]) -> str | None:
        for strategy in strategies:
            if strategy == "empty":
                break
            if strategy == "named" and "default" in self.files:
                return "default"
            if strategy == "single" and len(self.files) == 1:
                return next(iter(self.files))
        return None


def read_plugin_configs(config: Config) -> dict[str, NamedConfigs]:
    """Reads the directory of each vendor that has `pluginConfigs`, keyed by vendor."""
    wanted = {name: vendor.plugin_configs for name, vendor in config.vendors.items()}
    return {name: _read(name, Path(each.directory)) for name, each in wanted.items() if each}


def _read(vendor: str, directory: Path) -> NamedConfigs:
    reader = module_of(vendor, "plugin_config")
    assert reader, "check_against_profiles refuses the key for any other vendor"
    try:
        # The kubelet keeps a ConfigMap's versions in entries that start with two dots.
        paths = sorted(path for path in directory.iterdir() if path.is_file() and path.name[:2] != "..")
    except OSError as error:
        return NamedConfigs(reader.LABEL, directory, error=f"{directory}: {error.strerror}")
    if len(paths) > MAX_FILES:
        return NamedConfigs(reader.LABEL, directory, error=f"{directory}: more than {MAX_FILES} files")
    files: dict[str, Sharing | str] = {}
    for path in paths:
        try:
            files[path.name] = reader.read(str(path), read_bounded(path, MAX_BYTES))
        except DocumentError as error:
            files[path.name] = safe_name(str(error))
    return NamedConfigs(reader.LABEL, directory, files)
