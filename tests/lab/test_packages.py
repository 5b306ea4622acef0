"""The packages in dist/: the .deb in the guest, and all three in scratch roots that have CentOS 7's glibc."""

import fcntl
import json
import os
import re
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path

import pytest

from agent.snapshot.sample import write_sample
from tests.lab.machine import MODULES, soon
from tests.lab.prepare import CURRENT, REPOSITORY

VERSION = version("accelnode")
DEB = REPOSITORY / f"dist/accelnode_{VERSION}_amd64.deb"
RPM = REPOSITORY / f"dist/accelnode-{VERSION}-1.x86_64.rpm"
TARBALL = REPOSITORY / f"dist/accelnode-{VERSION}-linux-x86_64.tar.gz"
TREE = REPOSITORY / "build/accelnode"
CENTOS = REPOSITORY / "build/centos7/x86_64-conda-linux-gnu/sysroot"

OWN_FILES = ("etc/accelnode/config.yaml", "var/lib/accelnode/state.json", "run/accelnode/agent.lock")
# The guest's own agent, which pip installed.
GUEST_AGENT = (
    "/opt/accelnode /etc/accelnode /var/lib/accelnode /var/log/accelnode /run/accelnode "
    "/etc/default/accelnode /etc/systemd/system/accelnode.service "
    "/etc/systemd/system/multi-user.target.wants/accelnode.service"
)

pytestmark = pytest.mark.skipif(
    not all(path.exists() for path in (DEB, RPM, TARBALL, CENTOS)),
    reason="the packages have not been built: use `make test-lab`",
)


