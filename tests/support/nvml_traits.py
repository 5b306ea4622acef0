"""The traits that the product reads from the stand-in NVML."""

import json
import subprocess
import sys

from tests.support.mig import layout_file, set_layout
from tests.support.sampling import build_library

# Runs in its own process: a library stays loaded, and the Python binding caches it.
READ = """
import json, sys
from probes.vendors.nvidia import nvml_library, nvml_vgpu

nvml_vgpu.PCI_DEVICES = sys.argv[2]
library = nvml_library.Library(sys.argv[1])
for address in sys.stdin:
    print(json.dumps(library.read(address.strip()).traits), flush=True)
"""


class StandIn:
    def __init__(self, directory):
        self.trouble, self.pci_devices = directory / "trouble", directory / "devices"
        library = build_library(directory, "nvml.c", "libnvidia-ml.so.1")
        command = [sys.executable, "-c", READ, library.path, self.pci_devices]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.communicate()

    def traits(self, address, words="", shapes=None):
        """`shapes` are the card's MIG devices. Without them MIG is off, unless the trouble `words` set it."""
        self.trouble.write_text(words)
        layout_file(self.trouble, address).unlink(missing_ok=True)
        if shapes is not None:
            set_layout(self.trouble, address, *shapes)
        print(address, file=self.process.stdin, flush=True)
        return json.loads(next(line for line in self.process.stdout if line.startswith("{")))
