"""What `accelnode check` assumes of libibverbs, CUDA and HIP, against their own headers and libraries."""

import ctypes
import re
import subprocess

import pytest
from elftools.elf.elffile import ELFFile

from probes.exercise import verbs_abi
from probes.vendors.hygon import hip_api
from probes.vendors.nvidia import cuda_api
from tests.lab.prepare import CURRENT, REPOSITORY
from tests.support.sampling import SOURCES

GUEST, HEADERS = CURRENT / "debian/root", CURRENT / "headers/env"
CUDA = "cuda.h", f"-I{HEADERS}/targets/x86_64-linux/include"
HIP = "hip/hip_runtime_api.h", f"-I{HEADERS.parent}/usr/include", "-D__HIP_PLATFORM_AMD__"

pytestmark = pytest.mark.usefixtures("loopback")


def errors_in(command, source):
    done = subprocess.run(
        [*command, "-fsyntax-only", "-xc", "-"], input=source, capture_output=True, text=True
    )
    return re.findall("error: .*", done.stderr) or ([done.stderr] if done.returncode else [])


def false_claims(command, header, claims):
    """The compiler's errors for `claims`. A false claim is appended to prove that all were evaluated."""
    lines = (f'_Static_assert({each}, "{each}");' for each in (*claims, "sizeof(int) == 3"))
    *errors, last = errors_in(command, "\n".join((f"#include <{header}>", "#include <stddef.h>", *lines)))
    assert "sizeof(int) == 3" in last
    return errors


def exported(path):
    with open(path, "rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        return {symbol.name for symbol in symbols if symbol["st_shndx"] != "SHN_UNDEF"}


def constants(module, *prefixes):
    return {name: value for name, value in vars(module).items() if name.startswith(prefixes)}


def test_every_offset_and_constant_of_verbs():
    claims = [f"{name} == {value}" for name, value in constants(verbs_abi, "IBV_").items()]
    for name, (size, fields) in verbs_abi.LAYOUTS.items():
        claims += [f"sizeof(struct {name}) == {size}"] * bool(size)
        for field, (offset, kind) in fields.items():
            claims.append(f"offsetof(struct {name}, {field}) == {offset}")
            claims.append(f"sizeof(((struct {name} *)0)->{field}) == {ctypes.sizeof(kind)}")
    assert len(claims) > 120
    compiler = next((GUEST / "usr/bin").glob("gcc-[0-9]*")).name
    assert false_claims(["chroot", GUEST, compiler], "infiniband/verbs.h", claims) == []


def test_libibverbs_exports_every_function_that_is_called():
    called = set(re.findall(r'[."](ibv_\w+)', (REPOSITORY / "probes/exercise/verbs.py").read_text()))
    called -= {*verbs_abi.LAYOUTS, "ibv_post_send", "ibv_poll_cq"}  # the last two are inline
    assert len(called) > 12
    assert called - exported(GUEST / "usr/lib/x86_64-linux-gnu/libibverbs.so.1") == set()


class Recorder:
    """A library in which everything succeeds, and every question is answered with 1."""

    def __init__(self):
        self.calls = {}

    def __getattr__(self, name):
        def call(*arguments):
            self.calls[name] = arguments
            for each in (each._obj for each in arguments if hasattr(each, "_obj")):
                each.value = b"1" if isinstance(each, ctypes.c_char_p) else 1
            return 0

        return call


def calls_of(module, monkeypatch):
    monkeypatch.setattr(ctypes, "CDLL", lambda _: Recorder())
    monkeypatch.setattr(hip_api, "_KERNEL_SYMBOLS", ())
    api = module.Api("")
    api.start({"a": None})
    for address in "ab":
        api.use(address)
    api.describe(1), api.allocate(1), api.allocate_pinned(1), api.copy_in(1, 1, 1), api.copy_out(1, 1, 1)
    api.wait(), api.export(1, 1), api.reach("a"), api.copy_to_peer("a", 1, 1, 1)
    return api.library.calls


def claims_about(calls, options, tmp_path):
    """Yields C assertions that each argument, and each output buffer, has the size that the header says."""
    header, *flags = options
    assert errors_in(["cc", *flags, "-aux-info", tmp_path / "all"], f"#include <{header}>") == []
    declared = dict(re.findall(r"(\w+) \((.*)\);", (tmp_path / "all").read_text()))
    for name, arguments in calls.items():
        parameters = [each for each in declared[name].split(", ") if each != "void"]
        for kind, argument in zip(parameters, arguments, strict=True):
            output = getattr(argument, "_obj", None)
            plain = {int: 4, bytes: 8}.get(type(argument))
            yield f"sizeof({kind}) == {8 if output is not None else plain or ctypes.sizeof(argument)}"
            if output is not None and kind != "void *":
                yield f"sizeof(*({kind})0) == {ctypes.sizeof(output)}"


def test_the_cuda_calls_fit_nvidias_header_and_the_real_libcuda(monkeypatch, tmp_path):
    calls = calls_of(cuda_api, monkeypatch)
    claims = [f"{name} == {value}" for name, value in constants(cuda_api, "CU_", "CUDA_").items()]
    assert (len(calls), len(claims)) == (16, 5)
    assert false_claims(["cc", CUDA[1]], CUDA[0], [*claims, *claims_about(calls, CUDA, tmp_path)]) == []
    debians = CURRENT / "nvidia_debian/root/usr/lib/x86_64-linux-gnu/nvidia/current/libcuda.so.1"
    for library in (debians, *(CURRENT / "cuda_compat").glob("*/libcuda.so.1")):
        assert calls.keys() - exported(library) == set()
    # cuda.h #defines an outdated function's name to its newer version, so no name we call may be a macro.
    assert (
        errors_in(
            ["cc", CUDA[1]],
            "#include <cuda.h>\n" + "".join(f"#ifdef {n}\n#error {n}\n#endif\n" for n in calls),
        )
        == []
    )


def test_the_hip_calls_fit_amds_header_and_libraries(monkeypatch, tmp_path):
    calls = calls_of(hip_api, monkeypatch)
    hsa = {name: calls.pop(name) for name in list(calls) if name.startswith("hsa_")}
    named = constants(hip_api, "HIP_").items()
    claims = [f"hip{name[4:].title().replace('_', '')} == {value}" for name, value in named]
    assert (len(calls), len(hsa), len(claims)) == (11, 1, 4)
    assert false_claims(["cc", *HIP[1:]], HIP[0], [*claims, *claims_about(calls, HIP, tmp_path)]) == []
    options = "hsa/hsa_ext_amd.h", f"-I{HEADERS}/include"
    assert false_claims(["cc", options[1]], options[0], claims_about(hsa, options, tmp_path)) == []
    assert calls.keys() - exported(HEADERS / "lib/libamdhip64.so") == set()
    assert hsa.keys() <= exported(HEADERS / "lib/libhsa-runtime64.so")


@pytest.mark.parametrize(("source", "options"), [("cuda.c", CUDA), ("hip.c", HIP)])
def test_the_stand_ins_have_the_real_prototypes(source, options):
    command = "cc", "-w", "-DWITH_HEADER", '-DTROUBLE=""', f"-I{SOURCES}", *options[1:]
    assert errors_in(command, (SOURCES / source).read_text()) == []
