"""Calls an installed package's code, so that an exception or a bad result affects only that vendor."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib import import_module
from types import ModuleType, SimpleNamespace
from typing import Any, TypeVar, get_origin

import msgspec
from msgspec.structs import replace

from probes.kernel import Kernel
from probes.kernel_files import NoAnswerError
from probes.pci import PciAddress
from probes.readings import Readings
from probes.root import HostRoot
from probes.text import safe_name
from probes.vendors.exporter import Exported, Exporter, Field
from probes.vendors.failure import FailedDriver, FailedIdentity, PackageError
from probes.vendors.reader import Description, DriverInfo, Identity, VendorReader

T = TypeVar("T")

_MOST_CHARACTERS = 300
_MINORS = range(1 << 20)
_PROMETHEUS_NAME = re.compile(r"(?a)(?!accelnode_|__)[A-Za-z_]\w*")


@contextmanager
def _blaming(subject: str) -> Iterator[None]:
    try:
        yield
    except (NoAnswerError, PackageError):  # NoAnswerError is the host's fault, not the package's
        raise
    except BaseException as error:  # sys.exit() too
        cause = type(error).__name__
        with suppress(Exception):
            cause += f": {error}"[:_MOST_CHARACTERS]
        printable = cause.encode(errors="replace").decode()
        raise PackageError(f"{subject} failed: {safe_name(printable)}") from None


@cache
def _try_import(name: str) -> ModuleType | str:
    """The module, or the error text. Cached, because a module that fails would run again at each import."""
    try:
        with _blaming(f"importing {name}"):
            return import_module(name)
    except PackageError as error:
        return str(error)


def imported(name: str) -> ModuleType:
    if isinstance(module := _try_import(name), str):
        raise PackageError(module)
    return module


def _checked(value: object, kind: type[T]) -> T:
    """Type-checks a value by copying it through JSON, as reports and the state file will."""
    if not isinstance(value, wanted := get_origin(kind) or kind):
        raise TypeError(f"it gave {type(value).__name__}, and not {wanted.__name__}")
    return msgspec.json.decode(msgspec.json.encode(value), type=kind)


def _check_minors(*minors: int | None) -> None:
    if wrong := [each for each in minors if each is not None and each not in _MINORS]:
        raise ValueError(f"{wrong[0]} is no minor number")


class GuardedReader(VendorReader):
    """Wraps a package's reader and returns its failures as results. Imports it within a call's deadline."""

    def __init__(self, module: str) -> None:
        self._module = module

    def _call(self, method: str, kind: type[T], *arguments: object) -> T:
        with _blaming(f"{self._module}.Reader.{method}"):
            answer = _checked(getattr(reader_in(self._module), method)(*arguments), kind)
            if isinstance(answer, Identity):
                _check_minors(answer.minor)
            elif isinstance(answer, DriverInfo) and (owner := answer.node_owner):
                if not all(0 <= each < 1 << 31 for each in (owner.uid, owner.gid, owner.mode)):
                    raise ValueError(f"no file can have {owner}")
            elif isinstance(answer, dict):
                _check_minors(*(minor for minors in answer.values() for minor in minors))
            return answer

    def identity(self, host: HostRoot, address: PciAddress) -> Identity:
        try:
            return self._call("identity", Identity, host, address)
        except PackageError as error:
            return FailedIdentity(final=False, failure=str(error))

    def survey(self, host: HostRoot) -> Any:
        try:
            with _blaming(f"{self._module}.Reader.survey"):
                return reader_in(self._module).survey(host)
        except PackageError as error:
            return error

    def describe(self, function: HostRoot, address: PciAddress, survey: Any) -> Description:
        if isinstance(survey, PackageError):
            return Description(pending=str(survey))
        try:
            return self._call("describe", Description, function, address, survey)
        except PackageError as error:
            return Description(pending=str(error))

    def driver(self, host: HostRoot, kernel: Kernel, cards: list[Identity]) -> DriverInfo:
        try:
            for card in cards:  # `partitions` cannot return a failure, so it is reported here
                self._call("partitions", dict[str, tuple[int, ...]], host, card)
            return self._call("driver", DriverInfo, host, kernel, cards)
        except PackageError as error:
            return FailedDriver(node_owner=None, failure=str(error))

    def partitions(self, host: HostRoot, card: Identity) -> dict[str, tuple[int, ...]]:
        with suppress(PackageError):
            return self._call("partitions", dict[str, tuple[int, ...]], host, card)
        return {}


def reader_in(module: str) -> VendorReader:
    with _blaming(f"{module}.Reader"):
        if not isinstance(reader := imported(module).Reader(), VendorReader):
            raise TypeError("it is no VendorReader")
        return reader


class GuardedSource(ModuleType):
    """Wraps a package's source module of any kind. Using it raises only PackageError or NoAnswerError."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        # Import everything now, because a library's worker is about to chroot.
        _try_import(name)
        _checked(Readings(), Readings)

    def _call(self, name: str, *arguments: object) -> Any:
        return getattr(imported(self.__name__), name)(*arguments)

    def add_readings(self, entry: HostRoot, readings: Readings) -> None:
        with _blaming(f"{self.__name__}.add_readings"):
            self._call("add_readings", entry, draft := _checked(readings, Readings))
            vars(readings).update(vars(_checked(draft, Readings)))

    def Library(self, path: str) -> SimpleNamespace:
        with _blaming(f"{self.__name__}.Library"):
            read_card = self._call("Library", path).read

        def read(address: str) -> Readings:
            with _blaming(f"{self.__name__}.Library.read"):
                return _checked(read_card(address), Readings)

        return SimpleNamespace(read=read)

    @property
    def BANNER(self) -> str:
        with _blaming(f"{self.__name__}.BANNER"):
            return _checked(imported(self.__name__).BANNER, str)

    @property
    def QUERIES(self) -> list[list[str]]:
        with _blaming(f"{self.__name__}.QUERIES"):
            if not (queries := [_arguments(each) for each in imported(self.__name__).QUERIES]):
                raise ValueError("it is empty")
            return queries

    def only(self, index: int) -> list[str]:
        with _blaming(f"{self.__name__}.only"):
            return _arguments(self._call("only", index))

    def parse(self, output: str) -> dict[str, Readings]:
        with _blaming(f"{self.__name__}.parse"):
            return _checked(self._call("parse", output), dict[str, Readings])