def run(*command, status=0, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def touch(root, *files):
    for file in files:
        (root / file).parent.mkdir(parents=True, exist_ok=True)
        (root / file).touch()


def traces(root):
    return {str(path.relative_to(root)) for path in root.rglob("*accelnode*")}


def guest_traces(node):
    places = "/etc /opt /usr/bin /usr/lib/systemd /usr/share /var /run"
    pruned = "-name '*.aside' -prune -o -name containerd -prune -o -name kubelet -prune"
    # find exits 1 if a directory vanishes under it, so check for a known file instead of the exit status.
    found = set(node.attempt(f"find {places} {pruned} -o -name '*accelnode*' -print")[1].split())
    assert "/etc/kubernetes/accelnode.conf" in found
    return found


@pytest.fixture
def vacated(node):
    """The guest with its pip-installed agent moved aside."""
    each = f"for each in {GUEST_AGENT}; do"
    there = "[ -e {0} ] || [ -L {0} ] || continue"
    try:
        node.sh(
            f"systemctl stop accelnode; {each} {there.format('$each')}; mv $each $each.aside; done; "
            "systemctl daemon-reload"
        )
        yield node
    finally:
        print(node.attempt("journalctl -u accelnode -n 30 --no-pager; dpkg --purge accelnode")[1])
        node.sh(
            f"{each} {there.format('$each.aside')}; rm -rf $each; mv $each.aside $each; done; "
            "systemctl daemon-reload; systemctl restart accelnode"
        )
        soon(node.is_healthy)


def test_the_deb_installs_offline_serves_and_purges(vacated):
    node = vacated
    before = guest_traces(node)
    shutil.copy(DEB, node.share)
    node.unload("nvidia_peermem")
    node.sh("mkdir /etc/accelnode; cp /etc/accelnode.aside/config.yaml /etc/accelnode")

    node.sh(f"dpkg --force-unsafe-io --install /mnt/{DEB.name}")
    soon(node.is_healthy)
    assert node.sh("systemctl is-enabled accelnode") == "enabled"
    pid = node.sh("systemctl show --property MainPID --value accelnode")
    assert node.sh(f"readlink /proc/{pid}/exe").startswith("/opt/accelnode/bin/python")
    assert node.sh("/usr/bin/accelnode --version").endswith(VERSION)
    soon(lambda: node.component("nvidia.metrics")["state"] == "ready")  # a worker runs on the bundled Python
    assert node.start_pod("from-deb", {"cambricon.com/mlu": 1}) & {"cambricon_dev0", "cambricon_dev1"}

    node.sh("dpkg --remove accelnode")
    assert node.attempt("systemctl is-active accelnode")[1].strip() == "inactive"
    assert node.modules() >= set(MODULES)
    node.sh("ls /etc/accelnode/config.yaml /var/lib/accelnode/state.json /run/accelnode/ready/all")

    node.sh("dpkg --purge accelnode")
    assert guest_traces(node) - before == set()


@pytest.fixture
def centos(tmp_path):
    """CentOS 7's glibc and no other library, a shell, and stand-ins for systemd's tools that log calls."""
    root = tmp_path / "root"
    shutil.copytree(CENTOS / "lib64", root / "lib64", symlinks=True)
    for directory in ("bin", "proc", "run/systemd/system"):
        (root / directory).mkdir(parents=True)
    shutil.copy(CURRENT / "debian/root/usr/bin/busybox", root / "bin/sh")
    for tool in ("systemctl", "deb-systemd-helper", "deb-systemd-invoke"):
        (root / "bin" / tool).write_text('#!/bin/sh\necho "$*" >>/told\n')
        (root / "bin" / tool).chmod(0o755)
    touch(root, "dev/null", "dev/random", "dev/urandom", "var/lib/dpkg/status", "var/lib/dpkg/updates/.keep")
    yield root
    shutil.rmtree(root)


def inside(root, *command):
    # The loader reads /proc to find the program's own directory.
    mounts = 'mount -t proc proc "$0/proc"; for n in /dev/null /dev/*random; do mount --bind $n "$0$n"; done'
    return run("unshare", "--mount", "sh", "-ec", f'{mounts}; exec chroot "$0" "$@"', root, *command)


def systemd_calls(root):
    lines = (root / "told").read_text().splitlines()
    (root / "told").unlink()
    return [line.removeprefix("--quiet ").removesuffix(" accelnode.service") for line in lines]


def dpkg(root):
    return "dpkg", "--root", root, "--log", os.devnull, "--force-depends", "--force-unsafe-io"


def rpm(root):
    return "rpm", "--root", root, "--dbpath", "/rpmdb", "--nodeps"


def test_upgrading_the_deb_restarts_the_service_and_keeps_its_files(centos):
    assert run("ar", "t", DEB).split() == ["debian-binary", "control.tar.gz", "data.tar.gz"]
    run(*dpkg(centos), "--install", DEB)
    systemd_calls(centos)
    touch(centos, *OWN_FILES)
    run(*dpkg(centos), "--install", DEB)
    assert [each for each in systemd_calls(centos) if each in ("stop", "restart")] == ["restart"]
    assert all((centos / file).exists() for file in OWN_FILES)
    assert inside(centos, "/usr/bin/accelnode", "--version") == f"accelnode, version {VERSION}\n"


def test_the_rpm_asks_for_nothing_newer_than_rpm_4_11():
    features = re.findall(r"rpmlib\((\w+)\)", run("rpm", "--query", "--requires", "--package", RPM))
    assert set(features) == {"CompressedFileNames", "FileDigests", "PayloadFilesHavePrefix"}
    tags = "%{PAYLOADFORMAT} %{PAYLOADCOMPRESSOR} %{FILEDIGESTALGO}"
    assert run("rpm", "--query", "--queryformat", tags, "--package", RPM) == "cpio gzip 8"


def test_the_rpm_installs_runs_on_glibc_2_17_upgrades_and_erases(centos):
    run(*rpm(centos), "--install", RPM)
    assert systemd_calls(centos) == ["enable", "daemon-reload", "start"]

    python = "/opt/accelnode/bin/python3", "-I"
    glibc = "import grpc, os; print(os.confstr('CS_GNU_LIBC_VERSION'))"
    assert inside(centos, *python, "-c", glibc) == "glibc 2.17\n"
    shutil.copy(REPOSITORY / "packaging/host/selftest.py", centos)
    inside(centos, *python, "/selftest.py")
    assert inside(centos, "/usr/bin/accelnode", "--version") == f"accelnode, version {VERSION}\n"
    (centos / "sample").mkdir()
    write_sample(centos / "sample")
    report = json.loads(inside(centos, "/usr/bin/accelnode", "probe", "--host-root=/sample", "-o", "json"))
    assert {"nvidia", "mellanox"} <= {device["vendor"] for device in report["devices"]}
    shutil.rmtree(centos / "sample")
    run(*rpm(centos), "--verify", "--nouser", "--nogroup", "accelnode")  # running rewrote no .pyc

    touch(centos, *OWN_FILES)
    run(*rpm(centos), "--reinstall", RPM)
    assert systemd_calls(centos) == ["daemon-reload", "try-restart"]

    run(*rpm(centos), "--erase", "accelnode")
    assert systemd_calls(centos) == ["disable", "stop", "daemon-reload"]
    assert traces(centos) == {os.path.dirname(file) for file in OWN_FILES}


@pytest.fixture(scope="module")
def installer(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tarball")
    run("tar", "--extract", "--file", TARBALL, "--directory", directory)
    yield directory / f"accelnode-{VERSION}/install"
    shutil.rmtree(directory)


def test_the_tarball_installs_upgrades_and_uninstalls(installer, centos):
    run(installer, "--root", centos)
    assert inside(centos, "/usr/local/bin/accelnode", "--version") == f"accelnode, version {VERSION}\n"
    links = [path for path in centos.rglob("*accelnode*") if path.is_symlink()]
    assert len(links) == 6  # the command, the man page, three completions and the enabled unit
    assert all((centos / path.readlink().relative_to("/")).is_file() for path in links)

    enabled = centos / "etc/systemd/system/multi-user.target.wants/accelnode.service"
    enabled.unlink()
    touch(centos, *OWN_FILES, "etc/accelnode/kubeconfig", "opt/accelnode/lib/outdated")
    run(installer, "--root", centos)
    assert not enabled.is_symlink()
    assert not (centos / "opt/accelnode/lib/outdated").exists()
    assert all((centos / file).exists() for file in OWN_FILES)

    run(centos / "opt/accelnode/uninstall", "--purge")
    assert traces(centos) == {"etc/accelnode"}
    assert os.listdir(centos / "etc/accelnode") == ["kubeconfig"]


@pytest.mark.parametrize("how", ["remove", "purge the tarball", "purge the deb"])
def test_removal_and_a_purge_beside_a_running_agent_keep_its_files(how, installer, tmp_path):
    touch(tmp_path, *OWN_FILES, "opt/accelnode/uninstall")
    uninstall = shutil.copy2(installer.with_name("accelnode") / "uninstall", tmp_path / "opt/accelnode")
    with (tmp_path / "run/accelnode/agent.lock").open() as lock:
        if how == "remove":
            run(uninstall)
        else:
            fcntl.flock(lock, fcntl.LOCK_EX)
            postrm = REPOSITORY / "packaging/host/debian/postrm"
            command = (postrm, "purge") if "deb" in how else (uninstall, "--purge")
            assert "Another accelnode" in run(*command, env=os.environ | {"DPKG_ROOT": str(tmp_path)})
    assert all((tmp_path / file).exists() for file in OWN_FILES)


def test_nothing_installs_over_what_pip_installed(installer, centos):
    touch(centos, "opt/accelnode/pyvenv.cfg")
    for command in (
        (installer, "--root", centos),
        (*rpm(centos), "--install", RPM),
        (*dpkg(centos), "--install", DEB),
    ):
        assert "/opt/accelnode was installed by pip" in run(*command, status=1)
        assert os.listdir(centos / "opt/accelnode") == ["pyvenv.cfg"]


def test_the_man_page_is_valid_and_each_shell_completes(tmp_path):
    share = TREE / "share"
    run("mandoc", "-Tlint", "-Wwarning", share / "accelnode.8")
    (tmp_path / "accelnode").write_text(f'#!/bin/sh\nexec {TREE}/bin/python3 -I {TREE}/bin/accelnode "$@"\n')
    (tmp_path / "accelnode").chmod(0o755)
    scripts = {
        "bash": "COMP_WORDS=(accelnode doc) COMP_CWORD=1; _accelnode_completion accelnode; echo $COMPREPLY",
        "zsh": "words=(accelnode doc) CURRENT=2; _describe() { echo ${(P)3} }; _accelnode_completion",
        "fish": "complete --do-complete 'accelnode doc'",
    }
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "HOME": str(tmp_path)}
    for shell, script in scripts.items():
        preamble = "compdef() {}; " if shell == "zsh" else ""
        output = run(shell, "-c", f"{preamble}source {share}/accelnode.{shell}; {script}", env=variables)
        assert output.startswith("doctor"), (shell, output)


def test_the_tree_is_compiled_and_names_no_place_where_it_was_built():
    sources = list((TREE / "lib").rglob("*.py"))
    assert sources
    assert [each for each in sources if not any(each.parent.glob(f"__pycache__/{each.stem}.*.pyc"))] == []
    places = [
        f"--regexp={place}/" for place in (REPOSITORY / "build", REPOSITORY / "dist", Path.home() / ".local")
    ]
    run("grep", "--recursive", "--files-with-matches", "--fixed-strings", *places, TREE, status=1)
