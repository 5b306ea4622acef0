"""Fails if any ELF file in a tree needs more than CentOS 7 has.

Usage: glibc.py TREE
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.dynamic import DynamicSection
from elftools.elf.elffile import ELFFile
from elftools.elf.gnuversions import GNUVerDefSection, GNUVerNeedSection

# The libraries that may come from the host, and their newest symbol versions on CentOS 7 (PEP 599).
HOST_LIBRARIES = {
    *("ld-linux-x86-64.so.2", "libc.so.6", "libdl.so.2", "libm.so.6", "libpthread.so.0", "libresolv.so.2"),
    *("librt.so.1", "libutil.so.1", "libgcc_s.so.1", "libstdc++.so.6"),
}
NEWEST = {"GLIBC": (2, 17), "GLIBCXX": (3, 4, 19), "CXXABI": (1, 3, 7), "GCC": (4, 8, 0)}


def elf_files(tree: Path) -> Iterator[Path]:
    for path in sorted(tree.rglob("*")):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                if file.read(4) == b"\x7fELF":
                    yield path


def _dynamic(path: Path, kind: str) -> list[str]:
    with path.open("rb") as file:
        sections = [each for each in ELFFile(file).iter_sections() if isinstance(each, DynamicSection)]
        return [getattr(tag, kind) for each in sections for tag in each.iter_tags(f"DT_{kind.upper()}")]


def needed_libraries(path: Path) -> list[str]:
    return _dynamic(path, "needed")


def _needed_versions(path: Path) -> dict[str, list[str]]:
    with path.open("rb") as file:
        return {
            str(library.name): [version.name for version in versions]
            for section in ELFFile(file).iter_sections()
            if isinstance(section, GNUVerNeedSection)
            for library, versions in section.iter_versions()
        }


def _defined_versions(path: Path) -> set[str]:
    with path.open("rb") as file:
        return {
            next(names).name
            for section in ELFFile(file).iter_sections()
            if isinstance(section, GNUVerDefSection)
            for _, names in section.iter_versions()
        }


def _directories(path: Path, kind: str) -> list[Path]:
    """The RPATH or RUNPATH entries relative to $ORIGIN, which are the only ones that move with the tree."""
    entries = ":".join(_dynamic(path, kind)).split(":")
    return [Path(each.replace("$ORIGIN", str(path.parent))) for each in entries if each.startswith("$ORIGIN")]


def _search_path(path: Path, tree: Path) -> list[Path]:
    """Where the loader looks for libraries: the file's RUNPATH, or else its RPATH and then Python's."""
    if _dynamic(path, "runpath"):
        return _directories(path, "runpath")
    python = tree / "bin/python3"
    return _directories(path, "rpath") + (_directories(python, "rpath") if python.exists() else [])


def _centos_has(version: str) -> bool:
    family, _, number = version.partition("_")
    parts = number.split(".")  # or a name, such as GLIBC_ABI_DT_RELR
    return family in NEWEST and all(map(str.isdigit, parts)) and tuple(map(int, parts)) <= NEWEST[family]


def unmet_needs(path: Path, tree: Path) -> Iterator[str]:
    versions, directories = _needed_versions(path), _search_path(path, tree)
    for library in dict.fromkeys([*needed_libraries(path), *versions]):
        wanted = versions.get(library, [])
        if carried := next((each / library for each in directories if (each / library).exists()), None):
            if lacking := sorted(set(wanted) - _defined_versions(carried)):
                yield f"needs {', '.join(lacking)} of {library}, which the tree's copy lacks"
        elif library not in HOST_LIBRARIES:
            yield f"needs {library}, which is not in the tree and which CentOS 7 may lack"
        elif lacking := sorted(each for each in wanted if not _centos_has(each)):
            yield f"needs {', '.join(lacking)} of {library}, which CentOS 7 lacks"


def main(tree: Path) -> None:
    files, problems = list(elf_files(tree)), []
    if not files:
        sys.exit(f"{tree}: there is no ELF file to check")
    for path in files:
        try:
            problems += [f"{path}: {problem}" for problem in unmet_needs(path, tree)]
        except ELFError as error:
            problems.append(f"{path}: cannot be read: {error}")
    if problems:
        sys.exit("\n".join(problems))
    print(f"{tree}: none of {len(files)} ELF files needs more than CentOS 7 has (glibc 2.17)")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]))
