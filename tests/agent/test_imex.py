"""IMEX channels, by every kind of delivery."""

import json
import os

import pytest

from modules.nodes import repair_node
from modules.verify import nodes_to_repair
from probes.document import DocumentError
from probes.imex import Imex
from probes.root import HostRoot
from probes.vendors.nvidia.plugin_config import read
from tests.support.agent import accelnode
from tests.support.allocation import GPU, answer, env, findings, install_nvidia, nodes, served, usable
from tests.support.host import parse_config, uuid_of

CHANNEL = "nvidia-caps-imex-channels/channel0"
MAJORS = "Character devices:\n195 nvidia\n509 nvidia-uvm\n"


def config(keys="channelIDs: [0]", allocation=""):
    return f"vendors: {{nvidia: {{imex: {{{keys}}}}}}}\nallocation: {{{allocation}}}"


@pytest.fixture
def host(host):
    host.add_gpu()
    install_nvidia(host)
    host.write("/proc/devices", f"{MAJORS}234 nvidia-caps-imex-channels")
    host.write("/proc/driver/nvidia/params", "ImexChannelCount: 2048\nDeviceFileMode: 432")
    host.write(f"/dev/{CHANNEL}")
    return host


def shared(state):
    return {path.removeprefix("/dev/") for path in state.specs["nvidia"].shared_nodes}


def test_a_channel_that_exists_is_given_only_by_opt_in(host):
    state = served(host)
    assert CHANNEL not in nodes(answer(state, GPU, uuid_of(0))) | shared(state)


@pytest.mark.parametrize(("delivery", "variable"), [("cdi", None), ("mounts", None), ("runtime", "0")])
def test_each_delivery_has_the_channels_that_exist(host, delivery, variable):
    given = answer(served(host, config("channelIDs: [7, 0, 0]", f"delivery: {delivery}")), GPU, uuid_of(0))
    assert [node for node in nodes(given) if "imex" in node] == [CHANNEL]
    assert env(given).get("NVIDIA_IMEX_CHANNELS") == variable


def test_claims_and_generated_specs_have_the_channel(host, tmp_path):
    assert CHANNEL in shared(served(host, config(allocation="mode: dra")))
    (file := tmp_path / "config.yaml").write_text(config())
    options = "--dry-run", "-o", "json", "--host-root", host.root, "--config", file
    (spec,) = json.loads(accelnode("cdi", "generate", *options).stdout)["specs"]
    assert {"path": f"/dev/{CHANNEL}", "permissions": "rw"} in spec["spec"]["containerEdits"]["deviceNodes"]


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can make a device node")
def test_the_node_is_made_under_the_drivers_major_and_with_its_mode(host):
    (vendor,) = host.observe(config("channelIDs: [5, 2048]")).vendors
    (node,) = (each for each in nodes_to_repair(vendor) if "imex" in each.path)
    repair_node(HostRoot(str(host.root), live=True), node, vendor.driver.node_owner)
    made = (host.root / "dev/char/234:5").resolve()
    assert (made.name, made.stat().st_rdev, made.stat().st_mode) == ("channel5", os.makedev(234, 5), 0o20660)


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("/proc/devices", MAJORS, "has not registered nvidia-caps-imex-channels"),
        ("/proc/driver/nvidia/params", "ImexChannelCount: 0", "NVreg_ImexChannelCount is 0"),
    ],
)
def test_a_channel_that_the_driver_lacks_is_left_out_or_withdraws_the_cards(host, path, text, cause):
    host.write(path, text)
    state = served(host, config())
    assert CHANNEL not in nodes(answer(state, GPU, uuid_of(0))) | shared(state)
    assert cause in findings(state)["setting-unused"].evidence
    state = served(host, config("channelIDs: [0], required: true"))
    assert (usable(state), state.specs["nvidia"]) == ({GPU: []}, None)
    assert cause in state.components["nvidia.driver"].message


def test_a_missing_node_is_reported_only_where_the_agent_may_not_make_it(host):
    host.remove(f"/dev/{CHANNEL}")
    assert "setting-unused" not in findings(served(host, config()))
    host.write("/proc/driver/nvidia/params", "ModifyDeviceFiles: 0")
    assert "leave its nodes to you" in findings(served(host, config()))["setting-unused"].evidence


def test_a_named_configuration_gives_channels_or_leaves_ours():
    assert read("a", b"imex: {channelIDs: [0], required: true}").imex == Imex((0,), required=True)
    assert read("a", b"imex: {channelIDs: []}").imex is None


@pytest.mark.parametrize("channel", ["-1", "1048576", "../null"])
def test_a_channel_is_a_minor_number(channel):
    with pytest.raises(DocumentError, match=r"imex\.channelIDs\[0\]"):
        parse_config(config(f"channelIDs: [{channel}]"))


def test_there_are_at_most_64_channels():
    assert len(parse_config(config(f"channelIDs: {[*range(64)]}")).vendors["nvidia"].imex.channel_ids) == 64
    with pytest.raises(DocumentError, match=r"imex\.channelIDs: has 65 entries, more than the limit of 64"):
        parse_config(config(f"channelIDs: {[*range(65)]}"))
