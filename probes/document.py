"""Read a YAML file that a person typed into a typed structure, or say where and why not.

The wanted type decides what a scalar means, so `mode: off` stays a word and `class: 0300` keeps its
zero. Keys and choices match in any letter case. A no-break space is a space, except in quoted free text.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from functools import cache
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
import yaml
from msgspec import Struct, inspect

from probes.text import safe_name
from probes.text_files import MAX_BYTES, check_size, read_bounded, text_of
from probes.text_files import DocumentError as DocumentError
from probes.yaml_nodes import TooDeepError, compose, is_merge, is_null

MAX_DEPTH = 16
# Both are counted with aliases and merges expanded.
MAX_VALUES = 50_000
MAX_EXPANDED = 8 << 20  # characters, in the values and their dotted keys

_MAX_SHOWN = 200  # characters of a key or a value in a message
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# Cached, because inspecting the types takes longer than reading a profile does.
_type_info: Callable[[type], inspect.Type] = cache(inspect.type_info)

T = TypeVar("T")


class Section(Struct, frozen=True, rename="camel"):
    """Base of every structure that users write or that is stored."""


class Deferred(Section, frozen=True):
    """A placeholder for a value that `decode` skips. `Document.part` returns it for decoding later."""


class Costly(Section, frozen=True):
    """A section with a check that takes too long to repeat on every shipped file at every start."""

    def check(self) -> None:
        """Raises ValueError, which is reported with its place."""


def shaped(
    pattern: str, description: str, *, lower: bool = False, prefix: str = "", spellings: Iterable[str] = ()
) -> msgspec.Meta:
    """Constrains a string, which may start with `prefix`. `description` completes "... is not".

    A value that matches one of `spellings` in another letter case is normalised to that spelling.
    """
    known = {word.lower(): word for word in spellings}
    extra = {"shape": pattern, "lower": lower, "prefix": prefix, "spellings": known}
    return msgspec.Meta(description=description, extra=extra)


def compiled(key: str, pattern: str) -> re.Pattern[str]:
    """Compiles `pattern`, or raises the ValueError that `decode` reports with its place in the file."""
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{key!r} is not a regular expression: {error}") from None


# A list of names, in which `a, b` without brackets is two.
Words = Annotated[tuple[str, ...], msgspec.Meta(extra={"separator": re.compile(r",\s+")})]


def shortened(text: str) -> str:
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    import difflib  # imported late, as it is needed only for error messages

    known = {choice.lower(): choice for choice in choices}
    close = difflib.get_close_matches(shortened(word).lower(), known, n=1, cutoff=cutoff)
    return known[close[0]] if close else None


def suggest(word: str, choices: Iterable[str]) -> str:
    known = dict.fromkeys(choices)
    close = closest(word, known)
    return f"did you mean {close!r}?" if close else f"choose from {', '.join(known)}"


_FIELDS: dict[int, tuple[inspect.StructType, dict[str, inspect.Field], list[inspect.Field]]] = {}


def _fields_of(kind: inspect.StructType) -> tuple[dict[str, inspect.Field], list[inspect.Field]]:
    """All fields by lower-case key, and the required ones. Cached by id, as a StructType has no hash."""
    if id(kind) not in _FIELDS:
        by_key = {field.encode_name.lower(): field for field in kind.fields}
        _FIELDS[id(kind)] = kind, by_key, [field for field in kind.fields if field.required]
    return _FIELDS[id(kind)][1:]


def _below(node: yaml.Node) -> Iterator[yaml.Node]:
    """Yields the node and every value nested in it. An alias of an enclosing node makes this endless."""
    waiting = [node]
    while waiting:
        yield (each := waiting.pop())
        if isinstance(each, yaml.MappingNode):
            waiting += (value for _, value in each.value)
        elif isinstance(each, yaml.SequenceNode):
            waiting += each.value


class Document:
    _SYNTAX = "YAML"
    _SPACES = "\xa0"  # what else counts as a space outside quotes

    def __init__(self, source: str, data: bytes) -> None:
        self.source = source
        self._values = self._characters = 0
        self._lines: dict[str, int] = {}
        self._deferred: dict[str, yaml.Node] = {}
        self._prefix = ""  # for a document from `part`, its dotted key in the parent
        self._top = self._parse(data)

    @classmethod
    def read(cls, path: Path) -> Document:
        return cls(str(path), read_bounded(path, MAX_BYTES))

    @property
    def empty(self) -> bool:
        """Whether the file has only blank lines, comments or `---`. An explicit `{}` is not empty."""
        return self._top is None

    def peek(self, key: str) -> str | None:
        """The text of a top-level scalar. Works before `decode`."""
        if isinstance(self._top, yaml.MappingNode):
            for name, value, _ in self._pairs(self._top, ""):
                if name.value.strip().lower() == key and isinstance(value, yaml.ScalarNode):
                    return str(value.value).strip()
        return None

    def peek_flag(self, key: str) -> bool | None:
        return _BOOLEANS.get((self.peek(key) or "").lower())

    def has_value(self, *keys: str) -> bool:
        """Whether there is a non-null value at this path of keys. Works before `decode`."""
        node = self._top
        for key in keys:
            pairs = self._pairs(node, "") if isinstance(node, yaml.MappingNode) else ()
            node = next(
                (value for name, value, _ in pairs if name.value.strip().lower() == key.lower()), None
            )
        return node is not None and not is_null(node)

    @property
    def is_single_value(self) -> bool:
        return isinstance(self._top, yaml.ScalarNode)

    @property
    def has_empty_value(self) -> bool:
        """Whether any value, at any depth, is null. `decode` treats such a key as left out."""
        return self._top is not None and any(map(is_null, _below(self._top)))

    def has_key(self, key: str) -> bool:
        """Whether the top level has this key. Works before `decode`."""
        pairs = self._pairs(self._top, "") if isinstance(self._top, yaml.MappingNode) else ()
        return any(name.value.strip().lower() == key.lower() for name, _, _ in pairs)

    def has_read(self, place: str) -> bool:
        """Whether `decode` has visited this dotted key."""
        return place in self._lines

    def places_of(self, key: str) -> list[str]:
        """The dotted keys of a decoded list's entries, such as `key[0]`. Null entries are left out."""
        return [place for place in self._lines if re.fullmatch(rf"{re.escape(key)}\[[0-9]+\]", place)]

    def part(self, place: str) -> Document:
        """A `Deferred` value as a document of its own, which is empty if the value was left out."""
        part = copy.copy(self)
        part._top, part._prefix, part._deferred = self._deferred.get(place), place, {}
        part._lines = {"": self._lines[place]} if place in self._lines else {}
        return part

    def decode(self, kind: type[T], base: T | None = None) -> T:
        """Decodes into `kind`. What the file leaves out comes from `base`: mappings merge, lists replace."""
        self._values = self._characters = 0
        top = self._top or yaml.MappingNode("", [])
        result: T = self._decode(top, _type_info(kind), "", base)
        return result

    def error(self, place: str, cause: str) -> DocumentError:
        """An error at the dotted key `place`, with its line number if `decode` has visited it."""
        line = f":{self._lines[place]}" if place in self._lines else ""
        place = ".".join(filter(None, (self._prefix, place.lstrip("."))))
        key = f"{safe_name(shortened(place))}: " if place else ""
        return DocumentError(f"{self.source}{line}: {key}{cause}")

    def nearest(self, place: str) -> str:
        """The longest prefix of the dotted key `place` that `decode` has visited."""
        starts = (place[: found.start()] for found in re.finditer(r"[.\[]|$", place))
        return max(filter(self.has_read, starts), key=len, default="")

    def error_near(self, place: str, cause: str) -> DocumentError:
        """Like `error`, with the line of the nearest enclosing key if the file does not have `place`."""
        if near := self.nearest(place):
            self._lines[place] = self._lines[near]
        return self.error(place, cause)

    def _parse(self, data: bytes) -> yaml.Node | None:
        check_size(self.source, data)
        text = text_of(self.source, data)
        try:
            nodes = compose(self._as_yaml(text), self._SPACES, MAX_DEPTH)
        except TooDeepError as error:
            cause = f"nested deeper than the limit of {MAX_DEPTH}"
            raise DocumentError(f"{self.source}:{error.line}: {cause}") from None
        except yaml.MarkedYAMLError as error:
            row = error.problem_mark.line if error.problem_mark else 0
            slip = self._slip(text.split("\n"), row)
            raise self._syntax_error(*slip or (row, str(error.problem))) from None
        except yaml.YAMLError as error:
            raise self.error("", f"not valid {self._SYNTAX}: {' '.join(str(error).split())}") from None
        if len(nodes) > 1:
            raise self._syntax_error(nodes[1].start_mark.line, "a second document follows `---`")
        return nodes[0] if nodes else None

    def _as_yaml(self, text: str) -> str:
        """Converts the text to YAML, in a subclass for another syntax. Every line must keep its number."""
        return text

    def _slip(self, lines: list[str], row: int) -> tuple[int, str] | None:
        """The row and the plain cause of a common mistake, given the row at which the parser failed."""
        tabbed = row < len(lines) and lines[row].lstrip(" \xa0").startswith("\t")
        return (row, "indent with spaces, not tabs") if tabbed else None

    def _syntax_error(self, row: int, cause: str) -> DocumentError:
        return DocumentError(f"{self.source}:{row + 1}: not valid {self._SYNTAX}: {cause}")

    def _count(self, place: str, *nodes: yaml.Node) -> None:
        """Enforces the size limits. An entry counts again each time that an alias leads to it."""
        self._values += 1
        self._characters += len(place) + sum(len(n.value) for n in nodes if isinstance(n, yaml.ScalarNode))
        if self._values > MAX_VALUES:
            raise self.error("", f"more than the limit of {MAX_VALUES} values")
        if self._characters > MAX_EXPANDED:
            raise self.error("", f"expands to more than the limit of {MAX_EXPANDED >> 20} MiB")

    def _decode(self, node: yaml.Node, kind: inspect.Type, place: str, base: Any = None) -> Any:
        if isinstance(kind, inspect.UnionType):  # only ever `X | None`
            kind = next(each for each in kind.types if not isinstance(each, inspect.NoneType))
        if isinstance(kind, inspect.StructType) and kind.cls is Deferred:
            return self._defer(node, place)
        if isinstance(kind, inspect.StructType):
            return self._struct(node, kind, place, base)
        if isinstance(kind, inspect.DictType):
            return self._of_length(self._mapping(node, kind, place, base or {}), kind, place)
        if isinstance(kind, inspect.VarTupleType):
            return self._of_length(tuple(self._items(node, kind, place)), kind, place)
        if isinstance(kind, inspect.Metadata) and (separator := (kind.extra or {}).get("separator")):
            return tuple(
                word for text in self._decode(node, kind.type, place) for word in separator.split(text)
            )
        if not isinstance(node, yaml.ScalarNode):
            raise self.error(place, "expected a single value, not a list or a mapping")
        return self._scalar(node.value.strip(), kind, place)

    def _of_length(self, entries: Sized, kind: inspect.DictType | inspect.VarTupleType, place: str) -> Sized:
        if kind.min_length and len(entries) < kind.min_length:
            raise self.error(place, f"has {len(entries)} entries, and needs at least {kind.min_length}")
        if kind.max_length is not None and len(entries) > kind.max_length:
            raise self.error(place, f"has {len(entries)} entries, more than the limit of {kind.max_length}")
        return entries

    def _defer(self, node: yaml.Node, place: str) -> Deferred:
        """Keeps the node for `part`. Its values are counted now, so that the limits cover the whole file."""
        self._deferred[place] = node
        for each in _below(node):
            self._count(place, each)
        return Deferred()

    def _enter(self, place: str, node: yaml.Node) -> str:
        self._lines[place] = node.start_mark.line + 1
        return place

    def _items(self, node: yaml.Node, kind: inspect.VarTupleType, place: str) -> Iterator[Any]:
        for index, item in enumerate(node.value if isinstance(node, yaml.SequenceNode) else [node]):
            self._count(place, item)
            if not is_null(item):
                yield self._decode(item, kind.item_type, self._enter(f"{place}[{index}]", item))

    def _pairs(self, node: yaml.Node, place: str) -> Iterator[tuple[yaml.ScalarNode, yaml.Node, yaml.Node]]:
        """Key, value and the mapping that has them: `node`, then those that `<<` merges, by precedence.

        PyYAML's own merging copies every pair, so that a few lines can take all memory.
        """
        waiting, visited = [node], set()
        while waiting:
            if (mapping := waiting.pop()) in visited:
                continue
            visited.add(mapping)
            if not isinstance(mapping, yaml.MappingNode) or not all(
                isinstance(key, yaml.ScalarNode) for key, _ in mapping.value
            ):
                raise self.error(self._enter(place, mapping), "expected `key: value` lines")
            merged = []
            for key, value in mapping.value:
                if is_merge(key, value):
                    for other in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                        self._count(place)
                        merged.append(other)
                else:
                    yield key, value, mapping
                self._count(place, key, value)
            waiting += reversed(merged)

    def _is_first(
        self, seen: dict[Any, yaml.Node], name: Any, mapping: yaml.Node, place: str, key: yaml.Node
    ) -> bool:
        """Records the key. Returns False for an overridden merged key, and raises for a duplicate."""
        if name not in seen:
            seen[name] = mapping
            self._enter(place, key)
            return True
        if seen[name] is mapping:
            raise self.error(self._enter(place, key), "given twice")
        return False

    def _unknown_key(self, place: str, word: str, known: Collection[str], given: Collection[str]) -> None:
        """Raises; a subclass may return to ignore the key. `given` has the mapping's keys in lower case."""
        raise self.error(place, f"unknown key; {suggest(word, known)}")

    def _struct(self, node: yaml.Node, kind: inspect.StructType, place: str, base: Any) -> Any:
        fields, required = _fields_of(kind)
        values = msgspec.structs.asdict(base) if base is not None else {}
        pairs = list(self._pairs(node, place))
        seen: dict[str, yaml.Node] = {}
        for key, value, mapping in pairs:
            word = key.value.strip()
            field = fields.get(word.lower())
            here = f"{place}.{field.encode_name if field else word}".lstrip(".")
            if field is None:
                given = {key.value.strip().lower() for key, _, _ in pairs}
                self._unknown_key(self._enter(here, key), word, [f.encode_name for f in kind.fields], given)
            elif self._is_first(seen, field.name, mapping, here, key) and not is_null(value):
                values[field.name] = self._decode(value, field.type, here, values.get(field.name))
        for field in required:
            if field.name not in values:
                raise self.error(place, f"the key {field.encode_name!r} is required")
        try:
            section = kind.cls(**values)
            if isinstance(section, Costly):
                section.check()
            return section
        except ValueError as error:
            raise self.error(place, str(error)) from None

    def _mapping(self, node: yaml.Node, kind: inspect.DictType, place: str, base: dict[Any, Any]) -> Any:
        values = dict(base)
        seen: dict[Any, yaml.Node] = {}
        for key, value, mapping in self._pairs(node, place):
            written = f"{place}.{key.value}"
            self._lines.setdefault(written, key.start_mark.line + 1)
            name = self._scalar(key.value.strip().replace("\xa0", " "), kind.key_type, written)
            here = f"{place}.{name}"
            if self._is_first(seen, name, mapping, here, key) and not is_null(value):
                values[name] = self._decode(value, kind.value_type, here, values.get(name))
        return values

    def _scalar(self, text: str, kind: inspect.Type, place: str) -> Any:
        if isinstance(kind, inspect.Metadata):
            extra = kind.extra or {}
            value = (
                (text.lower() if extra["lower"] else text).removeprefix(extra["prefix"]).replace("\xa0", " ")
            )
            if not re.fullmatch(extra["shape"], value):
                description = (kind.extra_json_schema or {})["description"]
                raise self.error(place, f"{shortened(text)!r} is not {description}")
            return extra["spellings"].get(value.lower(), value)
        if isinstance(kind, inspect.LiteralType):
            choices = {str(choice).lower(): choice for choice in kind.values}
            if text.lower() not in choices:
                advice = suggest(text, map(str, kind.values))
                raise self.error(place, f"unknown value {shortened(text)!r}; {advice}")
            return choices[text.lower()]
        if isinstance(kind, inspect.BoolType):
            if text.lower() not in _BOOLEANS:
                raise self.error(place, f"{shortened(text)!r} is not true or false")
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
        raise self.error(place, f"{shortened(text)!r} is not a {'whole ' * whole}number from {low} to {high}")
