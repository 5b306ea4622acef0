"""The active checks of `accelnode check`: real workers on stand-in libraries. The lab has real libibverbs."""

import asyncio
import errno
import os

import pytest
from msgspec.structs import replace

from agent.check import rates
from agent.check.rates import Measurement
from agent.check.run import Run
from agent.configuration.expect import ExpectedCards
from agent.persistence.memory import Claim, Hold
from agent.state import Holding
from probes.versions import Library
from tests.support.allocation import GPU, KUBELET
from tests.support.checking import build_all, install, plan_for, run, server, soft_roce
from tests.support.host import uuid_of

FIRST, SECOND = "0000:03:00.0", "0001:03:00.0"
PATH, OTHER_PATH = f"{FIRST} to mlx5_0", f"{SECOND} to mlx5_1"
TRANSFERS = "rdma-peermem", "rdma-dmabuf"


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    return build_all(tmp_path_factory.mktemp("libraries"))


@pytest.fixture
def libraries(host, built):
    install(host, built)
    yield built
    (built / "trouble").unlink(missing_ok=True)


@pytest.fixture
def check(host, libraries):
    def check(trouble="", config="", deadline=60, rates=False, **options):
        (libraries / "trouble").write_text(trouble)
        return run(plan_for(host, config, **options), deadline, rates)

    return check


def verdicts(found):
    """Each check's result, except those of rate checks, which depend on the test machine."""
    return {key: each.result for key, each in found.items() if not each.rates}


def not_passed(found):
    return {key: result for key, result in verdicts(found).items() if result != "pass"}


def test_data_moves_on_every_card_between_cards_and_by_both_routes(host, check):
    server(host)
    found = check(rates=True)
    own = [(card, name) for card in (FIRST, SECOND) for name in ("context", "memory", "peer-copy")]
    controls = [(f"mlx5_{n}", "rdma-control") for n in range(2)]
    moved = [(path, name) for path in (PATH, OTHER_PATH) for name in TRANSFERS]
    assert verdicts(found) == dict.fromkeys((*own, *controls, *moved), "pass")
    directions = {name: [*each.rates] for (_, name), each in found.items() if each.rates}
    assert directions == {
        "rdma-control-rate": ["in"],
        "copy-rate": ["in", "out"],
        "peer-rate": ["out"],
        **{f"{name}-rate": ["in", "out"] for name in TRANSFERS},
    }
    assert found[FIRST, "peer-copy"].evidence == f"to {SECOND}"


@pytest.mark.parametrize("add", ["add_mlu", "add_dcu"])
def test_the_other_vendors_libraries(host, check, add):
    server(host, 1).remove(f"/sys/bus/pci/devices/{FIRST}")
    cards = "0000:05:00.0", "0000:06:00.0"
    for number, address in enumerate(cards):
        getattr(host, add)(address, number)
    host.load("cambricon_peermem")
    found = check("roce no-dmabuf@0000:06")
    assert [found[card, name].result for card in cards for name in ("memory", "peer-copy")] == ["pass"] * 4
    assert [found[f"{card} to mlx5_0", "rdma-peermem"].result for card in cards] == ["pass"] * 2
    with open("/proc/kallsyms", "rb") as file:
        exports = add == "add_mlu" or b" pci_p2pdma" in file.read()
    by_dmabuf = [found[f"{card} to mlx5_0", "rdma-dmabuf"].result for card in cards]
    assert by_dmabuf == ["pass" if exports else "skipped", "skipped"]


TROUBLES = [
    ("corrupt", "memory", "fail", "wrong data: 1 of 33554432 bytes read back from its memory differ"),
    ("deaf", "memory", "fail", "wrong data"),
    ("crash", "context", "fail", "(Segmentation fault) | assertion failed in the library"),
    ("cuCtxSynchronize=214", "memory", "fail", "cuCtxSynchronize: CUDA_ERROR_ECC_UNCORRECTABLE (214)"),
    ("cuMemAlloc_v2=2", "context", "unknown", "cuMemAlloc_v2: (2)"),
    ("cuDevicePrimaryCtxRetain=46", "context", "unknown", "(46)"),
]


def test_each_cards_trouble_is_its_own_result(host, check):
    server(host, len(TROUBLES) + 1)
    found = check(" ".join(f"{trouble}@{n}:03" for n, (trouble, *_) in enumerate(TROUBLES)))
    expected = {}
    for n, (_, name, result, said) in enumerate(TROUBLES):
        card = f"000{n}:03:00.0"
        expected |= {(card, name): result, **{(f"{card} to mlx5_{n}", each): "skipped" for each in TRANSFERS}}
        assert (said in found[card, name].evidence, bool(found[card, name].remedy)) == (
            True,
            result == "fail",
        )
    assert not_passed(found) == expected
    assert found["0006:03:00.0 to mlx5_6", "rdma-peermem"].result == "pass"


