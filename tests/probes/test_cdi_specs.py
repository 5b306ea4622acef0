"""The device numbers in other programs' CDI specs."""

import pytest

from probes.cdi import CdiSpecs
from probes.root import HostRoot

SPEC = "---\ncontainerEdits:\n  deviceNodes:\n    - {path: /dev/nvidia-uvm, major: 510}\n"


def majors(directory, data):
    (directory / "theirs.yaml").write_bytes(data)
    return [(pin.node, pin.major) for pin in CdiSpecs([HostRoot.open(directory)]).pinned_majors()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_spec_is_read_in_each_encoding_of_yaml(tmp_path, encoding):
    assert majors(tmp_path, SPEC.encode(encoding)) == [("/dev/nvidia-uvm", 510)]


@pytest.mark.parametrize(("count", "found"), [(100, 1), (101, 0)])
def test_a_spec_with_too_many_directives_is_skipped(tmp_path, count, found):
    directives = "".join(f"%TAG !t{number}! x\n" for number in range(count))
    assert len(majors(tmp_path, (directives + SPEC).encode())) == found
