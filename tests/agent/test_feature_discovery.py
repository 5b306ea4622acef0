"""GPU Feature Discovery's labels for MIG, vGPU and the fabric, from the stand-in NVML's answers."""

import pytest

from agent.cluster.families import families_with_owners, family_of
from agent.cluster.node import Node
from agent.configuration.settings import resolve
from agent.decide.labels import vendor_of
from agent.reporting.documents import labels_json
from probes.document import DocumentError
from tests.support.allocation import served, usable
from tests.support.host import NVIDIA, PROFILES
from tests.support.instances import write_capability

FIRST, SECOND = "0000:0f:00.0", "0000:47:00.0"
H100 = "NVIDIA-H100-80GB-HBM3"
SEVEN = ["1g.10gb"] * 7
SMALL = {
    "memory": "9984",
    "multiprocessors": "16",
    "slices.gi": "1",
    "slices.ci": "1",
    "engines.copy": "1",
    "engines.decoder": "1",
    "engines.encoder": "0",
    "engines.jpeg": "1",
    "engines.ofa": "0",
}


@pytest.fixture
def read(host, nvml):
    """A function that gives two GPUs their MIG devices (None: MIG off) and returns NVML's traits of each."""
    for minor, address in enumerate((FIRST, SECOND)):
        host.add_gpu(address, minor, model="NVIDIA H100 80GB HBM3")

    def read(first=None, second=None, words=""):
        traits = {FIRST: nvml.traits(FIRST, words, first), SECOND: nvml.traits(SECOND, words, second)}
        host.write("/proc/driver/nvidia/capabilities/mig/config")
        host.remove("/proc/driver/nvidia/capabilities")
        for gpu, each in enumerate(traits.values()):
            names = [entry.partition(",")[0] for entry in each.get("partitions", "").split() if "," in entry]
            for number, path in enumerate(path for name in names for path in (name.partition("/")[0], name)):
                write_capability(host, path, 100 * gpu + number, gpu)
        return traits

    return read


def decided(host, keys, traits=None, now=1000.0):
    return served(host, f"vendors: {{nvidia: {{{keys}}}}}", traits=traits, now=now)


def under(state, prefix=""):
    prefix = f"nvidia.com/{prefix}"
    return {k.removeprefix(prefix): v for k, v in labels_json(state).items() if k.startswith(prefix)}


def gist(state, resource="gpu"):
    found = under(state, f"{resource}.")
    return tuple(map(found.get, ("product", "count", "memory", "replicas", "sharing-strategy")))


def test_whole_gpus(host, read):
    expected = """
        cuda.driver. major=550 minor=54 rev=15
        cuda.driver-version. major=550 minor=54 revision=15 full=550.54.15
        cuda.runtime. major=12 minor=8
        cuda.runtime-version. major=12 minor=8 full=12.8
        gpu. clique=7b000000-0000-0000-0000-000000000005.32766 compute.major=9 compute.minor=0 count=2
        gpu. family=hopper machine=unknown memory=81559 mode=compute present=true
        gpu. product=NVIDIA-H100-80GB-HBM3 replicas=1 sharing-strategy=none
        mig. capable=true strategy=single
        mps. capable=false
        vgpu. present=false
    """
    rows = (line.split() for line in expected.strip().splitlines())
    state = decided(host, "migStrategy: single", read(words="cluster=5 clique=32766"))
    assert under(state) == dict((prefix + pair).split("=") for prefix, *pairs in rows for pair in pairs)


@pytest.mark.parametrize(
    ("words", "key", "value"),
    [
        ("no-mig", "mig.capable", "false"),
        (f"no-mig@{FIRST}", "mig.capable", "true"),
        (f"no-mig MigMode=999@{FIRST}", "mig.capable", None),
        (f"vgpu@{SECOND}", "vgpu.present", "true"),
        ("VirtualizationMode=3", "vgpu.present", "false"),
        ("VirtualizationMode=999", "vgpu.present", None),
        ("clique=1", "gpu.clique", None),
        ("cluster=1 joining", "gpu.clique", None),
        ("cluster=1 fabric-status=999", "gpu.clique", None),
        (f"cluster=1 clique=2@{FIRST}", "gpu.clique", None),
        (f"cluster=1 cluster=2@{FIRST}", "gpu.clique", None),
        (f"cluster=1 no-fabric@{FIRST}", "gpu.clique", "7b000000-0000-0000-0000-000000000001.0"),
    ],
)
def test_what_the_cards_say_together(host, read, words, key, value):
    assert under(decided(host, "", read(words=words))).get(key) == value