@pytest.mark.parametrize(
    ("trouble", "failed", "skipped"),
    [
        (f"stuck=1@{FIRST}", (FIRST, "memory"), TRANSFERS),
        (f"stuck=3@{FIRST}", (FIRST, "copy-rate"), TRANSFERS),
        ("peer-hang", (PATH, "rdma-peermem"), ["rdma-dmabuf"]),
    ],
)
def test_a_hang_fails_its_test_and_ends_its_worker(host, check, trouble, failed, skipped):
    server(host, 1)
    found = check(trouble, deadline=6, rates="copy-rate" in failed)
    assert {key: each.result for key, each in found.items() if each.is_broken} == {failed: "fail"}
    assert found[failed].measured == "it hung: there was no answer in 6 s"
    assert {found[PATH, name].result for name in skipped} == {"skipped"}


def test_an_interrupted_check_does_not_wait_for_a_worker_that_hangs(host, libraries, monkeypatch):
    monkeypatch.setattr("agent.check.worker._ENDING_SECONDS", 3600)
    (libraries / "trouble").write_text("stuck=1")
    plan = replace(plan_for(server(host, 1)), root="/")

    async def interrupted():
        def progress(line):
            if line == f"{FIRST}: context: pass":
                asyncio.get_running_loop().call_later(0.5, task.cancel)

        task = asyncio.ensure_future(Run(plan, 3600, progress).checks())
        await asyncio.wait([task], timeout=60)
        return task.cancelled()

    assert asyncio.run(interrupted())


@pytest.mark.parametrize(
    ("trouble", "results", "said"),
    [
        ("misdirected", ["fail", "pass"], "bytes written by RDMA differ"),
        ("unpinnable", ["fail", "pass"], "ibv_reg_mr: Bad address"),
        ("peer-status=4", ["fail", "fail"], "status 4 (local protection error), vendor error 81"),
        (f"ibv_reg_dmabuf_mr={errno.EINVAL}", ["pass", "fail"], "ibv_reg_dmabuf_mr: Invalid argument"),
        (f"ibv_reg_dmabuf_mr={errno.EOPNOTSUPP}", ["pass", "skipped"], "Operation not supported"),
        ("no-dmabuf", ["pass", "skipped"], "CUDA has no DMA-BUF"),
    ],
)
def test_memory_registration_alone_is_no_pass(host, check, trouble, results, said):
    server(host, 1)
    found = check(trouble)
    assert (found["mlx5_0", "rdma-control"].result, found[FIRST, "memory"].result) == ("pass", "pass")
    assert [found[PATH, name].result for name in TRANSFERS] == results
    assert said in " ".join(found[PATH, name].evidence for name in TRANSFERS)


def test_a_route_that_the_label_promises_may_not_be_unsupported(host, check):
    server(host, 1).unload("nvidia_peermem")
    host.peer_api(False)
    host.nvidia_version("550.54.15", open_module=True)
    assert not_passed(check()) == {(PATH, "rdma-peermem"): "skipped"}
    assert check("no-dmabuf")[PATH, "rdma-dmabuf"].result == "fail"


@pytest.mark.parametrize(
    ("trouble", "result"),
    [
        ("status=12", "fail"),
        ("crash", "fail"),
        ("roce link-local status=12", "unknown"),
        (f"ibv_reg_mr={errno.ENOMEM}", "unknown"),  # the limit on locked memory
        (f"ibv_create_qp={errno.EOPNOTSUPP}", "skipped"),  # an EFA returns this error
    ],
)
def test_a_dead_port_is_not_blamed_on_gpudirect(host, check, trouble, result):
    server(host, 1)
    found = check(f"{trouble}@0:0")
    assert not_passed(found) == {
        ("mlx5_0", "rdma-control"): result,
        **{(PATH, n): "skipped" for n in TRANSFERS},
    }


def test_copies_between_cards(host, check):
    server(host, 3).remove("/usr/lib/x86_64-linux-gnu/libibverbs.so.1")
    found = check(f"no-peers@{FIRST} peer-corrupt@{SECOND}")
    assert [found[f"000{n}:03:00.0", "peer-copy"].result for n in range(3)] == ["skipped", "fail", "unknown"]


def test_a_slow_card_fails_beside_its_peer_and_below_a_floor(host, check):
    server(host)
    expect = "expect: {vendors: [{name: nvidia, cards: [{deviceId: 20b0, count: 2, rdmaGigabits: 99999}]}]}"
    found = check(f"slow=60000@{FIRST} no-peers no-dmabuf", expect, rates=True)
    assert [found[card, "copy-rate"].result for card in (FIRST, SECOND)] == ["fail", "pass"]
    slow = found[OTHER_PATH, "rdma-peermem-rate"]
    assert (slow.result, slow.is_broken, slow.expected) == ("fail", False, "at least 99999.0 Gb/s")


def test_a_library_that_does_not_load_is_no_verdict(host, libraries):
    plan = plan_for(server(host, 1))
    broken = replace(plan.cards[0], library=Library("/", os.devnull), path=None)
    assert verdicts(run(replace(plan, cards=(broken,)))) == {(FIRST, "context"): "unknown"}


