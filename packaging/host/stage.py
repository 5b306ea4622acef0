"""Stages /opt/accelnode: the one tree that the .deb, the RPM and the tarball all carry.

It holds conda-forge's Python and manylinux2014 wheels, both of which are built for glibc 2.17.
"""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import distributions
from pathlib import Path
from tempfile import TemporaryDirectory

from glibc import elf_files, needed_libraries

HERE = Path(__file__).resolve().parent
REPOSITORY = HERE.parents[1]
PREFIX = "/opt/accelnode"
PYTHON = "3.13"
STDLIB = f"lib/python{PYTHON}"
SITE = f"{STDLIB}/site-packages"

UNUSED_STDLIB = (
    *("site-packages", "__pycache__", "config-*", "*.orig", "ensurepip", "venv", "test", "pydoc_data"),
    *("idlelib", "tkinter", "_tkinter.*", "turtle*", "dbm", "curses", "_curses*"),
    *("readline.*", "_test*", "_ctypes_test.*", "_xxtestfuzz.*", "xxlimited*", "xxsubtype.*"),
)
# The agent sends plain JSON through the Kubernetes client, and uses neither its types nor its asyncio half.
UNUSED_FILES = (
    *("kubernetes/aio", "kubernetes/client/api/[!_]*", "kubernetes/client/models/[!_]*"),
    *("prometheus_client/aiohttp", "pygments/lexers/[!_]*", "zstandard/_cffi.*", "bin", "example.py"),
    "**/*.pyi",
)
UNUSED_DISTRIBUTIONS = {
    *("aiohappyeyeballs", "aiohttp", "aiohttp_retry", "aiosignal", "attrs", "frozenlist", "multidict"),
    *("propcache", "yarl", "markdown_it_py", "mdurl", "tzdata"),
}


def run(*command: str | Path, **variables: str) -> None:
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))[:300]} failed:\n{done.stdout}{done.stderr}")


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def fetch_python(conda: Path) -> None:
    run(
        *("micromamba", "create", "--yes", "--no-pyc", "--prefix", conda, "--relocate-prefix", PREFIX),
        *("--override-channels", "--channel", "conda-forge", f"python={PYTHON}", "libstdcxx"),
        CONDA_OVERRIDE_GLIBC="2.17",
    )


def copy_python(conda: Path, tree: Path) -> None:
    shutil.copytree(conda / STDLIB, tree / STDLIB, ignore=shutil.ignore_patterns(*UNUSED_STDLIB))
    (tree / "bin").mkdir()
    shutil.copy(conda / f"bin/python{PYTHON}", tree / "bin")
    (tree / "bin/python3").symlink_to(f"python{PYTHON}")
    # OpenSSL looks for trusted certificates here. Red Hat keeps them in a file, the others in a directory.
    (tree / "ssl").mkdir()
    (tree / "ssl/cert.pem").symlink_to("/etc/pki/tls/cert.pem")
    (tree / "ssl/certs").symlink_to("/etc/ssl/certs")


def install_wheels(conda: Path, site: Path, scratch: Path) -> None:
    # pip runs on the Python that ships, because the lock's markers depend on its version.
    install = (sys.executable, "-m", "pip", "--python", conda / "bin/python3", "install", "--target", site)
    wheels = ("--no-compile", "--no-deps", "--only-binary=:all:", "--platform=manylinux2014_x86_64")
    run(*install, *wheels, "--require-hashes", "--requirement", HERE.parent / "runtime.lock")
    os.chdir(REPOSITORY)
    run(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", scratch)
    # Install by name: given a path, pip would record that path in the tree.
    run(*install, *wheels, "--no-index", "--find-links", scratch, "accelnode")


def trim(site: Path) -> None:
    for distribution in list(distributions(path=[str(site)])):
        if distribution.name.replace("-", "_") in UNUSED_DISTRIBUTIONS:
            for top in {file.parts[0] for file in distribution.files or ()} - {".."}:
                remove(site / top)
    for pattern in UNUSED_FILES:
        for path in list(site.glob(pattern)):
            remove(path)


def copy_libraries(conda: Path, tree: Path) -> None:
    """Copies from conda every shared library that the tree links to, which is all but glibc."""
    pending = list(elf_files(tree))
    while pending:
        for name in needed_libraries(pending.pop()):
            source, copy = conda / "lib" / name, tree / "lib" / name
            if source.exists() and not copy.exists():
                shutil.copy(source, copy)
                pending.append(copy)


def copy_licences(conda: Path, tree: Path) -> None:
    """Collects conda's licences, most from its package cache. A wheel's licence stays in its .dist-info."""
    licences = tree / "share/licenses"
    (licences / "accelnode").mkdir(parents=True)
    shutil.copy(REPOSITORY / "LICENSE", licences / "accelnode")
    contents = [f"{each.name} {each.version}" for each in distributions(path=[str(tree / SITE)])]
    for record in (conda / "conda-meta").glob("*.json"):
        package = json.loads(record.read_text())
        if package["name"] == "readline":  # GCC's libraries bring their exception, but not the GPL itself
            gpl = Path(package["extracted_package_dir"], "info/licenses/COPYING")
            shutil.copy(gpl, licences / "GPL-3.0")
        if not any((tree / file).is_file() for file in package["files"] if not file.startswith("ssl/")):
            continue
        texts = [conda / file for file in package["files"] if file.startswith("share/licenses/")]
        texts += filter(Path.is_file, Path(package["extracted_package_dir"], "info/licenses").rglob("*"))
        if not texts and package["license"] != "blessing":  # SQLite is in the public domain
            sys.exit(f"conda's {package['name']} comes without the text of its licence")
        (licences / package["name"]).mkdir()
        for text in texts:
            shutil.copy(text, licences / package["name"])
        contents.append(f"{package['name']} {package['version']}")
    (tree / "share/contents.txt").write_text("\n".join(sorted(contents, key=str.lower)) + "\n")


def stage(tree: Path, scratch: Path) -> None:
    conda, python = scratch / "conda", (tree / "bin/python3", "-I", "-B")
    fetch_python(conda)
    copy_python(conda, tree)
    install_wheels(conda, tree / SITE, scratch / "wheel")
    trim(tree / SITE)
    copy_libraries(conda, tree)
    copy_licences(conda, tree)
    run("strip", "--strip-unneeded", *elf_files(tree))
    for program in ("accelnode", "accelnode-slurm-health"):
        shutil.copy(HERE / program, tree / "bin")
    shutil.copy(REPOSITORY / "systemd/accelnode.service", tree / "share")
    # Validate .pyc files by hash, because packaging changes modification times.
    compileall = ("-m", "compileall", "-q", "-f", "-j0", "--invalidation-mode=checked-hash")
    run(*python, *compileall, "-s", tree, "-p", PREFIX, tree / STDLIB)
    run(*python, HERE / "selftest.py")
    run(*python, HERE / "manual.py", tree / "share")
    run("chmod", "-R", "u=rwX,go=rX", tree)


def main(destination: str) -> None:
    for program in ("micromamba", "strip"):
        if not shutil.which(program):
            sys.exit(f"The packages need {program} to build. See docs/installing.md.")
    tree = Path(destination).resolve()
    tree.mkdir(parents=True)
    with TemporaryDirectory() as scratch:
        stage(tree, Path(scratch))


if __name__ == "__main__":
    main(*sys.argv[1:])
