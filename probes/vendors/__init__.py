"""The shipped profiles, and beside some of them the little that data cannot say."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

from probes.document import Document
from probes.profile import Profile
from probes.root import HostRoot
from probes.vendors import cambricon, hygon, nvidia
from probes.vendors.reader import VendorReader

_READERS = {"cambricon": cambricon.Reader(), "hygon": hygon.Reader(), "nvidia": nvidia.Reader()}


def reader_for(vendor: str) -> VendorReader:
    return _READERS.get(vendor, VendorReader())


def profile_files(host: HostRoot, directory: str) -> list[Path]:
    names = [name for name in host.names(directory) or () if not name.startswith(".")]
    return [host.locate(f"{directory}/{name}") for name in names if name.lower().endswith((".yaml", ".yml"))]


def load_profiles(user_files: Iterable[Path] = ()) -> tuple[Profile, ...]:
    """Shipped profiles, then the user's, each merged over an earlier one of its name. RDMA comes first."""
    profiles: dict[str, Profile] = {}
    for path in (*sorted(Path(__file__).parent.glob("*.yaml")), *user_files):
        document = Document.read(path)
        profile = document.decode(Profile, profiles.get((document.peek("name") or "").lower()))
        profiles[profile.name] = profile
    return tuple(sorted(profiles.values(), key=lambda profile: not profile.provides_rdma))
