"""MIG devices, as NVML's binding reads them from a library with its ABI."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "support/libraries/nvml.c"
# In a process of its own: a library stays loaded, and the binding remembers it.
READ = """
import pathlib, sys
from probes.readings.nvml import Library

library = Library(sys.argv[1])
for trouble in ("", "mig", "mig-unsure"):
    pathlib.Path(sys.argv[2]).write_text(trouble)
    print(library.read("0002:03:00.0").traits.get("partitions"))
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="the stand-in library needs a C compiler")
def test_a_card_is_whole_or_lists_all_its_devices_or_says_nothing(tmp_path):
    library, trouble = tmp_path / "libnvidia-ml.so.1", tmp_path / "trouble"
    options = "-shared", "-fPIC", "-w", f"-Wl,-soname,{library.name}", f'-DTROUBLE="{trouble}"'
    subprocess.run(["cc", *options, "-o", library, SOURCE], check=True)
    output = subprocess.check_output([sys.executable, "-c", READ, library, trouble], text=True)
    assert output.splitlines()[-3:] == [
        "whole",
        "gi1/ci0,3g.40gb,MIG-1ab00000-0001-4000-8000-000000000203 "
        "gi3/ci0,1g.10gb+me,MIG-1ab00000-0003-4000-8000-000000000203",
        "None",
    ]
