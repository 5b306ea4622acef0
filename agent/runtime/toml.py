"""Ways to change one key in TOML text, on tomlkit's tree, which keeps comments and layout.

TOML opens a table by a header, by a header below it, by a dotted key or inline, and each forbids some
ways of adding to it. tomlkit writes some of what is forbidden, so this module only proposes, and the
caller takes the first draft that a strict parser reads as intended.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import tomlkit
from tomlkit.container import Container
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import AoT, Comment, Item, Key, Table, Whitespace

from probes.document import MAX_DEPTH

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Keys = tuple[str, ...]
Tree = dict[str, Any]

Body = list[tuple[Key | None, Item]]

_STRING_OR_COMMENT = re.compile(
    r'''(?s)"""(?:[^"\\]|\\.|"(?!""))*"{0,5}|"(?:[^"\\\n]|\\.)*"?|'''
    r"""'''(?:[^']|'(?!''))*'{0,5}|'[^'\n]*'?|#[^\n]*"""
)
_DEEP_KEY = re.compile(rf"(?:\.[-\w \t]*){{{MAX_DEPTH + 1}}}")


def parse_toml(text: str) -> Tree:
    """Parses TOML. Raises RecursionError for a key that is nested too deeply, as tomllib does for arrays."""
    # tomllib's time and memory grow with the square of the number of parts in a dotted key.
    if _DEEP_KEY.search(_STRING_OR_COMMENT.sub("", text)):
        raise RecursionError("a dotted key has too many parts")
    return tomllib.loads(text)


def dotted(keys: Keys) -> str:
    return ".".join(tomlkit.key(key).as_string() for key in keys)


def drafts(text: str, keys: Keys, value: Any) -> Iterator[str]:
    """Yields candidate texts with the key changed, smallest diff first. A value of None removes the key."""
    ended = text.removesuffix("\n") + "\n" if text else ""
    with suppress(TOMLKitError):
        if value is None:
            yield from _removals(ended, keys)
        elif not _has(parse_toml(text), keys):
            yield from _additions(ended, keys, value)
    yield from _in_place(text, keys, value)


def _has(tree: Any, keys: Keys) -> bool:
    return not keys or (isinstance(tree, dict) and keys[0] in tree and _has(tree[keys[0]], keys[1:]))


def _additions(text: str, keys: Keys, value: Any) -> Iterator[str]:
    """Yields drafts that add the key right below a table's header, or at the end of the file.

    A plain assignment through tomlkit may put the key into another table.
    """
    gap = "\n" if text[:-1].rpartition("\n")[2].strip() else ""
    appended = text + gap + tomlkit.dumps(with_key({}, keys, value))
    if isinstance(value, dict):
        yield appended
    document = tomlkit.parse(text)
    tables: dict[Keys, Body] = {(): document.body}
    for path, body, index in _entries(document):
        if isinstance(table := body[index][1], Table) and not table.is_super_table():
            tables[path] = table.value.body
    for depth in reversed(range(len(keys))):
        if (entries := tables.get(keys[:depth])) is not None:
            item = _inline(value)
            item.trivia.indent, item.trivia.trail = _indent(entries) if depth else "", "\n"
            entries.insert(0, (tomlkit.key(keys[depth:]), item))
            yield document.as_string()
            del entries[0]
        if depth == len(keys) - 1:
            yield appended


def _indent(body: Body) -> str:
    """Returns the indentation of a table's first line."""
    for _, item in body[:1]:
        if isinstance(item, Table) and item.is_super_table():
            return item.trivia.indent or _indent(item.value.body)
        if not isinstance(item, Whitespace):
            return item.trivia.indent
    return ""


def _removals(text: str, keys: Keys) -> Iterator[str]:
    """Yields a draft without the key, keeping comment lines.

    tomlkit's `del` on a table would also remove the comments up to the next header.
    """
    document = tomlkit.parse(text)
    for path, body, index in _entries(document):
        if path == keys:
            body[index] = None, tomlkit.ws("".join(_comments(body[index][1])).lstrip("\n"))
    draft = document.as_string()
    # If the last table was removed, also remove the blank line above it.
    yield draft[:-1] if draft.endswith("\n\n") and not text.endswith("\n\n") else draft


def _comments(item: Item) -> Iterator[str]:
    """Yields the comment lines and blank lines inside `item`."""
    if isinstance(item, (Comment, Whitespace)):
        yield item.as_string()
    elif isinstance(item, Table):
        for _, child in item.value.body:
            yield from _comments(child)
    elif isinstance(item, AoT):
        for table in item.body:
            yield from _comments(table)


def _entries(container: Container, above: Keys = ()) -> Iterator[tuple[Keys, Body, int]]:
    """Yields each key's path, body and index. A table written in several places is yielded for each."""
    for index, (key, item) in enumerate(container.body):
        if key is not None:
            yield (*above, key.key), container.body, index
            if isinstance(item, Table):
                yield from _entries(item.value, (*above, key.key))


def _in_place(text: str, keys: Keys, value: Any) -> Iterator[str]:
    """Yields drafts that change the key itself or, failing that, rewrite a parent table inline."""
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
