"""The soak's plan and model. `make soak` runs the soak."""

import subprocess
import sys

import pytest

from tests.soak import checks
from tests.soak.daemon import REPOSITORY
from tests.soak.faults import KINDS
from tests.soak.faults.cards import Block, Unplug
from tests.soak.faults.disks import FullDisk
from tests.soak.faults.edits import EmptyConfig, Exclude, Replicate
from tests.soak.faults.kills import HangWorker
from tests.soak.faults.log_lines import FatalLine, TransientLine
from tests.soak.hardware import NVIDIA, Card
from tests.soak.model import Model
from tests.soak.plan import ROUND, Plan

GPU, OTHER = Card(NVIDIA, 0, 0, 0x10), Card(NVIDIA, 1, 0, 0x12)


def model_of(*faults):
    model = Model((GPU, OTHER))
    for fault in faults:
        model.begin(fault)
    return model


def offer(*cards):
    return {NVIDIA.resource: {card.id: card in cards for card in (GPU, OTHER)}}


def objections(model, offers):
    return list(checks.of_offers(model, offers, rdma_nodes=set()))


def python(*arguments, **environment):
    command = sys.executable, *arguments
    return subprocess.run(command, cwd=REPOSITORY, env=environment, check=True, stdout=subprocess.PIPE).stdout


def test_the_soak_shares_no_code_with_the_agent():
    program = "import sys, tests.soak.run; print(*{name.partition('.')[0] for name in sys.modules})"
    packages = set(python("-c", program).decode().split())
    assert "tests" in packages
    assert not packages & {"agent", "modules", "probes"}


def test_a_seed_gives_the_same_steps_in_another_process():
    listed = python(
        "-m", "tests.soak", "--list", "--seed=7", "--replay=2", "--faults=300", PYTHONHASHSEED="1"
    )
    assert listed.decode().splitlines() == [f"host 2: {step}" for step in Plan(7, 2).steps(300)]


@pytest.mark.parametrize("seed", range(5))
def test_a_replay_takes_the_same_steps_up_to_its_last_check(seed):
    whole, replay = (list(Plan(seed, 0).steps(count)) for count in (500, 7 * ROUND))
    begins = [index for index, step in enumerate(replay) if step.action == "begin"]
    check = next(index for index in range(begins[-1], len(replay)) if replay[index].action == "check")
    assert len(begins) == 7 * ROUND
    assert replay[: check + 1] == whole[: check + 1]


@pytest.mark.parametrize("seed", range(5))
def test_faults_overlap_and_all_are_over_at_a_rest(seed):
    active, most = set(), 0
    for step in Plan(seed, 0).steps(450):
        if step.action == "begin" and step.fault.end:
            active.add(step.fault)
        elif step.action == "end":
            active.remove(step.fault)
        assert not (step.action == "rest" and active)
        most = max(most, len(active))
    assert step.action == "rest"
    assert most >= 5


def test_the_soak_of_ci_has_every_kind():
    (line,) = (line for line in (REPOSITORY / ".ci/run").read_text().splitlines() if "make soak" in line)
    listed = python("-m", "tests.soak", "--list", *line.split('"')[1].split()).decode().splitlines()
    assert {words[3] for words in map(str.split, listed) if words[2] == "begin"} == {k.name for k in KINDS}


@pytest.mark.parametrize(
    "fault",
    [Unplug(GPU), FatalLine(GPU, "xid-79"), Exclude(GPU, GPU.id), Block(GPU, "driver_override")],
    ids=str,
)
def test_a_card_must_leave_the_offer_and_return(fault):
    model = model_of(fault)
    assert objections(model, offer(OTHER)) == []
    assert objections(model, offer(GPU, OTHER)) == [f"{GPU} stays on offer during {fault}"]
    model.end(fault)
    assert objections(model, offer(GPU, OTHER)) == []
    assert objections(model, offer(OTHER))[0].startswith(f"{GPU} is sound and not on offer")


def test_every_replica_must_be_on_offer():
    model, ids = model_of(Replicate(NVIDIA, 2)), [f"{card.id}::{n}" for card in (GPU, OTHER) for n in (0, 1)]
    assert objections(model, {NVIDIA.resource: dict.fromkeys(ids, True)}) == []
    assert len(objections(model, {NVIDIA.resource: dict.fromkeys(ids[1:], True)})) == 1


def test_an_empty_file_keeps_the_last_good_configuration():
    exclusion, emptied = Exclude(GPU, GPU.address), EmptyConfig()
    model = model_of(exclusion, emptied, Exclude(OTHER, OTHER.address))
    model.end(exclusion)
    assert objections(model, offer(OTHER)) == []
    model.end(emptied)
    assert objections(model, offer(GPU)) == []


def test_a_hung_library_may_keep_a_card_from_recovering():
    hang = HangWorker(NVIDIA)
    model = model_of(TransientLine(GPU, "xid-8"), hang)
    assert objections(model, offer(OTHER)) == objections(model, offer(GPU, OTHER)) == []
    assert objections(model, offer(GPU))
    model.end(hang)
    assert objections(model, offer(OTHER))


@pytest.mark.parametrize(("disk", "stored"), [("run", True), ("state", False)])
def test_a_recovery_is_final_only_once_it_is_stored(disk, stored):
    model = model_of(FullDisk(disk), TransientLine(GPU, "xid-8"))
    model.checked()
    model.begin(HangWorker(NVIDIA))
    assert model.is_sound(GPU) == stored


def test_once_a_fault_is_known_no_single_list_may_offer_its_card():
    model = model_of(FatalLine(GPU, "xid-79"))
    assert not list(checks.of_every_list(model, NVIDIA.resource, {GPU.id: True}))
    model.checked()
    assert list(checks.of_every_list(model, NVIDIA.resource, {GPU.id: True}))


def test_no_list_may_have_a_new_id():
    assert list(checks.of_every_list(model_of(), NVIDIA.resource, {GPU.address: False})) == [
        f"an id has changed: nvidia.com/gpu lists {GPU.address}"
    ]
