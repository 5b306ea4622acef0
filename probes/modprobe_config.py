"""modprobe.d and the kernel command line: blacklists, options, aliases and `install` rules."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from fnmatch import fnmatchcase
from itertools import takewhile

from msgspec import Struct

from probes.install_rules import outline, parse_install
from probes.kernel import module_name
from probes.root import HostRoot
from probes.text import safe_name, safe_text
from probes.unknown import Unreadable

# A file hides those of its name in the directories after it.
_DIRECTORIES = tuple(f"{base}/modprobe.d" for base in ("/etc", "/run", "/usr/local/lib", "/usr/lib", "/lib"))
_COMMAND_LINE = "/proc/cmdline"
_NAME = re.compile(r"(?a)[-\w]+")
_PATTERN = re.compile(r"(?a)[-\w:*?!^\[\]]+")


class Rule(Struct, frozen=True):
    """An `alias`, `install` or `softdep` line."""

    pattern: str
    value: str
    place: str  # file:line

    def covers(self, name: str) -> bool:
        return fnmatchcase(name, self.pattern)


class ModprobeConfig(Struct, frozen=True):
    forbidden: Mapping[str, str]  # module -> the place that forbids it; `forbids` handles wildcards too
    options: Mapping[str, str]
    renamed: frozenset[str]  # the names that have an `alias` or `install` rule and are not forbidden
    aliases: tuple[Rule, ...] = ()
    installs: tuple[Rule, ...] = ()
    softdeps: tuple[Rule, ...] = ()
    unreadable: Mapping[str, str] = {}  # file -> why; modprobe skips such a file too

    def aliases_of(self, name: str) -> list[Rule]:
        return [rule for rule in self.aliases if rule.covers(name)]

    def install_rule(self, name: str) -> Rule | None:
        """The first `install` rule that matches, which is the only one that kmod uses."""
        return next((rule for rule in self.installs if rule.covers(name)), None)

    def forbids(self, name: str) -> str | None:
        """The place, such as file:line, that forbids loading the module, or None."""
        places = [self.forbidden.get(name), *(r.place for r in self.aliases_of(name) if r.value == "off")]
        if (rule := self.install_rule(name)) and parse_install(name, rule.value).effect == "disables":
            places.append(rule.place)
        return next(filter(None, places), None)


def read_modprobe_config(host: HostRoot) -> ModprobeConfig:
    forbidden: dict[str, str] = {}
    options: dict[str, str] = {}
    rules: dict[str, list[Rule]] = {"alias": [], "install": [], "softdep": []}
    contents = {path: host.contents([path])[0] for path in (*_files(host), _COMMAND_LINE)}
    unreadable = {path: each.why for path, each in contents.items() if isinstance(each, Unreadable)}
    files = {path: each for path, each in contents.items() if isinstance(each, bytes)}
    command_line = safe_text(files.pop(_COMMAND_LINE, b""))
    for place, (command, name, *rest) in _directives(files):
        if command == "blacklist":
            forbidden.setdefault(module_name(name), place)
        elif command == "options":
            options[module_name(name)] = " ".join([options.get(module_name(name), ""), *rest]).strip()
        elif command in rules and rest:
            value = module_name(rest[0]) if command == "alias" else " ".join(rest)
            rules[command].append(Rule(_pattern(name), value, place))
    for word in command_line.split():
        if found := blacklist_argument(word):
            key, names = found
            forbidden |= {module_name(name): f"{key}= on the kernel command line" for name in names}
    aliases, installs, softdeps = map(tuple, rules.values())
    first = {rule.pattern: rule for rule in reversed(installs)}.values()
    disabling = [rule for rule in first if parse_install(rule.pattern, rule.value).effect == "disables"]
    disabling += [rule for rule in aliases if rule.value == "off"]
    forbidden = {rule.pattern: rule.place for rule in disabling} | forbidden
    renamed = frozenset(rule.pattern for rule in (*aliases, *installs)).difference(forbidden)
    return ModprobeConfig(forbidden, options, renamed, aliases, installs, softdeps, unreadable)


def _pattern(text: str) -> str:
    """Normalises a pattern as kmod does: `-` becomes `_`, except in a range such as [0-9]."""
    return "".join(part if part[:1] == "[" else module_name(part) for part in re.split(r"(\[[^][]*\])", text))


def _files(host: HostRoot) -> list[str]:
    files: dict[str, str] = {}
    for directory in _DIRECTORIES:
        for path in host.glob(f"{directory}/[!.]*.conf"):
            files.setdefault(os.path.basename(path), path)
    return [path for _, path in sorted(files.items())]


def _directives(files: Mapping[str, bytes]) -> Iterator[tuple[str, list[str]]]:
    for path, data in files.items():
        for number, words in split_directives(data):
            yield f"{path}:{number}", words


def split_directives(data: bytes) -> Iterator[tuple[int, list[str]]]:
    """The line number and words of each directive. One continued with a backslash gets its last line's."""
    pending: list[str] = []
    for number, line in enumerate(data.decode("utf-8-sig", "surrogateescape").splitlines(), 1):
        pending.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            words, pending = "".join(pending).split(), []
            if len(words) >= 2:
                yield number, list(map(safe_name, words))


def outline_file(data: bytes) -> bytes:
    """Redacts a modprobe.d file down to what decides which module loads. Line numbers are kept."""
    lines = {number: _outline_rule(*words) for number, words in split_directives(data)}
    last = max((number for number, line in lines.items() if line), default=0)
    return "".join(f"{lines.get(number, '')}\n" for number in range(1, last + 1)).encode()


def _outline_rule(command: str, name: str, *rest: str) -> str:
    if not _PATTERN.fullmatch(name):  # it matches no module and no modalias
        return ""
    if command == "blacklist":
        return f"blacklist {name}"
    if command == "alias" and rest:
        return f"alias {name} {rest[0] if _NAME.fullmatch(rest[0]) else 'redacted'}"
    if command == "install" and rest:
        return f"install {name} {outline(' '.join(rest))}"
    if command == "softdep" and rest:
        words = takewhile(lambda word: not word.startswith("#"), rest)
        kept = [word for word in words if word in ("pre:", "post:") or _NAME.fullmatch(word)]
        return f"softdep {name} {' '.join(kept) or 'pre:'}"
    return ""


def blacklist_argument(word: str) -> tuple[str, list[str]] | None:
    """The key and the modules, if this word of the kernel command line is a blacklist."""
    key, _, names = word.partition("=")
    if module_name(key) not in ("modprobe.blacklist", "module_blacklist"):
        return None
    return key, [name for name in names.split(",") if _NAME.fullmatch(name)]
