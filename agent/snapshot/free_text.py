"""Removes secrets from free text that reports show, such as a hold's reason or modprobe's output.

Free text has no fields to put on an allowlist, so secrets are found by their shape and by their origin.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from agent.snapshot.redact import Redactor
from probes.recording import Entry

REDACTED = "redacted"
_SHORTEST_SECRET = 4

_VALUE = r"""(?:"[^"]*"|'[^']*'|\S+)"""
_SECRET_WORD = "password|passwd|passphrase|secret|token|credentials?"
# In each pattern, group 1 is kept and the rest of the match is redacted.
_SECRETS = tuple(
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?<!unix)(://)[^\s'\"]+",
        r"(?<![\w.%+-])()[\w.%+-]+:[^\s/@]{1,256}(?=@(?!sha[0-9]+:))",  # user:password@host
        rf"(\b(?:bearer|authorization:(?:\s*(?:basic|bearer|token))?)\s+){_VALUE}",
        rf"((?:{_SECRET_WORD}|(?:api|access|licen[cs]e)[-_ ]?key)[\"']?(?:\s*=\s*|:\s+)){_VALUE}",
        rf"((?:key|pass|pwd?|auth|cookie|licen[cs]e)=){_VALUE}",
        rf"((?<!\S)(?:--)?(?:{_SECRET_WORD})(?::|\s+(?:is\s+)?)){_VALUE}",
        # The name of a variable or a flag, then a space.
        rf"((?:(?:_|(?<!\S)--[\w-]{{1,64}})(?:{_SECRET_WORD})|(?-i:{_SECRET_WORD.upper()}|_KEY)"
        rf"|(?:api|access|secret|private|licen[cs]e)[-_]?key)\s+(?:is\s+)?){_VALUE}",
        r"""((?<!\S)(?:-[a-z]{0,8}u\s*|--(?:proxy-)?user[=\s]\s*))"""  # curl's user:password
        r"""(?:"[^":]*:[^"]*"|'[^':]*:[^']*'|[^\s:]+:\S+)""",
        r"(?<![\w-])()(?-i:eyJ[\w-]{8,}\.[\w.-]+)",  # a JSON web token
        r"(install command ').*?(?=' for module|$)",  # kmod quotes a rule that failed
        r"(: `).{0,1024}(?=' (?:invalid|too large) for parameter)",  # the kernel quotes a bad value
    )
)
# Letters and digits in a longer run than any word has, as in most access keys.
_RANDOM = re.compile(r"(?<![A-Za-z0-9])(?<!sha256:)(?=[A-Za-z]*[0-9])(?=[0-9]*[A-Za-z])[A-Za-z0-9]{20,}")
# The keys of snapshot.json below which strings are written by people and other programs.
_FREE_TEXT = frozenset(
    (
        *("message", "remedy", "evidence", "line", "progress", "errors", "listeners", "faults"),
        *("holds", "nodeAnnotations", "token", "tokens", "owner", "name"),
    )
)


def without_secrets(text: str) -> str:
    for pattern in _SECRETS:
        text = pattern.sub(rf"\g<1>{REDACTED}", text)
    return text


def map_strings(tree: Any, change: Callable[[tuple[str, ...], str], str], keys: tuple[str, ...] = ()) -> Any:
    """Returns a JSON tree with each string replaced by `change(keys that lead to it, string)`."""
    if isinstance(tree, dict):
        return {key: map_strings(value, change, (*keys, key)) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return [map_strings(value, change, keys) for value in tree]
    return change(keys, tree) if isinstance(tree, str) else tree


class Scrubber:
    """Removes secrets from the agent's own data in a snapshot, snapshot.json."""

    def __init__(
        self, withheld: Collection[str], kept: Mapping[str, Entry], redactor: Redactor | None
    ) -> None:
        """Evidence loses the `withheld` words, except those that appear in the `kept` files anyway."""
        self._withheld = sorted(
            (word for word in withheld if len(word) >= _SHORTEST_SECRET), key=lambda word: (-len(word), word)
        )
        self._kept = kept
        self._redactor = redactor

    def scrub(self, tree: Any) -> Any:
        return map_strings(tree, self._string)

    def _string(self, keys: tuple[str, ...], text: str) -> str:
        text = without_secrets(text)
        if "evidence" in keys:
            for word in self._withheld:
                if word in text and not self._is_kept(word):
                    text = re.sub(_whole(word), REDACTED, text)
        if _FREE_TEXT.isdisjoint(keys) and keys[-2:] != ("reload", "failure"):
            return text
        text = _RANDOM.sub(REDACTED, text)
        return self._redactor.free_text(text) if self._redactor else text

    def _is_kept(self, word: str) -> bool:
        pattern = re.compile(_whole(word).encode())
        return any(
            word in name.split("/") or (isinstance(entry, bytes) and pattern.search(entry))
            for name, entry in self._kept.items()
        )


def _whole(word: str) -> str:
    return rf"(?<!\w){re.escape(word)}(?!\w)"
