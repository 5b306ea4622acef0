"""Picks the settings that depend on Node labels: group, named plugin configurations, MIG layouts. No I/O."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec import Struct
from msgspec.structs import asdict, replace

from agent.configuration.groups import Group
from agent.configuration.plugin_configs import NamedConfigs
from agent.configuration.schema import Config
from agent.persistence.memory import NodeChoice
from probes.vendors import module_of
from probes.vendors.sharing import Sharing


class ByNode(Struct, frozen=True):
    base: Config
    groups: tuple[Group, ...]
    plugin_configs: Mapping[str, NamedConfigs]  # by vendor

    def choose(self, labels: Mapping[str, str], last: NodeChoice | None) -> NodeChoice:
        # Sharing appends -SHARED to the product label. Strip it, or a group that selects on the product and
        # turns sharing on would stop matching its own nodes.
        unshared = {key: value.removesuffix("-SHARED") for key, value in labels.items()}
        group = next((group.name for group in self.groups if group.matches(unshared)), None)
        asked = {
            name: labels[each.label] for name, each in self.plugin_configs.items() if each.label in labels
        }
        return self._with_sharing(self._with_layouts(NodeChoice(group=group, asked=asked), labels), last)

    def recall(self, last: NodeChoice | None) -> NodeChoice:
        """The choice while the Node is unreadable: the last one, or unknown if it or its group is missing."""
        if last is None or last.group not in (None, *(group.name for group in self.groups)):
            return NodeChoice(known=False)
        return self._with_sharing(last, last)

    def without_cluster(self, last: NodeChoice | None) -> NodeChoice:
        return self._with_sharing(NodeChoice(), last)

    def config_for(self, choice: NodeChoice) -> Config:
        config = self._of_group(choice.group)
        vendors = {name: replace(vendor, plugin_configs=None) for name, vendor in config.vendors.items()}
        for name, sharing in choice.sharing.items():
            given = {key: value for key, value in asdict(sharing).items() if value is not None}
            vendors[name] = replace(vendors[name], **given)
        return replace(config, vendors=vendors)

    def _of_group(self, name: str | None) -> Config:
        return next((group.config for group in self.groups if group.name == name), self.base)

    def _with_layouts(self, choice: NodeChoice, labels: Mapping[str, str]) -> NodeChoice:
        enabled = (
            name for name, each in self._of_group(choice.group).vendors.items() if each.mig_layouts.enabled
        )
        keys = {name: module for name in enabled if (module := module_of(name, "mig_config"))}
        return replace(
            choice,
            layouts={name: labels[each.LABEL] for name, each in keys.items() if each.LABEL in labels},
            managed_layouts=tuple(
                name for name, each in keys.items() if labels.get(each.MANAGER_LABEL, "false") != "false"
            ),
        )

    def _with_sharing(self, choice: NodeChoice, last: NodeChoice | None) -> NodeChoice:
        """Adds each vendor's sharing settings, from the named configuration that `choice` asks for.

        If that configuration is unusable, the previous settings stay, as they do under NVIDIA's plugin.
        """
        config, sharing, errors = self._of_group(choice.group), dict[str, Sharing](), dict[str, str]()
        served = self.plugin_configs if config.allocation.mode == "device-plugin" else {}
        for name, files in served.items():
            wanted = config.vendors[name].plugin_configs
            found = files.choose(choice.asked.get(name), wanted) if wanted else None
            if isinstance(found, str):
                errors[name], found = found, last.sharing.get(name) if last else None
            if found is not None:
                sharing[name] = found
        unserved = (name for name in errors if last is None or name in last.unserved)
        return replace(choice, sharing=sharing, errors=errors, unserved=tuple(unserved))
