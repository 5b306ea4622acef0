"""The configuration files of NVIDIA's device plugin, of which a Node's label chooses one."""

from __future__ import annotations

from collections.abc import Collection
from typing import Literal

from probes.document import Deferred, Document, Section
from probes.imex import Imex
from probes.profile import Replicas
from probes.vendors.sharing import Sharing

LABEL = "nvidia.com/device-plugin.config"
_DOMAIN = "nvidia.com/"


class _Resource(Section, frozen=True):
    name: str
    replicas: Replicas
    # NVIDIA's plugin warns of these two, and ignores them.
    rename: Deferred | None = None
    devices: Deferred | None = None


class _TimeSlicing(Section, frozen=True):
    resources: tuple[_Resource, ...]
    rename_by_default: bool = False
    fail_requests_greater_than_one: bool = False


class _Sharing(Section, frozen=True):
    time_slicing: _TimeSlicing = _TimeSlicing(())
    mps: Deferred | None = None


class _PluginFlags(Section, frozen=True):
    shared_devices_allocation_policy: Literal["distributed", "packed"] | None = None


class _Flags(Section, frozen=True):
    mig_strategy: Literal["none", "single", "mixed"] | None = None
    plugin: _PluginFlags = _PluginFlags()


class _File(Section, frozen=True):
    version: Literal["v1"] = "v1"
    flags: _Flags = _Flags()
    sharing: _Sharing = _Sharing()
    imex: Imex = Imex()
    resources: Deferred | None = None  # ignored by NVIDIA's plugin too


class _Document(Document):
    def _unknown_key(self, place: str, word: str, known: Collection[str], given: Collection[str]) -> None:
        """Ignores unknown `flags`, which only say how that plugin finds and delivers the driver."""
        if not place.startswith("flags."):
            super()._unknown_key(place, word, known, given)


def read(source: str, data: bytes) -> Sharing:
    """Parses one of the plugin's configuration files. Raises DocumentError."""
    document = _Document(source, data)
    file = document.decode(_File)
    if file.sharing.mps:
        raise document.error("sharing.mps", "accelnode runs no MPS daemon; use timeSlicing")
    imex = file.imex if file.imex.channel_ids else None
    slicing, replicas = file.sharing.time_slicing, dict[str, int]()
    for index, each in enumerate(slicing.resources):
        name, place = each.name.removeprefix(_DOMAIN), f"sharing.timeSlicing.resources[{index}].name"
        if name != "gpu" and not name.startswith("mig-"):
            raise document.error(place, f"{each.name!r} is neither {_DOMAIN}gpu nor {_DOMAIN}mig-<profile>")
        if _DOMAIN + name in replicas:
            raise document.error(place, "given twice")
        replicas[_DOMAIN + name] = each.replicas
    if max(replicas.values(), default=1) == 1:
        return Sharing(mig_strategy=file.flags.mig_strategy, imex=imex)
    policy = file.flags.plugin.shared_devices_allocation_policy
    return Sharing(
        replicas=replicas.pop(f"{_DOMAIN}gpu", 1),
        replicas_by_resource=replicas | {f"{_DOMAIN}mig-*": 1},
        rename_shared=slicing.rename_by_default,
        one_per_container=slicing.fail_requests_greater_than_one,
        replica_policy=None if policy is None else "pack" if policy == "packed" else "spread",
        mig_strategy=file.flags.mig_strategy,
        imex=imex,
    )
