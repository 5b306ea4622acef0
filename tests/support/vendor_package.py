"""A vendor's Python package, as its maker would publish it, and a host with its cards."""

from agent.snapshot.sample import SnapshotWriter

PROFILE = """\
name: acme
pci: {vendor: 1bcf, match: [{role: accelerator, classes: [12]}]}
driver: {modules: [{names: [acme]}]}
nodes: {perDevice: [{path: "/dev/acme{minor}"}]}
resource: {name: acme.example/anvil}
telemetry: {source: acme-files}
labels: {acmeOperator: {acme.example/count: "{count}"}}
"""
READER = """\
from probes.vendors.reader import Identity, VendorReader

class Reader(VendorReader):
    def identity(self, host, address):
        return Identity(product="Anvil", minor=7)
"""
FILES = {
    "__init__.py": "",
    "profile.yaml": PROFILE,
    "labels.yaml": "acmeOperator: {keys: [acme.example/]}",
    "faults.csv": "code,action,meaning\ncracked,inspect,The anvil has cracked\n",
    "reader.py": READER,
    "acme_files_sysfs.py": """\
def add_readings(entry, readings):
    readings.values["temperature"] = int(entry.text("heat"))
""",
    "acme_smi_tool.py": """\
from probes.readings import Readings

BANNER, QUERIES = "acme-smi", [["--all"]]

def only(index):
    return ["--card", str(index)]

def parse(output):
    return {card: Readings({"power": int(watts)}) for card, watts in map(str.split, output.splitlines())}
""",
    "acme_ml_library.py": """\
import os
from probes.readings import Readings

class Library:
    def __init__(self, path):
        pass

    def read(self, address):
        return Readings({"power": 300}, {"process": str(os.getpid())})
""",
    "acme_api.py": "class Api:\n    pass\n",
    "exporter.py": """\
from probes.vendors.exporter import Exporter, fields

NAMES = fields("acme_", "acme", heat="temperature")
EXPORTER = Exporter(labels=lambda card: {"node": card.node}, names=NAMES)
""",
}
PYPROJECT = """\
[build-system]
requires = ["hatchling"]
build-backend = "hatchling.build"

[project]
name = "accelnode-acme"
version = "1.0"

[project.entry-points."accelnode.vendors"]
acme = "accelnode_acme"
"""
CARD = "0000:01:00.0"


def write_package(directory, changes=None):
    """`changes` maps file names to their new text, or to None to leave the file out."""
    (folder := directory / "accelnode_acme").mkdir(parents=True)
    for name, text in (FILES | (changes or {})).items():
        if text is not None:
            (folder / name).write_text(text)


def add_card(host: SnapshotWriter):
    host.function(CARD, "1bcf:0001", "120000", driver="acme", heat=41)
    host.write("/dev/acme7")
    host.load("acme")
