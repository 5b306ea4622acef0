"""Names that a release offered keep working, though the code has others now."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

from agent.cli.main import accelnode
from probes.released import MODULES, NAMES


@pytest.mark.parametrize("old", MODULES)
def test_an_old_module_is_the_new_one(old):
    assert importlib.import_module(old) is sys.modules[MODULES[old]]


def test_every_old_name_leads_somewhere_and_others_do_not():
    for module, names in NAMES.items():
        for name in names:
            assert pkgutil.resolve_name(f"{module}:{name}") is not None
        assert not hasattr(importlib.import_module(module), "never_released")


def test_a_program_of_the_first_release_runs_in_a_fresh_interpreter(host):
    host.add_gpu("0000:0f:00.0", 0)
    script = """
import sys
from agent.settings import resolve
from agent import report
from agent.daemon.once import look_once
from agent.decide.hami import displaced
from agent.state import Look

look = look_once(resolve({"host_root": sys.argv[1]}))
assert isinstance(look, Look)
print(report.labels_json(look.state)["nvidia.com/gpu.count"], displaced("a/b", rival="another").message)
"""
    output = subprocess.check_output([sys.executable, "-c", script, host.root], text=True)
    assert output.startswith("1 another has taken a/b")


def test_the_old_name_of_a_command_is_the_new_command():
    assert accelnode.commands["sweep"] is accelnode.commands["cleanup-nodes"]
