"""What a configuration file of a vendor's own device plugin says about how cards are offered."""

from __future__ import annotations

from typing import Literal

from probes.document import Section
from probes.imex import Imex


class Sharing(Section, frozen=True, omit_defaults=True):
    """The names are those of our keys below `vendors.<name>`. None leaves our own setting."""

    replicas: int = 1
    replicas_by_resource: dict[str, int] = {}
    rename_shared: bool = False
    one_per_container: bool = False
    replica_policy: Literal["spread", "pack"] | None = None
    mig_strategy: Literal["none", "single", "mixed"] | None = None
    imex: Imex | None = None
