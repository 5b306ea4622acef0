"""The text format, without escaping the same names and labels again at every scrape."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

_number = lru_cache(maxsize=1024)(floatToGoString)  # most values are 0, 1, or what they were before


class _Template(NamedTuple):
    """A family as the library wrote it, less the values."""

    identity: object
    header: str
    series: list[str]


class _OneFamily(Collector):
    def __init__(self, family: Metric) -> None:
        self._family = family

    def collect(self) -> Iterable[Metric]:
        return [self._family]


class PageWriter:
    """Gives the same text as `generate_latest`. Names and labels are cached between scrapes, but no value."""

    def __init__(self) -> None:
        self._templates: dict[str, _Template] = {}  # replaced, never changed: scrapes run in threads

    def write(self, families: Iterable[Metric]) -> bytes:
        last, templates, lines = self._templates, {}, []
        for family in families:
            template = templates[family.name] = _template(family, last.get(family.name))
            lines.append(template.header)
            lines += [
                f"{series} {_number(sample.value)}\n"
                for series, sample in zip(template.series, family.samples, strict=True)
            ]
        self._templates = templates
        return "".join(lines).encode()


def _template(family: Metric, last: _Template | None) -> _Template:
    identity = family.type, family.documentation, [sample[:2] for sample in family.samples]
    if last and last.identity == identity:
        return last
    about, kind, *lines = generate_latest(_OneFamily(family)).decode().split("\n")[:-1]
    return _Template(identity, f"{about}\n{kind}\n", [line.rpartition(" ")[0] for line in lines])
