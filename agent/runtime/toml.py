"""Ways to change one key in TOML text.

TOML opens a table by a header, by a header below it, by a dotted key or inline, and each forbids some
ways of adding to it. tomlkit keeps comments but reads and writes some of what is forbidden, so this
module only proposes, and the caller takes the first draft that a strict parser reads as intended.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.exceptions import TOMLKitError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Keys = tuple[str, ...]
Tree = dict[str, Any]

_MAX_LINES_TRIED = 50


def parse_toml(text: str) -> Tree:
    return tomllib.loads(text)


def dotted(keys: Keys) -> str:
    return ".".join(tomlkit.key(key).as_string() for key in keys)


def drafts(text: str, keys: Keys, value: Any) -> Iterator[str]:
    """The smallest diff first. A value of None removes the key."""
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")] if text else []
    yield from _removals(lines, keys) if value is None else _additions(lines, keys, value)
    yield from _in_place(text, keys, value)


def _additions(lines: list[str], keys: Keys, value: Any) -> Iterator[str]:
    gap = "\n" if lines and lines[-1].strip() else ""
    appended = "".join(lines) + gap + tomlkit.dumps(with_key({}, keys, value))
    if isinstance(value, dict):
        yield appended
    headers = {(): 0} | {table: row for row, line in enumerate(lines, 1) if (table := _header(line))}
    for depth in reversed(range(len(keys))):
        if (row := headers.get(keys[:depth])) is not None:
            below = "".join(lines[row : row + 1]) if row else ""
            indent = below[: len(below) - len(below.lstrip(" \t"))]
            line = f"{indent}{dotted(keys[depth:])} = {_inline(value).as_string()}\n"
            yield "".join([*lines[:row], line, *lines[row:]])
        if depth == len(keys) - 1:
            yield appended


def _removals(lines: list[str], keys: Keys) -> Iterator[str]:
    kept: list[str] = []
    inside = False
    for line in lines:
        if table := _header(line):
            inside = table[: len(keys)] == keys
            if inside and kept and not kept[-1].strip():
                kept.pop()
        if not inside or line.lstrip()[:1] in ("", "#"):
            kept.append(line)
    yield "".join(kept)
    rows = [row for row, line in enumerate(lines) if keys[-1] in line.partition("=")[0] and not _header(line)]
    for row in rows[:_MAX_LINES_TRIED]:
        yield "".join(lines[:row] + lines[row + 1 :])


def _header(line: str) -> Keys:
    """Empty for any other line."""
    table: Any = {}
    if line.lstrip().startswith("["):
        with suppress(ValueError):  # a line of an array or of a string
            table = parse_toml(line)
    keys = []
    while table and isinstance(table, dict):
        [(key, table)] = table.items()
        keys.append(key)
    return tuple(keys)


def _in_place(text: str, keys: Keys, value: Any) -> Iterator[str]:
    """Changes the key itself or, failing that, writes anew a table that holds it."""
    for depth in range(len(keys), 0, -1):
        with suppress(TOMLKitError, ValueError, KeyError):
            table: Any = (document := tomlkit.parse(text))
            for key in keys[: depth - 1]:
                table = table[key]
            key, rest = keys[depth - 1], keys[depth:]
            if not rest and value is None:
                del table[key]
            else:
                table[key] = _inline(with_key(table.unwrap(), (key, *rest), value)[key])
            draft = document.as_string()
            if draft.count("#") >= text.count("#"):
                yield draft


def with_key(tree: Tree, keys: Keys, value: Any) -> Tree:
    result = dict(tree)
    if len(keys) > 1:
        result[keys[0]] = with_key(tree.get(keys[0]) or {}, keys[1:], value)
    elif value is None:
        del result[keys[0]]
    else:
        result[keys[0]] = value
    return result


def _inline(value: Any) -> Any:
    if not isinstance(value, dict):
        return tomlkit.item(value)
    table = tomlkit.inline_table()
    table.update({key: _inline(each) for key, each in value.items()})
    return table
