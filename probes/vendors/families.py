"""Other projects' label families, and the traces that show their real owner is at work."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from probes.document import Document, Section
from probes.vendors import files_named


class Family(Section, frozen=True):
    """All are prefixes."""

    keys: tuple[str, ...]
    traces: tuple[str, ...] = ()  # labels and annotations that only the owner writes
    except_keys: tuple[str, ...] = ()  # that others write too, so that they prove no owner


@cache
def label_families() -> dict[str, Family]:
    families = {"nfd": Family(("feature.node.kubernetes.io/",), ("nfd.node.kubernetes.io/",))}
    for path in files_named("labels.yaml").values():
        families |= Document.read(Path(path)).decode(dict[str, Family])
    return dict(sorted(families.items(), key=lambda pair: (pair[0] != "nfd", pair[0])))