def test_a_clique_outlasts_a_failing_call_but_not_leaving_the_fabric(host, read):
    before = under(decided(host, "", read(words="cluster=1")))
    for now in (2000.0, 3000.0):
        assert under(decided(host, "", read(words="fail=999"), now)) == before
    left = read(words="joining")
    assert under(decided(host, "", left, 4000.0)) == before
    assert before.keys() - under(decided(host, "", left, 4060.0)).keys() == {"gpu.clique"}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("", (f"{H100}-MIG-1g.10gb", "14", "9984", "1", "none")),
        ("replicas: 2", (f"{H100}-MIG-1g.10gb-SHARED", "14", "9984", "2", "time-slicing")),
        ("replicas: 2, renameShared: true", (f"{H100}-MIG-1g.10gb", "14", "9984", "2", "time-slicing")),
    ],
)
def test_single_describes_the_mig_devices(host, read, keys, expected):
    state = decided(host, f"migStrategy: single, {keys}", read(SEVEN, SEVEN))
    assert gist(state) == expected
    assert under(state, "gpu.").items() >= (SMALL | {"family": "hopper"}).items()
    assert not under(state, "mig-")
    own = labels_json(state)
    assert (own["accelnode.io/nvidia.count"], own["accelnode.io/nvidia.memory"]) == ("2", "81559")


@pytest.mark.parametrize("second", [None, [], ["7g.80gb"], ["1g.10gb+me"]])
def test_single_is_invalid_unless_every_card_has_devices_of_one_profile(host, read, second):
    decided(host, "migStrategy: single", read(SEVEN, SEVEN))
    state = decided(host, "migStrategy: single, replicas: 2", read(SEVEN, second))
    assert gist(state) == (f"{H100}-MIG-INVALID", "0", "0", "0", "")
    assert not under(state, "gpu.engines.")


@pytest.mark.parametrize(("renames", "ending"), [("false", "-SHARED"), ("true", "")])
def test_mixed_describes_each_resource_that_it_offers(host, read, renames, ending):
    keys = f"migStrategy: mixed, renameShared: {renames}, replicasByResource: {{'*/mig-1g.10gb.me': 3}}"
    state = decided(host, keys, read(["3g.40gb", "1g.10gb+me", "1g.10gb"], SEVEN))
    plain = {"product": f"{H100}-MIG-1g.10gb", "count": "8", "replicas": "1", "sharing-strategy": "none"}
    assert {k: v for k, v in under(state, "mig-1g.10gb.").items() if k[:3] != "me."} == SMALL | plain
    media = f"{H100}-MIG-1g.10gb.me{ending}", "1", "9984", "3", "time-slicing"
    assert gist(state, "mig-1g.10gb.me") == media
    assert gist(state, "mig-3g.40gb") == (f"{H100}-MIG-3g.40gb", "1", "40448", "1", "none")
    labels = labels_json(state)
    for resource, ids in usable(state).items():
        name = resource.removesuffix(".shared")
        assert int(labels[f"{name}.count"]) * int(labels[f"{name}.replicas"]) == len(ids)
    for key in (f"nvidia.com/{name}" for name in under(state)):
        assert (family_of(key), vendor_of(key, PROFILES)) == ("gpuFeatureDiscovery", "nvidia")


@pytest.mark.parametrize("strategy", ["none", "mixed"])
def test_gpus_in_mig_mode_are_counted_and_have_no_replicas(host, read, strategy):
    keys = f"migStrategy: {strategy}, replicas: 2"
    assert gist(decided(host, keys, read(SEVEN, []))) == (H100, "2", "81559", "0", "none")
    assert gist(decided(host, keys, read(SEVEN))) == (f"{H100}-SHARED", "2", "81559", "2", "time-slicing")


def test_beside_mig_the_model_that_is_whole_is_the_one_described(host, read):
    traits = read(SEVEN)
    host.add_gpu(SECOND, 1, model="Tesla T4")
    traits[SECOND] |= {"memory": "15360", "family": "turing"}
    state = decided(host, "migStrategy: mixed", traits)
    assert gist(state) == ("Tesla-T4", "1", "15360", "1", "none")
    assert (under(state)["gpu.family"], gist(state, "mig-1g.10gb")[0]) == ("turing", f"{H100}-MIG-1g.10gb")


