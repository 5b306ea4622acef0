import pytest
from msgspec.structs import replace

from modules.command import Completed
from modules.explain import HOPELESS, explain
from modules.modprobe import Attempt, Load

LOAD = Load("nvidia", "nvidia_peermem", needs=("nvidia",), log_tags=("NVRM",), peermem=True)
SYMBOL = "ib_register_peer_memory_client"
DRIVER = Load("nvidia", "nvidia")
NO_DRM = "nvidia: Unknown symbol drm_gem_object_free (err -2)"


def attempt(error, *lines, load=LOAD, **facts):
    said = Completed(1, f"modprobe: ERROR: could not insert '{load.module}': {error}")
    return Attempt(load, said, loaded=False, kernel_lines=lines, **facts)


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (attempt("Invalid argument"), "built-without-peer-api"),
        (
            attempt(
                "Invalid argument",
                f"nvidia_peermem: disagrees about version of symbol {SYMBOL}",
                f"nvidia_peermem: Unknown symbol {SYMBOL} (err -22)",
            ),
            "rdma-stack-mismatch",
        ),
        (
            attempt("Unknown symbol in module", f"nvidia_peermem: Unknown symbol {SYMBOL} (err -2)"),
            "peer-api-missing",
        ),
        (
            attempt("Invalid argument", "nvidia_peermem: disagrees about version of symbol nv_x"),
            "symbol-mismatch",
        ),
        (
            attempt("Invalid argument", "nvidia-peermem ERROR invalid peerdirect_support param value"),
            "bad-parameter",
        ),
        (attempt("Key was rejected by service"), "unsigned"),
        (attempt("Operation not permitted", "Loading of unsigned module is rejected"), "unsigned"),
        (attempt("Operation not permitted", locked_down=True), "unsigned"),
        (attempt("Operation not permitted"), "not-permitted"),
        (attempt("Operation not permitted", locked_down=True, privileged=False), "not-root"),
        (attempt("Module nvidia-peermem not found in directory /lib/modules/6.8"), "not-installed"),
        (attempt("Exec format error"), "wrong-format"),
        (attempt("Unknown symbol in module", NO_DRM, load=DRIVER), "missing-dependency"),
        (attempt("Invalid argument", NO_DRM.replace("-2", "-22"), load=DRIVER), "symbol-mismatch"),
        (
            attempt("Unknown symbol in module", NO_DRM, load=replace(DRIVER, after_upgrade=True)),
            "symbol-mismatch",
        ),
    ],
)
def test_failures_that_a_retry_cannot_fix(failure, reason):
    verdict = explain(failure)
    assert (verdict.reason, verdict.reason in HOPELESS) == (reason, True)
    assert verdict.evidence == (failure.modprobe.output, *failure.kernel_lines)


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        (
            attempt("Invalid argument", "nvidia-peermem ERROR error while registering client"),
            "registration-refused",
        ),
        (
            attempt("No such device", "NVRM: The NVIDIA probe routine was not called for 8 device(s)."),
            "no-device",
        ),
        (attempt("Invalid argument", load=Load("nvidia", "nvidia")), "load-failed"),
        (Attempt(LOAD, Completed(0, ""), loaded=False), "not-loaded"),
        (Attempt(LOAD, Completed(None, "", timed_out=True), loaded=False), "timed-out"),
    ],
)
def test_failures_that_a_retry_may_fix(failure, reason):
    assert (explain(failure).reason, reason in HOPELESS) == (reason, False)


def test_another_vendors_lines_are_not_evidence():
    verdict = explain(
        attempt("Invalid argument", f"cambricon_peermem: disagrees about version of symbol {SYMBOL}")
    )
    assert (verdict.reason, len(verdict.evidence)) == ("built-without-peer-api", 1)


def test_an_unreadable_log_is_not_taken_for_an_empty_log():
    unread = Attempt(LOAD, Completed(1, "Invalid argument"), loaded=False, kernel_lines=None)
    assert "probably" in explain(unread).message
    assert "probably" not in explain(attempt("Invalid argument")).message


def test_it_says_when_dmabuf_will_do():
    load = Load("nvidia", "nvidia_peermem", peermem=True, dmabuf=True)
    assert "DMA-BUF" in explain(attempt("Invalid argument", load=load)).message


def test_a_format_error_is_not_blamed_on_the_kernel_version_alone():
    assert "compressed" in explain(attempt("Exec format error")).remedy


@pytest.mark.parametrize("errno", ["Invalid argument", "Operation not permitted"])
@pytest.mark.parametrize(
    ("said", "reason"),
    [
        ("modprobe: ERROR: could not insert 'nvidia_current_peermem': No such device\n", "no-device"),
        ("", "load-failed"),
    ],
)
def test_the_errno_that_modprobe_makes_up_for_a_failed_rule_is_no_evidence(errno, said, reason):
    said += "modprobe: ERROR: Error running install command 'x' for module nvidia_peermem: retcode 1\n"
    said += f"modprobe: ERROR: could not insert 'nvidia_peermem': {errno}"
    assert explain(Attempt(LOAD, Completed(1, said), loaded=False)).reason == reason


def test_cambricons_peermem_logs_under_another_name(host):
    host.add_nic()
    host.add_mlu()
    line = "[mlu_peer_mem:mlu_mem_client_init:331] Cannot register peer memory client."
    verdict = explain(attempt("Invalid argument", line, load=host.decide().actions["cambricon"][0]))
    assert (verdict.reason, verdict.evidence[-1]) == ("registration-refused", line)
