"""The settings for MIG layouts."""

from typing import Annotated

from probes.document import Section, shaped
from probes.shapes import LABEL_NAME

LayoutName = Annotated[str, shaped(f"(?a){LABEL_NAME}", "a layout's name, such as all-1g.10gb")]


class LayoutsConfig(Section, frozen=True):
    enabled: bool = False
    file: str | None = None
    default: LayoutName | None = None
