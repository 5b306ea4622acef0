"""The RDMA stacks that vendors ship in place of the kernel's."""

from pathlib import Path

from probes.document import Section, ShippedDocument
from probes.vendors import files_named


class RdmaStack(Section, frozen=True):
    name: str
    packages: str  # as a remedy names them
    module_prefixes: tuple[str, ...]


RDMA_STACKS = tuple(
    ShippedDocument.read(Path(path)).decode(RdmaStack) for path in files_named("rdma_stack.yaml").values()
)
