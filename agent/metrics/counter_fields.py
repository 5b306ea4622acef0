"""What a counters file may ask for, from each vendor's `counter_fields.yaml`."""

from functools import cache
from typing import Annotated

from msgspec import Meta, Struct

from probes.document import Section
from probes.shipped import read_shipped
from probes.vendors import files_named
from probes.vendors.exporter import Field


class _Reading(Section, frozen=True):
    reading: str
    unit: Annotated[float, Meta(le=999_999_999)] = 1
    fault: str = ""


class FieldsFile(Section, frozen=True):
    prefixes: tuple[str, ...]  # of the fields' names; error messages show only the first
    fields: dict[str, _Reading]
    label_fields: dict[str, str] = {}  # field -> the trait that it shows
    legacy_fields: dict[str, str] = {}  # an older release's name -> the field that it is served from
    legacy_unsupported: tuple[str, ...] = ()


class CounterFields(Struct, frozen=True):
    prefixes: list[tuple[str, ...]] = []
    fields: dict[str, Field] = {}
    label_fields: dict[str, tuple[str, str]] = {}  # the vendor and the trait
    legacy_fields: dict[str, str] = {}
    legacy_names: set[str] = set()  # the unsupported ones too


@cache
def counter_fields() -> CounterFields:
    known = CounterFields()
    for vendor, path in files_named("counter_fields.yaml").items():
        file = read_shipped(path, FieldsFile)
        known.prefixes.append(file.prefixes)
        for name, each in file.fields.items():
            known.fields[name] = Field(vendor, each.reading, each.unit, each.fault)
        known.label_fields.update({name: (vendor, trait) for name, trait in file.label_fields.items()})
        known.legacy_fields.update(file.legacy_fields)
        known.legacy_names.update(file.legacy_fields, file.legacy_unsupported)
    known.prefixes.sort()
    return known
