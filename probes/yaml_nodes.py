"""Parses YAML into PyYAML's nodes, with limits and with tolerance for hand-written files."""

from __future__ import annotations

import re

import yaml

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
# libyaml refuses a line of tabs. A blank after a backslash may be an escape in a quoted value.
_TRAILING = re.compile(r"(?m)(?:^|(?<=[^\\\s]))[^\S\n]+$")


class TooDeepError(Exception):
    def __init__(self, line: int) -> None:
        self.line = line


def compose(text: str, spaces: str, max_depth: int) -> list[yaml.Node]:
    """The documents that are not empty. Outside quotes, each character of `spaces` counts as a space.

    No YAML parser takes the no-break spaces that text copied from a web page is indented with.
    """
    as_spaces = str.maketrans(spaces, " " * len(spaces))
    text = re.sub(f"(?m)^[ {spaces}]+", lambda indent: " " * len(indent[0]), _TRAILING.sub("", text))
    plain = text.translate(as_spaces)
    _check_depth(plain, max_depth)
    if plain != text:
        plain = _with_quoted_values(plain, text)
    return [node for node in yaml.compose_all(plain, _Loader) if not is_null(node)]


def is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def is_merge(key: yaml.Node, value: yaml.Node) -> bool:
    return key.tag == "tag:yaml.org,2002:merge" and isinstance(value, yaml.CollectionNode)


def _check_depth(text: str, limit: int) -> None:
    """Raises TooDeepError. Checks the event stream, as libyaml's composer recurses in C without a limit."""
    depth = 0
    for event in yaml.parse(text, _Loader):
        depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
        if depth > limit:
            raise TooDeepError(event.start_mark.line + 1 if event.start_mark else 1)


def _with_quoted_values(plain: str, written: str) -> str:
    """`plain`, with each quoted value as it was written. Both texts have the same length."""
    characters = list(plain)
    for token in yaml.scan(plain, _Loader):
        if isinstance(token, yaml.ScalarToken) and token.style in ("'", '"'):
            span = slice(token.start_mark.index, token.end_mark.index)
            characters[span] = written[span]
    return "".join(characters)
