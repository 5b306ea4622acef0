"""The parts of the packages that need no build. tests/lab/test_packages.py has the packages themselves."""

import re
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import click
import pytest

from agent.cli.main import accelnode

ROOT = Path(__file__).parents[1]
SCRIPTS = ROOT / "packaging/host"


@pytest.fixture
def link(tmp_path):
    """Builds `output` so that it needs `version` of `library`. Returns that library."""
    if not shutil.which("cc"):
        pytest.skip("there is no C compiler")

    def cc(source, output, *options):
        output.parent.mkdir(parents=True, exist_ok=True)
        command = ["cc", "-shared", "-fPIC", "-nostdlib", "-o", output, "-xc", "-", "-xnone", *options]
        subprocess.run(command, input=source, text=True, check=True)

    def link(output, library, version, *options):
        script, provider = tmp_path / "versions", tmp_path / version / library
        script.write_text(f"{version} {{ global: *; }};")
        cc("void given(void) {}", provider, f"-Wl,-soname,{library},--version-script,{script}")
        cc("void given(void); void use(void) { given(); }", tmp_path / "tree" / output, provider, *options)
        return provider

    return link


def check(tree):
    done = subprocess.run([sys.executable, SCRIPTS / "glibc.py", tree], capture_output=True, text=True)
    return done.returncode, done.stderr.replace(f"{tree}/", "").strip()


def test_what_centos_7_has_passes(link, tmp_path):
    link("a.so", "libc.so.6", "GLIBC_2.17")
    link("b.so", "libc.so.6", "GLIBC_2.2.5")
    link("c.so", "libstdc++.so.6", "GLIBCXX_3.4.19")
    assert check(tmp_path / "tree") == (0, "")


def test_each_newer_need_fails_the_check_whatever_the_file_is_called(link, tmp_path):
    needs = {
        "a.so": ("libc.so.6", "GLIBC_2.18"),
        "b/deep/data": ("libm.so.6", "GLIBC_2.100"),
        "c.so": ("libc.so.6", "GLIBC_ABI_DT_RELR"),
        "d.so": ("libstdc++.so.6", "GLIBCXX_3.4.20"),
        "e.so": ("libstdc++.so.6", "CXXABI_1.3.8"),
        "f.so": ("libgcc_s.so.1", "GCC_7.0.0"),
    }
    for file, need in needs.items():
        link(file, *need)
    lines = [f"{file}: needs {new} of {name}, which CentOS 7 lacks" for file, (name, new) in needs.items()]
    assert check(tmp_path / "tree") == (1, "\n".join(lines))


def test_a_carried_library_counts_only_if_it_is_found_and_new_enough(link, tmp_path):
    tree, beside = tmp_path / "tree", "-Wl,-rpath,$ORIGIN"
    shutil.copy(link("a.so", "libssl.so.3", "OPENSSL_3.0.0", beside), tree)
    assert check(tree) == (0, "")

    link("b.so", "libssl.so.3", "OPENSSL_3.0.0")
    link("c.so", "libssl.so.3", "OPENSSL_3.2.0", beside)
    assert check(tree)[1].splitlines() == [
        "b.so: needs libssl.so.3, which is not in the tree and which CentOS 7 may lack",
        "c.so: needs OPENSSL_3.2.0 of libssl.so.3, which the tree's copy lacks",
    ]


def test_an_empty_tree_or_a_broken_file_does_not_pass(tmp_path):
    assert check(tmp_path) == (1, f"{tmp_path}: there is no ELF file to check")
    (tmp_path / "cut.so").write_bytes(b"\x7fELF\x02\x01")
    status, errors = check(tmp_path)
    assert (status, errors.split(": ")[:2]) == (1, ["cut.so", "cannot be read"])


def man_page(program):
    return "\n".join(runpy.run_path(str(SCRIPTS / "manual.py"))["man_page"](program))


def test_the_man_page_has_every_command_and_option():
    text = man_page(accelnode).replace(r"\-", "-")
    pending = [("accelnode", accelnode)]
    for path, command in pending:
        if isinstance(command, click.Group):
            pending += [
                (f"{path} {name}", each) for name, each in command.commands.items() if not each.hidden
            ]
            continue
        assert f".SS {path} [OPTIONS]" in text
        for option in command.params:
            if isinstance(option, click.Option) and not option.hidden:
                assert re.search(rf"(?m)^\\fB.*{option.opts[-1]}\b", text), (path, option.opts)


def test_help_text_is_never_taken_for_roff():
    command = click.Command("new", help=".rm a\\b\n\n\b\n'one\n  two")
    text = man_page(click.Group(commands=[command]))
    assert ".SS accelnode new [OPTIONS]\n\\&.rm a\\eb\n.PP\n.nf\n\\&'one\n  two\n.fi\n" in text


def test_the_unit_relies_on_nothing_that_systemd_219_lacks():
    known = {
        *("Description", "After", "Before", "Type", "ExecStart", "EnvironmentFile", "Restart", "RestartSec"),
        *("StartLimitInterval", "RestartPreventExitStatus", "WatchdogSec", "KillMode", "OOMScoreAdjust"),
        *("NoNewPrivileges", "RestrictAddressFamilies", "WantedBy"),
    }
    dispensable = {"CPUWeight", "LockPersonality", "RestrictRealtime"}
    keys = set(re.findall(r"(?m)^(\w+)=", (ROOT / "systemd/accelnode.service").read_text()))
    assert keys - known == dispensable
