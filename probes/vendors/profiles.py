"""Loads the shipped profiles, those of installed packages and the user's, and finds a vendor's reader."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from probes.document import Document, DocumentError
from probes.fault_rules import HealthRules
from probes.fault_table import read_rules
from probes.profile import Profile
from probes.root import HostRoot
from probes.shipped import read_shipped
from probes.vendors import PROFILE, folders, module_of, packages, shipped
from probes.vendors.clashes import shared_cards, shared_resource
from probes.vendors.families import unreadable_families
from probes.vendors.folders import Folder, Unusable
from probes.vendors.reader import VendorReader


class Note(Struct, frozen=True):
    """A remark on a vendor's profile or package that does not depend on the host."""

    kind: Literal["unusable", "mistake", "replaced"]
    vendor: str
    text: str  # omits the name of a user's file, which differs in a snapshot
    located: str  # with the file and the line


class Catalog(Struct, frozen=True):
    profiles: tuple[Profile, ...]  # RDMA comes first
    notes: tuple[Note, ...] = ()
    contested: tuple[tuple[str, str], ...] = ()  # pairs that match the same cards; the first has precedence


def reader_for(vendor: str | Profile) -> VendorReader:
    if isinstance(vendor, Profile):
        return VendorReader() if vendor.standalone else reader_for(vendor.name)
    if (folder := packages().folders.get(vendor)) and "reader.py" in folder.files:
        from probes.vendors.guards import GuardedReader

        return GuardedReader(f"{folder.module}.reader")
    module = module_of(vendor, "reader")
    return module.Reader() if module else VendorReader()


def profile_files(host: HostRoot, directory: str) -> list[Path]:
    names = [name for name in host.names(directory) or () if not name.startswith(".")]
    return [host.locate(f"{directory}/{name}") for name in names if name.lower().endswith((".yaml", ".yml"))]


def load_profiles(user_files: Iterable[Path] = ()) -> tuple[Profile, ...]:
    return load_catalog(user_files).profiles


def load_catalog(user_files: Iterable[Path] = ()) -> Catalog:
    """Loads all profiles. Raises DocumentError only for a user's file that is not a valid profile."""
    loader = _Loader()
    for name, folder in packages().folders.items():
        loader.add_package(name, folder)
    for path in user_files:
        loader.add_file(Document.read(path))
    return loader.finish()


def folder_profiles() -> dict[str, Profile]:
    """The shipped and installed profiles, over which the user's files are merged."""
    loader = _Loader()
    for name, folder in packages().folders.items():
        loader.add_package(name, folder)
    return loader.profiles


def _read_shipped(folder: Folder) -> Profile:
    profile = read_shipped(Path(folder.path, PROFILE), Profile)
    if "health.yaml" in folder.files:
        return replace(profile, health=read_shipped(Path(folder.path, "health.yaml"), HealthRules))
    return profile


def _read_folder(folder: Folder, document: Document) -> Profile:
    profile = document.decode(Profile)
    if "health.yaml" in folder.files:
        return replace(profile, health=document.read(Path(folder.path, "health.yaml")).decode(HealthRules))
    return profile