@pytest.mark.parametrize(
    ("gigabytes", "floor", "results"),
    [
        ([50, 48, 52, 25], None, "pass pass pass fail"),
        ([25, 25, 50, 50], None, "fail fail pass pass"),
        ([25, 25], None, "pass pass"),
        ([25, 25], 40, "fail fail"),
        ([50], 40, "pass"),
        ([50], None, "unknown"),
    ],
)
def test_rates_are_judged_by_peers_and_by_expect(gigabytes, floor, results):
    expected = ExpectedCards(model="*", count=1, copy_gigabytes=floor)
    alike = [
        Measurement("copy-rate", "", ("a",), {"in": 50e9, "out": each * 1e9}, expected) for each in gigabytes
    ]
    other = Measurement("copy-rate", "", ("another model",), {"in": 999e9, "out": 999e9})
    assert [rates.judge(each, [*alike, other]).result for each in alike] == results.split()


def untried(plan):
    return {(each.subject, each.name): f"{each.result}: {each.evidence}" for each in plan.untried}


@pytest.mark.parametrize(
    ("holding", "tested"),
    [
        (Holding(GPU, (uuid_of(0),)), [SECOND]),
        (Holding("nvidia.com/gpu.shared", (f"{uuid_of(1)}::3",)), [FIRST]),
        (Holding(GPU, ("7",), ("/dev/nvidia1",)), [FIRST]),
        (Holding(GPU, ("7",)), []),  # an id that cannot be traced could be either card
        (Holding("example.com/fuse", ("7",)), [FIRST, SECOND]),
    ],
)
def test_a_card_that_a_pod_has_is_skipped(host, libraries, holding, tested):
    plan = plan_for(server(host), kubelet=replace(KUBELET, holdings=(holding,)))
    assert [card.address for card in plan.cards] == tested
    assert set(untried(plan).values()) <= {"skipped: it is given to a pod"}


def test_a_plan_opens_its_accelerators_and_the_nics_that_carry_their_data(host, libraries):
    server(host).write("/sys/class/infiniband/mlx5_1/ports/1/state", "1: DOWN")
    assert plan_for(host).addresses == {FIRST, SECOND, "0000:04:00.0"}
    soft_roce(host)
    assert plan_for(host, rdma_device="rxe0").addresses == {FIRST, SECOND}


def test_claims_holds_and_exclusions_are_skipped(host, libraries):
    server(host)
    host.memory = replace(host.memory, claims={"u": Claim("team", "one", {"nvidia-0000-03-00-0": ("gpu",)})})
    assert untried(plan_for(host)) == {(FIRST, "context"): "skipped: it is given to a pod"}
    host.memory = replace(host.memory, claims={}, holds={"mellanox": Hold("firmware")})
    assert untried(plan_for(host))[PATH, "rdma-peermem"] == "skipped: mlx5_0: mellanox is on hold: firmware"
    host.memory = replace(host.memory, holds={"nvidia": Hold("reset")})
    assert set(untried(plan_for(host)).values()) == {"skipped: nvidia is on hold: reset"}
    host.memory = replace(host.memory, holds={})
    plan = plan_for(host, f"vendors: {{nvidia: {{exclude: ['{FIRST}']}}}}")
    assert [card.address for card in plan.cards] == [SECOND]


def test_what_cannot_be_tried_says_why(host, built):
    server(host).add_spu(node="spu0")
    assert set(untried(plan_for(host)).values()) == {
        "unknown: libcuda.so.1 is not installed",
        "skipped: no driver library is known for moffett",
    }
    install(host, built, "libcuda.so.1")
    assert untried(plan_for(host))[PATH, "rdma-peermem"] == "unknown: libibverbs.so.1 is not installed"
    install(host, built)
    host.write("/sys/class/infiniband/mlx5_0/ports/1/state", "1: DOWN")
    host.nvidia_gpu(SECOND, 1, "NVIDIA GeForce RTX 4090", uuid_of(1))
    found = untried(plan_for(host))
    assert found[PATH, "rdma-dmabuf"] == "skipped: no port of mlx5_0 is active"
    assert "consumer GPUs" in found[OTHER_PATH, "rdma-peermem"]


def test_naming_an_rdma_device_is_suggested_only_if_the_host_has_one(host, libraries):
    host.add_gpu(FIRST, 0)
    assert {(each.evidence, each.remedy) for each in plan_for(host).untried} == {("it has no RDMA NIC", "")}
    soft_roce(host)
    assert {each.remedy for each in plan_for(host).untried} == {"Name a device with --rdma-device."}


def test_an_rdma_device_without_a_pci_function_can_be_named(host, libraries):
    server(host, 1)
    assert (
        "unknown: this host has no RDMA device rxe0" in untried(plan_for(host, rdma_device="rxe0")).values()
    )
    soft_roce(host)
    for plan in (plan_for(host, rdma_device="rxe0"), plan_for(host, "check: {rdmaDevice: rxe0}")):
        assert (plan.cards[0].path.subject, plan.cards[0].path.promised) == (f"{FIRST} to rxe0", None)
