"""Fits prose and tables to the terminal, and breaks no word to do so. A pipe gets whole lines, for grep."""

from __future__ import annotations

import os
import re
import sys
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderableType
    from rich.text import Text

Json = dict[str, Any]

COLOURS = {
    **dict.fromkeys(("ready", "loaded", "yes", "ok", "pass"), "green"),
    **dict.fromkeys(("waiting", "would-load", "warning", "degraded"), "yellow"),
    **dict.fromkeys(("failed", "fail", "error", "no", "broken", "missing"), "red"),
}
_GAP = "  "  # between columns
_EMPTY = "-"
_WORD = re.compile(r"(?:`[^`]*`|\S)+")  # a command in backticks is one word, so that it can be copied
_SHELL_WORD = re.compile(r"""(?:'[^']*'|"[^"]*"|\S)+""")
_CONTINUED = " \\"


def printable(text: object) -> str:
    """Replaces unprintable characters by "?", so that a host or a snapshot cannot send terminal escapes."""
    if (whole := str(text)).isprintable():
        return whole
    return "".join(character if character.isprintable() else "?" for character in whole)


def terminal_width(*, err: bool = False) -> int | None:
    """The width of stdout's terminal, or of stderr's with `err`. None for a pipe or a file."""
    stream = sys.stderr if err else sys.stdout
    if not stream.isatty():
        return None
    stated = os.environ.get("COLUMNS", "")
    # A serial console, or a container's terminal that has just opened, reports 0 columns.
    return (int(stated) if stated.isdecimal() else 0) or os.get_terminal_size(stream.fileno()).columns or 80


def _length(text: str) -> int:
    """The text's width in terminal columns. A Chinese character takes two."""
    if text.isascii():
        return len(text)
    return sum(1 + (unicodedata.east_asian_width(character) in ("W", "F")) for character in text)


def fill(words: Iterable[str], width: int | None, first: str, rest: str, gap: str = " ") -> Iterator[str]:
    """Lines that start with `first`, then with `rest`. Only a single word can make one wider than `width`."""
    line, before = first, ""
    for word in words:
        if width is None or (_length(line + before + word) <= width and not line.endswith(_CONTINUED)):
            line += before + word
        else:
            if line.strip():
                yield line.rstrip()
            line = rest[: max(0, width - _length(word))] + word  # shrink the indent to fit a long word
        before = gap
    yield line.rstrip()


def _words(text: str, width: int, indent: int) -> Iterator[str]:
    """Splits text into words. A command wider than the terminal is split with shell line continuations."""
    for word in _WORD.findall(text):
        if _length(word) <= width:
            yield word
        else:
            *parts, last = fill(_SHELL_WORD.findall(word), width - indent - len(_CONTINUED), "", "")
            yield from (*(part + _CONTINUED for part in parts), last)


def wrap(text: object, width: int | None, indent: str = "") -> list[str]:
    """Wraps text after `indent`. Later lines align after a label in `indent`, or are indented two more."""
    text, indent = printable(text), printable(indent)
    if width is None or _length(indent + text) <= width:
        return [indent + text]
    rest = " " * _length(indent) if indent.strip() else f"{indent}  "
    return list(fill(_words(text, width, len(rest)), width, indent, rest))


def say(text: object, indent: str = "", *, err: bool = False) -> None:
    """Prints a line of prose, sanitised, and wrapped if it goes to a terminal."""
    click.echo("\n".join(wrap(text, terminal_width(err=err), indent)), err=err)


def warn(text: object) -> None:
    say(f"warning: {text}", err=True)


def print_error(text: str) -> None:
    """Prints an error to stderr, keeping its line breaks: a remedy may follow on separate lines."""
    for line in f"error: {text}".strip().split("\n"):
        say(line, err=True)


def _column_widths(columns: Sequence[Sequence[str]], width: int | None) -> list[int]:
    """The width of each column, given as its header and then its cells. A width of 0 hides the column.

    The first column is never narrowed. The middle ones are narrowed as needed, widest first, and the last
    gets the remaining room.
    """
    widths = [max(map(_length, column)) for column in columns]
    last = len(columns) - 1
    if width is None or last == 0:
        return widths
    for index in (*sorted(range(1, last), key=lambda each: -widths[each]), last):
        room = width - sum(each + len(_GAP) for n, each in enumerate(widths[:last]) if each and n != index)
        if widths[index] > room:
            header, *cells = columns[index]
            fitting = [_length(cell) for cell in cells if cell != _EMPTY and _length(cell) <= room]
            widths[index] = max(len(header), *fitting) if fitting and len(header) <= room else 0
    return widths


def _styled(cell: str, *, is_header: bool) -> str:
    if is_header:
        return click.style(cell, bold=True)
    return click.style(cell, fg=COLOURS[cell]) if cell in COLOURS else cell


class _Grid:
    """A table in which a cell that has no room goes below its row, after the name of its column."""

    def __init__(self, headers: str, rows: Iterable[Sequence[object]]) -> None:
        self._names = printable(headers).split()
        self._rows = [[_EMPTY if cell in (None, "") else printable(cell) for cell in row] for row in rows]

    def lines(self, width: int | None) -> Iterator[str]:
        """The table's lines, with ANSI style codes."""
        widths = _column_widths(list(zip(self._names, *self._rows, strict=True)), width)
        for row in (self._names, *self._rows):
            line, below = "", []
            for name, cell, room in zip(self._names, row, widths, strict=True):
                shown = cell if _length(cell) <= room else ""
                if room:
                    line += (
                        _styled(shown, is_header=row is self._names) + " " * (room - _length(shown)) + _GAP
                    )
                if not shown and cell != _EMPTY and row is not self._names:
                    below += wrap(cell, width, f"  {name.lower()}: ")
            yield line.rstrip()
            yield from below

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        from rich.text import Text

        return map(Text.from_ansi, self.lines(options.max_width))


class _Prose:
    def __init__(self, text: str) -> None:
        self._text = text

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Text]:
        from rich.text import Text

        return map(Text, wrap(self._text, options.max_width))


def prose(text: str) -> RenderableType:
    """What `say` prints, for a live view."""
    return _Prose(text)


def grid(headers: str, rows: Iterable[Sequence[object]]) -> RenderableType:
    """What `table` prints, for a live view. It is laid out each time it is drawn, so it follows a resize."""
    return _Grid(headers, rows)


def table(headers: str, rows: Iterable[Sequence[object]]) -> None:
    lines = _Grid(headers, rows).lines(terminal_width())
    click.echo("\n".join(lines), color=False if os.environ.get("NO_COLOR") else None)
