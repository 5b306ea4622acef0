"""Loads the shipped profiles and the user's, and finds a vendor's reader."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from probes.document import Document
from probes.fault_rules import HealthRules
from probes.profile import Profile
from probes.root import HostRoot
from probes.vendors import PROFILE, files_named, module_of
from probes.vendors.reader import VendorReader


def reader_for(vendor: str | Profile) -> VendorReader:
    if isinstance(vendor, Profile):
        return VendorReader() if vendor.standalone else reader_for(vendor.name)
    module = module_of(vendor, "reader")
    return module.Reader() if module else VendorReader()


def profile_files(host: HostRoot, directory: str) -> list[Path]:
    names = [name for name in host.names(directory) or () if not name.startswith(".")]
    return [host.locate(f"{directory}/{name}") for name in names if name.lower().endswith((".yaml", ".yml"))]


def load_profiles(user_files: Iterable[Path] = ()) -> tuple[Profile, ...]:
    """Shipped profiles, then the user's, each merged over an earlier one of its name. RDMA comes first."""
    profiles = {name: _read(path).decode(Profile) for name, path in files_named(PROFILE).items()}
    for name, path in files_named("health.yaml").items():
        profiles[name] = replace(profiles[name], health=_read(path).decode(HealthRules))
    for document in map(Document.read, user_files):
        profile = document.decode(Profile, profiles.get((document.peek("name") or "").lower()))
        profiles[profile.name] = profile
    return tuple(sorted(profiles.values(), key=lambda profile: not profile.provides_rdma))


def _read(path: str) -> Document:
    return Document.read(Path(path))