def _arguments(given: object) -> list[str]:
    arguments = msgspec.json.decode(msgspec.json.encode(given), type=list[str])
    if any("\0" in each for each in arguments):
        raise ValueError("an argument has a NUL")
    return arguments


def exporter_in(vendor: str, module: str) -> Exporter:
    """A package's exporter, validated and wrapped so that its functions raise nothing but PackageError."""
    with _blaming(f"{module}.EXPORTER"):
        if not isinstance(exporter := imported(module).EXPORTER, Exporter):
            raise TypeError("it is no Exporter")
        names = _checked(dict(exporter.names), dict[str, Field])
        _check_names(*names)
        if wrong := [name for name, field in names.items() if field.vendor != vendor or not field.unit]:
            raise ValueError(f"{wrong[0]} is another vendor's field, or its unit is 0")

    def labels(card: Exported) -> dict[str, str | None]:
        with _blaming(f"{module}.EXPORTER.labels"):
            _check_names(*(found := _checked(exporter.labels(card), dict[str, str | None])))
            return found

    def fault_values(faults: Sequence[tuple[float, str]]) -> dict[str, float]:
        with _blaming(f"{module}.EXPORTER.fault_values"):
            return _checked(exporter.fault_values(faults) if exporter.fault_values else {}, dict[str, float])

    return replace(exporter, labels=labels, names=names, fault_values=fault_values)


def _check_names(*names: str) -> None:
    if wrong := [name for name in names if not _PROMETHEUS_NAME.fullmatch(name)]:
        raise ValueError(f"{wrong[0]!r} cannot be the name of a metric or of its label")
