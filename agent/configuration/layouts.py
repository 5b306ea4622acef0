"""The settings for MIG layouts."""

from typing import Annotated

from probes.document import Section, shaped

LayoutName = Annotated[
    str, shaped(r"(?a)[A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?", "a layout's name, such as all-1g.10gb")
]


class LayoutsConfig(Section, frozen=True):
    enabled: bool = False
    file: str | None = None
    default: LayoutName | None = None