def test_a_long_model_name_is_cut_to_make_room_for_the_mig_profile(host, read):
    traits = read(["1g.10gb+me"], ["1g.10gb+me"])
    host.add_gpu(FIRST, 0, model="NVIDIA RTX PRO 6000 Blackwell Server Edition")
    product = gist(decided(host, "migStrategy: single, replicas: 2", traits))[0]
    assert product == "NVIDIA-RTX-PRO-6000-Blackwell-Server-Edit-MIG-1g.10gb.me-SHARED"


@pytest.mark.parametrize("strategy", ["single", "mixed"])
def test_a_new_layout_leaves_nothing_of_the_old_and_needs_no_grace(host, read, strategy):
    keys = f"migStrategy: {strategy}"
    whole = under(decided(host, keys, read()))
    decided(host, keys, read(SEVEN, SEVEN))
    state = decided(host, keys, read(["7g.80gb"], ["7g.80gb"]))
    assert gist(state, "gpu" if strategy == "single" else "mig-7g.80gb")[1:3] == ("2", "81152")
    assert "1g.10gb" not in str((under(state), host.memory.cards))
    assert under(decided(host, keys, read())) == whole


def test_a_layout_that_nvml_has_yet_to_list_is_not_called_invalid(host, read):
    before = gist(decided(host, "migStrategy: single", read(SEVEN, SEVEN)))
    read(["7g.80gb"], ["7g.80gb"])
    assert gist(decided(host, "migStrategy: single", now=2000.0)) == before
    assert gist(decided(host, "migStrategy: single", now=2060.0)) == (None,) * 5


@pytest.mark.parametrize("strategy", ["single", "mixed"])
def test_a_lost_driver_takes_the_mig_labels_only_after_the_grace(host, read, strategy):
    keys = f"migStrategy: {strategy}"
    before = under(decided(host, keys, read(SEVEN, SEVEN)))
    # No readings, as after a restart: the labels come from the stored state.
    assert under(decided(host, keys, now=1500.0)) == before
    host.unload(*NVIDIA)
    host.remove("/proc/driver/nvidia")
    assert under(decided(host, keys, now=2000.0)) == before
    assert "1g.10gb" not in str(under(decided(host, keys, now=2060.0)))


@pytest.mark.parametrize(
    ("key", "is_theirs"),
    [
        ("mig.config", False),
        ("mig.config.state", False),
        ("vgpu.config.state", False),
        ("mig.capable", True),
        ("mig-1g.10gb.count", True),
    ],
)
def test_mig_and_vgpu_config_labels_do_not_belong_to_feature_discovery(key, is_theirs):
    key = f"nvidia.com/{key}"
    fields = {"manager": "another", "fieldsV1": {"f:metadata": {"f:labels": {f"f:{key}": {}}}}}
    metadata = {
        "name": "a",
        "uid": "a",
        "resourceVersion": "1",
        "labels": {key: "x"},
        "managedFields": [fields],
    }
    owners = families_with_owners(Node.from_json({"metadata": metadata}))
    assert (bool(owners), bool(family_of(key))) == (is_theirs, is_theirs)


def with_group(host, selector, config):
    file = host.root / "config.yaml"
    file.write_text(f"nodeGroups: [{{name: one, selector: '{selector}', config: {config}}}]")
    return resolve({"config": str(file), "host_root": str(host.root)}).by_node


def test_a_node_stays_in_the_group_that_partitions_its_cards(host, read):
    selector = f"nvidia.com/gpu.product={H100},nvidia.com/gpu.count=2,nvidia.com/gpu.memory>80000"
    groups = with_group(host, selector, "{vendors: {nvidia: {migStrategy: single, replicas: 2}}}")
    for layouts in ((None, None), (SEVEN, None), (SEVEN, SEVEN)):
        labels = labels_json(decided(host, "migStrategy: single, replicas: 2", read(*layouts)))
        assert groups.choose(labels, None).group == "one"
    assert groups.choose(labels | {"accelnode.io/nvidia.count": "4"}, None).group is None


@pytest.mark.parametrize(
    "selector", [f"nvidia.com/gpu.product={H100}-MIG-1g.10gb", "nvidia.com/gpu.slices.gi=1"]
)
def test_a_group_may_select_on_a_layout_that_it_does_not_change(host, read, selector):
    labels = labels_json(decided(host, "migStrategy: single", read(SEVEN, SEVEN)))
    assert (
        with_group(host, selector, "{vendors: {nvidia: {replicas: 2}}}").choose(labels, None).group == "one"
    )
    with pytest.raises(DocumentError, match="cannot choose the group"):
        with_group(host, selector, "{vendors: {nvidia: {migStrategy: mixed}}}")
