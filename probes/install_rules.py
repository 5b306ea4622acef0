"""What the shell command of an `install` rule in modprobe.d would load. The command is parsed, never run."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator
from functools import lru_cache
from itertools import dropwhile, groupby
from typing import Literal

from msgspec import Struct

from probes.kernel import module_name

MAX_COMMAND = 16 << 10  # characters; SUSE's rule for NVIDIA, the longest known, has about 1,500
_MODULE_FILE = re.compile(r"(\w[-\w]*)\.ko(\.\w+)?")
_PREFIX = re.compile(r"if|then|elif|else|do|exec|command|env|[{!]|\w+=.*")  # words before a program's name
_LOAD_NOTHING = frozenset(("true", "false", "exit", ":", "echo", "printf", "logger", "fi", "done", "}"))
_TAKES_VALUE = ("-C", "--config", "-d", "--dirname", "-S", "--set-version", "-w", "--wait")
_DOES_NOT_INSERT = re.compile(r"--(remove|dry-run|show.*|resolve-alias)|-[a-zA-Z]*[rnDRc][a-zA-Z]*")
_IGNORES_RULES = re.compile(r"--ignore-(install|remove)|-[a-zA-Z]*i[a-zA-Z]*")
_ASKED_FOR = re.compile(r"\$MODPROBE_MODULE\b|\$\{MODPROBE_MODULE\}")
_ANY_MODULE = "_the_module_asked_for_"


class Target(Struct, frozen=True):
    """A module that a command loads."""

    name: str
    follows_rules: bool  # a plain modprobe, to which the target's own rules apply
    gets_options: bool  # it is given $CMDLINE_OPTS
    path: str | None = None  # insmod's argument


class InstallCommand(Struct, frozen=True):
    # loads: `targets` says what. disables: it loads nothing, as `/bin/false` does.
    # opaque: only running it would tell. broken: a shell would refuse it.
    effect: Literal["loads", "disables", "opaque", "broken"]
    targets: tuple[Target, ...] = ()  # the candidates for the module itself; more than one for `a || b`


def name_of_file(path: str) -> str | None:
    found = _MODULE_FILE.fullmatch(os.path.basename(path))
    return module_name(found[1]) if found else None


@lru_cache(maxsize=256)
def parse_install(name: str, command: str) -> InstallCommand:
    """Works out what `command` would do when modprobe is asked for the module `name`."""
    if len(command) > MAX_COMMAND:
        return InstallCommand("opaque")
    command = _ASKED_FOR.sub(lambda _: name, command)
    try:
        steps = _steps(command)
    except ValueError:  # an open quotation
        return InstallCommand("broken")
    acting = [words for step in steps for words in step if os.path.basename(words[0]) not in _LOAD_NOTHING]
    if not acting:
        return InstallCommand("opaque" if "`" in command or "$(" in command else "disables")
    # A rule may load helper modules too. Take the target whose name is closest to the one asked for.
    scripted = any(os.path.basename(words[0]) != "modprobe" for words in acting)
    choices = [
        tuple(
            target
            for words in step
            for target in _targets(words)
            if _may_be(name, target, alone=len(acting) == 1, scripted=scripted)
        )
        for step in steps
    ]
    best = min(
        filter(None, choices), key=lambda step: min(_distance(name, each) for each in step), default=()
    )
    return InstallCommand("loads" if best else "opaque", best)


def outline(command: str) -> str:
    """Redacts a command down to the modules that it loads. `parse_install` reads both the same way."""
    if len(command) > MAX_COMMAND:
        return "redacted"
    try:
        steps = _steps(_ASKED_FOR.sub(_ANY_MODULE, command))
    except ValueError:
        return "redacted '"
    acting = [[words for words in step if os.path.basename(words[0]) not in _LOAD_NOTHING] for step in steps]
    if not any(acting):
        return "redacted" if "`" in command or "$(" in command else "/bin/false"
    text = "; ".join(" || ".join(map(_outline_of, step)) for step in acting if step)
    return text.replace(_ANY_MODULE, "${MODPROBE_MODULE}")


def _outline_of(words: list[str]) -> str:
    targets = list(_targets(words))
    if not targets:
        return "modprobe" if os.path.basename(words[0]) == "modprobe" else "redacted"
    first = targets[0]
    flags = ["-a"] * (len(targets) > 1) + ["-i"] * (not first.follows_rules)
    kept = ["insmod", first.path] if first.path else ["modprobe", *flags, *(each.name for each in targets)]
    return " ".join(kept + ["$CMDLINE_OPTS"] * first.gets_options)


def _steps(command: str) -> list[list[list[str]]]:
    """The simple commands, as words. Those that `||` joins are alternatives, and make one step."""
    # shlex would begin a comment inside a word too.
    lexer = shlex.shlex(re.sub(r"(?<=\S)#", "_", command), posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    steps: list[list[list[str]]] = [[]]
    for is_separator, group in groupby(lexer, lambda word: bool(word) and not word.strip(";&|()")):
        words = list(dropwhile(_PREFIX.fullmatch, group))
        if is_separator and words != ["||"]:
            steps.append([])
        elif words and not is_separator:
            steps[-1].append(words)
    return steps


def _targets(words: list[str]) -> Iterator[Target]:
    program, arguments = os.path.basename(words[0]), words[1:]
    options = [word for word in arguments if word.startswith("-")]
    operands = [
        word
        for before, word in zip(words, arguments, strict=False)
        if not word.startswith("-") and before not in _TAKES_VALUE
    ]
    gets_options = any("CMDLINE_OPTS" in word for word in arguments)
    if program == "insmod" and operands and re.fullmatch(r"/[-\w./+]+", operands[0]):
        if name := name_of_file(operands[0]):
            yield Target(name, False, gets_options, operands[0])
    elif program == "modprobe" and not any(map(_DOES_NOT_INSERT.fullmatch, options)):
        follows_rules = not any(map(_IGNORES_RULES.fullmatch, options))
        for name in operands if {"-a", "--all"} & {*options} else operands[:1]:
            if re.fullmatch(r"(?a)\w[-\w]*", name):
                yield Target(module_name(name), follows_rules, gets_options)


def _may_be(name: str, target: Target, *, alone: bool, scripted: bool) -> bool:
    """Whether `target` may be the module `name`. No if in doubt, or a loaded helper would count as it."""
    own, theirs = set(name.split("_")), set(target.name.split("_"))
    if own <= theirs:  # as nvidia_current is to nvidia, but also nvidia_uvm after a script
        return own == theirs or target.gets_options or not target.follows_rules or not scripted
    return alone and not theirs <= own and (target.gets_options or not own.isdisjoint(theirs))


def _distance(name: str, target: Target) -> tuple[bool, int, bool, bool, int]:
    own, theirs = set(name.split("_")), set(target.name.split("_"))
    return target.name != name, len(own - theirs), not target.gets_options, target.follows_rules, len(theirs)
