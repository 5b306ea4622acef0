"""Read and edit a runtime's TOML or JSON file, leaving the rest of it as its owner wrote it."""

from __future__ import annotations

import json
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

from agent.runtime.toml import Keys, Tree, dotted, drafts, parse_toml, with_key
from probes.document import MAX_DEPTH, MAX_VALUES, DocumentError, shortened
from probes.root import HostRoot
from probes.text_files import MAX_BYTES, check_size, read_bounded

Syntax = Literal["toml", "json"]

_BOM = "\ufeff"
# Common syntax slips. The runtime rejects them too, so the error names them and they are not tolerated.
_SLIPS = {
    "\xa0": "a no-break space",
    r"\r(?!\n)": "a CR without an LF",
    r",\s*}": "a comma before a closing brace",
    r"(?m)^[ \t]*//": "a // comment",
}


class ConfigFile(Struct, frozen=True, dict=True):
    path: str  # as seen on the host, not from inside the agent's pod
    syntax: Syntax
    data: bytes | None  # None: there is no such file

    @classmethod
    def read(cls, host: HostRoot, path: str, syntax: Syntax) -> ConfigFile:
        try:
            local = host.locate(path)
            if not stat.S_ISREG(local.stat().st_mode):
                raise DocumentError(f"{path}: not a regular file")
        except FileNotFoundError:
            return cls(path, syntax, None)
        data = read_bounded(local, MAX_BYTES)
        check_size(path, data)
        return cls(path, syntax, data)

    @cached_property
    def text(self) -> str:
        data = self.data or b""
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise DocumentError(f"{self.path}:{line}: not UTF-8 text") from None

    @cached_property
    def tree(self) -> Tree:
        try:
            tree = _parse(self.text.removeprefix(_BOM), self.syntax)
        except ValueError as error:
            hints = "".join(f"; it has {what}" for mark, what in _SLIPS.items() if re.search(mark, self.text))
            raise DocumentError(f"{self.path}: not valid {self.syntax.upper()}: {error}{hints}") from None
        except RecursionError:
            tree = None
        if tree is None or _deeper(tree, MAX_DEPTH):
            raise DocumentError(f"{self.path}: nested deeper than the limit of {MAX_DEPTH}")
        return tree

    def table(self, *keys: str) -> Tree:
        """Returns the table at `keys`, or an empty one if it is absent."""
        found = self.tree
        for depth, key in enumerate(keys, 1):
            found = {} if found.get(key) is None else found[key]
            if not isinstance(found, dict):
                raise DocumentError(f"{self.path}: {dotted(keys[:depth])} is a value, where a table belongs")
        return found

    def get(self, keys: Keys) -> Any:
        return self.table(*keys[:-1]).get(keys[-1])

    def put(self, keys: Keys, value: Any) -> ConfigFile:
        """Returns the file with one key set, or removed if `value` is None.

        The result is parsed again, and must differ in that key alone.
        """
        if self.get(keys) == value:
            return self
        if self.syntax == "toml" and _count(self.tree) > MAX_VALUES:  # tomlkit needs about 4 KiB a value
            raise DocumentError(f"{self.path}: more than the limit of {MAX_VALUES} values; edit it by hand")
        expected = with_key(self.tree, keys, value)
        text = self.text.removeprefix(_BOM)
        crlf = 0 < text.count("\r\n") == text.count("\n")
        text = text.replace("\r\n", "\n") if crlf else text
        for draft in [_json_like(text, expected)] if self.syntax == "json" else drafts(text, keys, value):
            whole = _BOM * self.text.startswith(_BOM) + (draft.replace("\n", "\r\n") if crlf else draft)
            result = replace(self, data=whole.encode())
            with suppress(DocumentError):
                if _same(result.tree, expected, keys):
                    return result
        raise DocumentError(
            f"{self.path}: {dotted(keys)} cannot be changed safely in this layout; edit it by hand"
        )


def _parse(text: str, syntax: Syntax) -> Tree:
    if syntax == "toml":
        return parse_toml(text)
    tree = json.loads(text, object_pairs_hook=_unique) if text.strip() else {}
    if not isinstance(tree, dict):
        raise ValueError("expected an object")
    return tree


def _unique(pairs: list[tuple[str, Any]]) -> Tree:
    tree: Tree = {}
    for key, value in pairs:
        if key in tree:
            raise ValueError(f"{shortened(key)!r} is given twice")
        tree[key] = value
    return tree


def _children(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _deeper(value: Any, limit: int) -> bool:
    return limit < 0 or any(_deeper(child, limit - 1) for child in _children(value))


def _count(value: Any) -> int:
    return sum(1 + _count(child) for child in _children(value))


def _same(tree: Tree, expected: Tree, keys: Keys) -> bool:
    """Compares two trees, ignoring empty tables above `keys`.

    A TOML table without a header of its own disappears with its last key.
    """

    def pruned(table: Any, keys: Keys) -> Any:
        if not keys or not isinstance(table, dict) or keys[0] not in table:
            return table
        inner = pruned(table[keys[0]], keys[1:])
        return with_key(table, keys[:1], None if inner == {} else inner)

    return bool(pruned(tree, keys[:-1]) == pruned(expected, keys[:-1]))


def _json_like(text: str, tree: Tree) -> str:
    indent = re.search(r'^([ \t]{1,16})"', text, re.M)
    return json.dumps(tree, indent=indent[1] if indent else 4, ensure_ascii=False) + "\n"
