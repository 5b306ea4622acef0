"""Read a YAML file that a person typed into a typed structure, or say where and why not.

The wanted type decides what a scalar means, so `mode: off` stays a word and `class: 0300` keeps its
zero. Keys and choices match in any letter case.
"""

from __future__ import annotations

import codecs
import difflib
import re
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import yaml
from msgspec import Struct, inspect

MAX_BYTES = 256 << 10
MAX_DEPTH = 16
MAX_VALUES = 50_000  # counted with aliases expanded

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# It takes longer than reading a profile does.
_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)

T = TypeVar("T")


class DocumentError(Exception):
    """Names the file, the place and the cause."""


class Section(Struct, frozen=True, rename="camel"):
    """Base of every structure that users write or that is stored."""


def shaped(pattern: str, description: str, *, lower: bool = False) -> msgspec.Meta:
    """Constrains a string. `description` completes "... is not" in the error."""
    return msgspec.Meta(description=description, extra={"shape": re.compile(pattern), "lower": lower})


def suggest(word: str, choices: Iterable[str]) -> str:
    known = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f"did you mean {known[close[0]]!r}?" if close else f"choose from {', '.join(known.values())}"


def read_bounded(path: Path, limit: int) -> bytes:
    """At most one byte past `limit`, so that the parser can tell a file that is too large."""
    try:
        with path.open("rb") as file:
            return file.read(limit + 1)
    except OSError as error:
        raise DocumentError(f"{path}: {error.strerror}") from None


def check_size(source: str, data: bytes, limit: int = MAX_BYTES) -> None:
    if len(data) > limit:
        size = f"{limit >> 10} KiB" if limit % (1 << 20) else f"{limit >> 20} MiB"
        raise DocumentError(f"{source}: larger than the limit of {size}")


def file_stamp(path: Path) -> tuple[int, int, int] | None:
    """Changes with the file, also when a ConfigMap's symlink is switched to another."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def decode_text(source: str, data: bytes) -> str:
    """With plain line ends and spaces, whichever editor or web page it came from."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-16" if utf16 else "utf-8-sig")).replace("\xa0", " ")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise DocumentError(f"{source}:{line}: not UTF-8 text") from None


