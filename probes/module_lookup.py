"""From a module's name to the file that modprobe would insert, in the order in which kmod looks."""

from __future__ import annotations

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from probes.install_rules import Target, parse_install
from probes.kernel import module_name
from probes.modprobe_config import ModprobeConfig, Rule
from probes.module_tree import ModuleTree

_MAX_DEPTH = 4  # of rules that call modprobe for a name that has a rule
_MAX_ALTERNATIVES = 4


class UnclearRule(Struct, frozen=True):
    """An `install` rule that does not lead to a file."""

    place: str
    why: Literal["opaque", "broken", "loops"]


class Lookup(Struct, frozen=True):
    files: tuple[str, ...] = ()  # the module's own, then those that it depends on
    names: tuple[str, ...] = ()  # the other names that rules led through
    unclear: UnclearRule | None = None


def look_up(name: str, tree: ModuleTree, config: ModprobeConfig, *, declared: bool = False) -> Lookup:
    """Resolves a name as modprobe would. Only with `declared` is the large modules.alias tried last."""
    resolver = _Resolver(tree, config)
    found = resolver.modprobe(name, ())
    if declared and found == Lookup() and (names := tree.declaring(name)):
        found = resolver.modprobe(names[0], ())
        return replace(found, names=(names[0], *found.names))
    return found


def drivers_for(modalias: str, tree: ModuleTree, config: ModprobeConfig) -> tuple[str, ...]:
    """The modules for a modalias. An alias in modprobe.d hides those that the modules declare."""
    configured = (rule.value for rule in config.aliases_of(modalias))
    return tuple(dict.fromkeys(configured)) or tree.drivers_for(modalias)


class _Resolver(Struct, frozen=True):
    tree: ModuleTree
    config: ModprobeConfig

    def modprobe(self, name: str, running: tuple[Rule, ...], *, follows_rules: bool = True) -> Lookup:
        """Simulates one modprobe. `running` are the `install` rules whose commands have led to it."""
        # An alias is expanded once, and hides a module of its own name.
        real_names = [rule.value for rule in self.config.aliases_of(name)][:_MAX_ALTERNATIVES] or [name]
        found = []
        for real in real_names:
            rule = self._install_rule(real) if follows_rules else None
            each = self._run(real, rule, running) if rule else Lookup(self.tree.files(real))
            found.append(each if real == name else replace(each, names=(real, *each.names)))
        return _first_installed(found)

    def _install_rule(self, name: str) -> Rule | None:
        rule = self.config.install_rule(name)
        # A wildcard applies only to a module that exists, and a softdep takes the place of a rule.
        if rule is None or (rule.pattern != name and not self.tree.files(name)):
            return None
        softdep = next((each.value.split() for each in self.config.softdeps if each.covers(name)), [])
        return None if any(map(self._exists, softdep)) else rule

    def _exists(self, name: str) -> bool:
        return bool(self.tree.files(name)) or module_name(name) in self.config.renamed

    def _run(self, name: str, rule: Rule, running: tuple[Rule, ...]) -> Lookup:
        if rule in running or len(running) == _MAX_DEPTH:
            return Lookup(self.tree.files(name), unclear=UnclearRule(rule.place, "loops"))
        command = parse_install(name, rule.value)
        if command.effect == "opaque" or command.effect == "broken":
            return Lookup(self.tree.files(name), unclear=UnclearRule(rule.place, command.effect))
        if command.effect == "disables":
            return Lookup(self.tree.files(name))
        targets = command.targets[:_MAX_ALTERNATIVES]
        return _first_installed([self._target(name, each, (*running, rule)) for each in targets])

    def _target(self, name: str, target: Target, running: tuple[Rule, ...]) -> Lookup:
        found = (
            Lookup((target.path,))
            if target.path
            else self.modprobe(target.name, running, follows_rules=target.follows_rules)
        )
        return found if target.name == name else replace(found, names=(target.name, *found.names))


def _first_installed(found: list[Lookup]) -> Lookup:
    return next((each for each in found if each.files or each.unclear), found[0])
