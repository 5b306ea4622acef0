"""The RDMA stacks that vendors ship in place of the kernel's."""

from probes.document import Section
from probes.shipped import read_shipped
from probes.vendors import files_named


class RdmaStack(Section, frozen=True):
    name: str
    packages: str  # as a remedy names them
    module_prefixes: tuple[str, ...]


RDMA_STACKS = tuple(read_shipped(path, RdmaStack) for path in files_named("rdma_stack.yaml").values())
