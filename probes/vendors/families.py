"""Other projects' label families, and the signs that such a project is itself running on a Node."""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from probes.document import Document, DocumentError, Section, shaped
from probes.shipped import read_shipped
from probes.vendors import files_named, packages, shipped

_OWN_PREFIX = "accelnode.io/"
_NAME = r"[A-Za-z][-A-Za-z0-9]{0,62}"
_Name = Annotated[str, shaped(_NAME, "a label family's name")]
_Prefix = Annotated[str, shaped(r"(?a)\w[-\w./]*", "the start of a label's key")]


class Family(Section, frozen=True):
    keys: tuple[_Prefix, ...]
    traces: tuple[_Prefix, ...] = ()  # labels and annotations that only the owner writes
    except_keys: tuple[_Prefix, ...] = ()  # keys that others write too, so they do not prove an owner


def label_families() -> dict[str, Family]:
    return dict(sorted(_read_all()[0].items(), key=lambda pair: (pair[0] != "nfd", pair[0])))


def unreadable_families() -> dict[str, str]:
    """By vendor, what is wrong with an installed package's `labels.yaml`."""
    return _read_all()[1]


def family_choice() -> Any:
    """The type of a family's name. While a package is broken any name passes, as it may be that package's."""
    names = (*label_families(), "vendor")
    if packages().unusable or unreadable_families():
        return Annotated[str, shaped(_NAME, "a label family's name", spellings=names)]
    return Literal[names]


@cache
def _read_all() -> tuple[dict[str, Family], dict[str, str]]:
    families, errors = {"nfd": Family(("feature.node.kubernetes.io/",), ("nfd.node.kubernetes.io/",))}, {}
    for vendor, path in files_named("labels.yaml").items():
        if vendor in shipped():
            families |= read_shipped(path, dict[str, Family])
            continue
        try:
            families |= _new_families(Document.read(Path(path)), families)
        except DocumentError as error:
            errors[vendor] = str(error)
    return families, errors


def _new_families(document: Document, known: dict[str, Family]) -> dict[str, Family]:
    families = document.decode(dict[_Name, Family])
    taken = (_OWN_PREFIX, *(key for family in known.values() for key in family.keys))
    for name, family in families.items():
        if name.lower() in ("vendor", "own", *map(str.lower, known)):
            raise document.error(f".{name}", "another label family has this name")
        for key in (*family.keys, *family.except_keys):
            if any(key.startswith(other) or other.startswith(key) for other in taken):
                raise document.error(f".{name}", f"{key} covers another family's labels")
    return families