class _Loader:
    def __init__(self) -> None:
        self._shipped = {name: _read_shipped(folder) for name, folder in shipped().items()}
        self.profiles = dict(self._shipped)
        self._documents: dict[str, list[Document]] = {}  # by vendor, all but the shipped ones
        self._own: list[str] = []  # the vendors that only the user's files define
        self._unusable = list(packages().unusable)
        self._notes: list[Note] = []

    def add_package(self, name: str, folder: Folder) -> None:
        try:
            if error := unreadable_families().get(name):
                raise DocumentError(error)
            profile = _read_folder(folder, document := Document.read(Path(folder.path, PROFILE)))
            if "faults.csv" in folder.files:
                read_rules(f"{folder.path}/faults.csv")
            self._documents[name] = [document]
            for key, cause in self._package_mistakes(name, profile):
                raise self._error(name, key, cause)
            self.profiles[name] = profile
        except DocumentError as error:
            self._leave_out(name, str(error))

    def _package_mistakes(self, name: str, profile: Profile) -> Iterator[tuple[str, str]]:
        from probes.vendors.mistakes import undeclared_names

        if profile.name != name:
            yield "name", f"its entry point is named {name}, and the two must be the same"
        yield from undeclared_names(profile)
        yield from self._mistakes(profile)
        for other in self.profiles.values():
            yield from _clashes(profile, other)

    def _leave_out(self, name: str, cause: str) -> None:
        self.profiles.pop(name, None)
        self._documents.pop(name, None)
        self._unusable.append(Unusable(name, packages().folders[name].distribution or "", cause))

    def add_file(self, document: Document) -> None:
        name = (document.peek("name") or "").lower()
        base, said = self.profiles.get(name), document.peek_flag("standalone")
        is_complete = document.has_value("pci", "vendor") and document.has_value("pci", "match")
        if base is None and name in packages().names and not is_complete:
            return  # an overlay of a broken package
        in_place = base is not None and base.replaceable and is_complete and name not in self._own
        if said or (in_place and said is None):
            base = None
        profile = document.decode(Profile, base)
        if base is None:
            # Snapshots store this flag, so that a later release's vendor of this name is not merged in.
            profile = replace(profile, standalone=True)
            self._own += [profile.name] * (profile.name not in self._own)
            self._documents[profile.name] = []
        elif base is self._shipped.get(name) and _lists_all_programs(document, base):
            profile = replace(profile, container=replace(profile.container, optional_programs=()))
        self.profiles[profile.name] = profile
        self._documents.setdefault(profile.name, []).append(document)

    def finish(self) -> Catalog:
        contested = self._check_own_files() if self._documents else []
        for vendor, distribution, cause in self._unusable:
            text = f"the package {distribution} is not used: {cause}"
            self._notes.append(Note("unusable", vendor, text, text))
        profiles = sorted(self.profiles.values(), key=lambda profile: not profile.provides_rdma)
        return Catalog(tuple(profiles), tuple(self._notes), tuple(contested))

    def _check_own_files(self) -> list[tuple[str, str]]:
        from probes.vendors.mistakes import undeclared_names

        for name in self._documents:
            for key, cause in undeclared_names(self.profiles[name]):
                raise self._error(name, key, cause)
        self._leave_out_clashing_packages()
        self._remove_replaced()
        contested = []
        # By name, and not by file: a snapshot's files have other names.
        order = sorted(self.profiles, key=lambda name: (name in self._documents, name in self._own, name))
        for position, name in enumerate(order):
            if name not in self._documents:
                continue
            mistakes = list(self._mistakes(profile := self.profiles[name]))
            for other in order[:position]:
                if clash := shared_cards(profile, self.profiles[other]):
                    contested.append((other, name))
                    mistakes.append(clash)
            for key, cause in mistakes:
                self._notes.append(
                    Note("mistake", name, f"{key}: {cause}", str(self._error(name, key, cause)))
                )
        return contested

    def _leave_out_clashing_packages(self) -> None:
        for name in packages().folders.keys() & self.profiles.keys() - {*self._own}:
            package = self.profiles[name]
            others = (self.profiles[own] for own in self._own if not package.replaceable)
            if clash := next((each for other in others for each in _clashes(package, other)), None):
                self._leave_out(name, str(self._error(name, *clash)))

    def _remove_replaced(self) -> None:
        for name in sorted(self._documents):
            if (profile := self.profiles.get(name)) is None:
                continue
            source = self._documents[name][0].source
            if name in self._own and name in folders():
                self._note_replaced(name, name, "has the same name", source)
            for other in [each for each in self.profiles.values() if each is not profile]:
                if other.name in profile.replaces:
                    del self.profiles[other.name]
                elif name in self._own and other.replaceable and other.name not in self._own:
                    cards = shared_cards(profile, other)
                    if cards or shared_resource(profile, other):
                        why = "matches the same cards" if cards else "has the same resource"
                        self._note_replaced(name, other.name, why, source)
                        del self.profiles[other.name]

    def _note_replaced(self, name: str, other: str, why: str, source: str) -> None:
        whose = "shipped" if other in shipped() else "installed"
        text = f"your profile {name} is used in place of the {whose} vendor {other}, as it {why}"
        self._notes.append(Note("replaced", name, text, f"{source}: {text}"))

    def _mistakes(self, profile: Profile) -> Iterator[tuple[str, str]]:
        from probes.vendors.mistakes import mistakes_of, uses_minor

        folder = None if profile.standalone else folders().get(profile.name)
        has_reader = folder is not None and "reader.py" in folder.files
        original = self._shipped.get(profile.name)
        reads_minor = has_reader and (original is None or uses_minor(original))
        yield from mistakes_of(profile, has_reader=has_reader, reads_minor=reads_minor)

    def _error(self, name: str, key: str, cause: str) -> DocumentError:
        """An error located in the last file that has the key, or else the longest prefix of it."""
        return max(reversed(self._documents[name]), key=lambda each: len(each.nearest(key))).error_near(
            key, cause
        )


def _clashes(profile: Profile, other: Profile) -> Iterator[tuple[str, str]]:
    if other.name not in profile.replaces and profile.name not in other.replaces:
        yield from filter(None, (shared_cards(profile, other), shared_resource(profile, other)))


def _lists_all_programs(overlay: Document, base: Profile) -> bool:
    """Whether the overlay's `programs` replace those of a shipped profile that has only optional ones."""
    has_both = overlay.has_value("container", "optionalPrograms")
    return overlay.has_value("container", "programs") and not (has_both or base.container.programs)