class Document:
    def __init__(self, source: str, data: bytes) -> None:
        self.source = source
        self._values = 0
        self._lines: dict[str, int] = {}
        self._top = self._parse(data)

    @classmethod
    def read(cls, path: Path) -> Document:
        return cls(str(path), read_bounded(path, MAX_BYTES))

    @property
    def empty(self) -> bool:
        """It has no values: only blank lines, comments or `---`. An explicit `{}` is not empty."""
        return self._top is None

    def peek(self, key: str) -> str | None:
        """A top-level scalar, before the type of the whole is known."""
        pairs = self._top.value if isinstance(self._top, yaml.MappingNode) else ()
        for name, value in pairs:
            if str(name.value).strip().lower() == key and isinstance(value, yaml.ScalarNode):
                return str(value.value).strip()
        return None

    def decode(self, kind: type[T], base: T | None = None) -> T:
        """What the file leaves out comes from `base`: mappings merge, lists replace."""
        top = self._top or yaml.MappingNode("", [])
        result: T = self._decode(top, _type_info(kind), "", base)
        return result

    def error(self, place: str, cause: str) -> DocumentError:
        """`place` is a dotted key. Its line is known once `decode` has passed it."""
        line = f":{self._lines[place]}" if place in self._lines else ""
        return DocumentError(f"{self.source}{line}: {place + ': ' if place else ''}{cause}")

    def _parse(self, data: bytes) -> yaml.Node | None:
        check_size(self.source, data)
        lines = [line.rstrip() for line in decode_text(self.source, data).split("\n")]
        text = "\n".join(lines)
        try:
            self._check_depth(text)
            node: yaml.Node | None = yaml.compose(text, _Loader)
        except yaml.MarkedYAMLError as error:
            row = error.problem_mark.line if error.problem_mark else 0
            tabbed = row < len(lines) and lines[row].lstrip(" ").startswith("\t")
            cause = "indent with spaces, not tabs" if tabbed else error.problem
            raise DocumentError(f"{self.source}:{row + 1}: not valid YAML: {cause}") from None
        except yaml.YAMLError as error:
            raise self.error("", f"not valid YAML: {' '.join(str(error).split())}") from None
        return None if node is None or _is_null(node) else node

    def _check_depth(self, text: str) -> None:
        depth = 0
        for event in yaml.parse(text, _Loader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                line = event.start_mark.line + 1 if event.start_mark else 1
                raise DocumentError(f"{self.source}:{line}: nested deeper than the limit of {MAX_DEPTH}")

    def _decode(self, node: yaml.Node, kind: inspect.Type, place: str, base: Any = None) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise self.error("", f"more than the limit of {MAX_VALUES} values")
        if isinstance(kind, inspect.UnionType):  # only ever `X | None`
            kind = next(each for each in kind.types if not isinstance(each, inspect.NoneType))
        if isinstance(kind, inspect.StructType):
            return self._struct(node, kind, place, base)
        if isinstance(kind, inspect.DictType):
            return self._mapping(node, kind, place, base or {})
        if isinstance(kind, inspect.VarTupleType):
            items = node.value if isinstance(node, yaml.SequenceNode) else [node]
            return tuple(
                self._decode(item, kind.item_type, self._enter(f"{place}[{index}]", item))
                for index, item in enumerate(items)
                if not _is_null(item)
            )
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(place, "expected a single value, not a list or a mapping")
        return self._scalar(node.value.strip(), kind, place)

    def _enter(self, place: str, node: yaml.Node) -> str:
        self._lines[place] = node.start_mark.line + 1
        return place

    def _pairs(self, node: yaml.Node, place: str) -> list[tuple[yaml.ScalarNode, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode) or not all(
            isinstance(key, yaml.ScalarNode) for key, _ in node.value
        ):
            raise self.error(self._enter(place, node), "expected `key: value` lines")
        return list(node.value)

    def _struct(self, node: yaml.Node, kind: inspect.StructType, place: str, base: Any) -> Any:
        fields = {field.encode_name.lower(): field for field in kind.fields}
        values = msgspec.structs.asdict(base) if base is not None else {}
        seen = set()
        for key, value in self._pairs(node, place):
            word = key.value.strip()
            field = fields.get(word.lower())
            here = self._enter(f"{place}.{field.encode_name if field else word}".lstrip("."), key)
            if field is None:
                raise self.error(here, f"unknown key; {suggest(word, (f.encode_name for f in kind.fields))}")
            if field.name in seen:
                raise self.error(here, "given twice")
            seen.add(field.name)
            if not _is_null(value):
                values[field.name] = self._decode(value, field.type, here, values.get(field.name))
        for field in kind.fields:
            if field.required and field.name not in values:
                raise self.error(place, f"the key {field.encode_name!r} is required")
        try:
            return kind.cls(**values)
        except ValueError as error:
            raise self.error(place, str(error)) from None

    def _mapping(self, node: yaml.Node, kind: inspect.DictType, place: str, base: dict[Any, Any]) -> Any:
        values, seen = dict(base), set()
        for key, value in self._pairs(node, place):
            name = self._scalar(key.value.strip(), kind.key_type, self._enter(f"{place}.{key.value}", key))
            here = self._enter(f"{place}.{name}", key)
            if name in seen:
                raise self.error(here, "given twice")
            seen.add(name)
            if not _is_null(value):
                values[name] = self._decode(value, kind.value_type, here, values.get(name))
        return values

    def _scalar(self, text: str, kind: inspect.Type, place: str) -> Any:
        if isinstance(kind, inspect.Metadata):
            extra = kind.extra or {}
            value = text.lower() if extra["lower"] else text
            if not extra["shape"].fullmatch(value):
                raise self.error(place, f"{text!r} is not {(kind.extra_json_schema or {})['description']}")
            return value
        if isinstance(kind, inspect.LiteralType):
            choices = {str(choice).lower(): choice for choice in kind.values}
            if text.lower() not in choices:
                raise self.error(place, f"unknown value {text!r}; {suggest(text, map(str, kind.values))}")
            return choices[text.lower()]
        if isinstance(kind, inspect.BoolType):
            if text.lower() not in _BOOLEANS:
                raise self.error(place, f"{text!r} is not true or false")
            return _BOOLEANS[text.lower()]
        if isinstance(kind, (inspect.IntType, inspect.FloatType)):
            return self._number(text, kind, place)
        return text

    def _number(self, text: str, kind: inspect.IntType | inspect.FloatType, place: str) -> float:
        whole = isinstance(kind, inspect.IntType)
        low, high = kind.ge or 0, kind.le or 1_000_000
        if (
            re.fullmatch(r"[0-9]{1,9}" + ("" if whole else r"(\.[0-9]+)?"), text)
            and low <= float(text) <= high
        ):
            return int(text) if whole else float(text)
        raise self.error(place, f"{text!r} is not a {'whole ' * whole}number from {low} to {high}")


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"
