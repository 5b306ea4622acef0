"""A vendor's code stays in its folder: nothing else names it, and a new folder needs no other change."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from agent.snapshot.sample import SnapshotWriter
from probes.vendors import PROFILE, files_named, sources

ROOT = Path(__file__).parents[1]
VENDORS = files_named(PROFILE)
WORDS = "|".join((*VENDORS, *sources(), "mlx", "cuda", "dcgm_fi", "dcsm_fi"))
# The lookbehind keeps "efa" from matching in "default".
NAMES = re.compile(f"(?<![a-z])(?:{WORDS})", re.IGNORECASE)
# The sample host, and released names that stand for one vendor's source.
EXEMPT = {"agent/snapshot/sample.py", "probes/released.py"}
EXAMPLES = ("such as nvidia.com/gpu", "hardware.nvidia")


def strings(path):
    tree = ast.parse(path.read_text())
    docstrings = {id(node.value) for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    constants = (node for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return [node.value for node in constants if isinstance(node.value, str) and id(node) not in docstrings]


def test_no_code_outside_a_folder_names_a_vendor():
    paths = (path for top in ("agent", "modules", "probes") for path in (ROOT / top).rglob("*.py"))
    named = [
        (name, text)
        for path in paths
        if path.parent.name not in VENDORS and (name := str(path.relative_to(ROOT))) not in EXEMPT
        for text in strings(path)
        if NAMES.search(text) and not any(example in text for example in EXAMPLES)
    ]
    assert named == [("probes/readings/sysfs.py", "hwmon")]  # the released `add_hwmon`


def test_no_folder_imports_another():
    for vendor in VENDORS:
        source = "".join(path.read_text() for path in (ROOT / "probes/vendors" / vendor).glob("*.py"))
        assert set(re.findall(r"probes\.vendors\.(\w+)", source)) & VENDORS.keys() <= {vendor}


def test_no_template_names_a_vendor():
    templates = list((ROOT / "packaging/chart/templates").iterdir())
    assert templates
    assert [path.name for path in templates if NAMES.search(path.read_text())] == []


def test_a_new_folder_is_all_that_a_vendor_needs(tmp_path):
    for package in ("agent", "modules", "probes"):
        shutil.copytree(ROOT / package, tmp_path / package)
    folder = tmp_path / "probes/vendors/acme"
    folder.mkdir()
    (folder / "profile.yaml").write_text(
        "name: acme\npci: {vendor: 1bcf, match: [{role: accelerator, classes: [12]}]}\n"
        "driver: {modules: [{names: [acme]}]}\ntelemetry: {source: acme-files}\n"
        "labels: {acmeOperator: {acme.example/count: '{count}'}}\n"
    )
    (folder / "reader.py").write_text(
        "from probes.vendors.reader import Identity, VendorReader\n"
        "class Reader(VendorReader):\n"
        "    def identity(self, host, address): return Identity(product='Anvil')\n"
    )
    (folder / "acme_files_sysfs.py").write_text(
        "def add_readings(entry, readings): readings.values['temperature'] = int(entry.text('heat'))\n"
    )
    (folder / "labels.yaml").write_text("acmeOperator: {keys: [acme.example/]}")
    host = SnapshotWriter(tmp_path / "host")
    host.function("0000:01:00.0", "1bcf:0001", "120000", driver="acme", heat=41)
    host.write("/proc/modules", "acme 16384 0 - Live 0x0")
    command = [sys.executable, "-m", "agent", "status", "-o", "json", "--host-root", host.root]
    status = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=False).stdout)
    (device,) = status["vendors"][0]["devices"]
    assert (device["vendor"], device["model"], device["readings"]) == ("acme", "Anvil", {"temperature": 41})
    assert status["labels"]["acme.example/count"] == "1"
