"""A DCU that has virtual devices."""

import pytest

from agent.configuration.schema import Config
from agent.decide.acceptance.idle import reasons_to_skip
from agent.slurm.gres import left_out
from tests.support.allocation import served, usable

FIRST, SECOND = "0000:37:00.0", "0000:3b:00.0"
VDEV = "PciBusId: {}\ncu_mask: 0x000000000000ffff\ncu_mask: 0x0\ncu_count: 16\nmem: 4096 MiB\ndevice_id: 0\n"


@pytest.fixture
def host(host):
    host.add_dcu(FIRST, 0)
    host.add_dcu(SECOND, 1)
    return host


def offered(host, mode="device-plugin"):
    state = served(host, f"allocation: {{mode: {mode}}}")
    claimable = [each.address for each in state.claimable.values() if each.offered]
    return claimable or usable(state).get("hygon.com/dcu", [])


@pytest.mark.parametrize("mode", ["device-plugin", "hami", "dra"])
@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("/etc/vdev/vdev3.conf", VDEV.format(SECOND.upper())),
        ("/etc/dmi_mig_config/ci/dev1gi3ci0.conf", f"pci: {SECOND}\nid: 3\npci: {SECOND}\nid: 0"),
    ],
)
def test_a_card_is_not_offered_whole_until_its_virtual_devices_are_gone(host, mode, path, text):
    assert offered(host, mode) == [FIRST, SECOND]
    host.write(path, text)
    assert offered(host, mode) == [FIRST]
    host.remove(path)
    assert offered(host, mode) == [FIRST, SECOND]


def test_a_split_card_is_skipped_without_a_fault_and_other_cards_keep_their_numbers(host):
    host.write("/etc/vdev/vdev0.conf", VDEV.format(FIRST))
    state = served(host)
    verdict = state.vendors[0].devices[0].verdict
    assert (verdict.state, verdict.reason) == ("skipped", "virtual-devices")
    assert "/etc/vdev/vdev0.conf" in verdict.message
    assert state.components["hygon.driver"].state == "ready"
    assert [finding for finding in state.findings if finding.device == FIRST] == []
    assert [device.names for device in state.specs["hygon"].devices] == [("1", SECOND)]


def test_a_vdev_file_that_names_no_card_withdraws_all_and_a_directory_withdraws_none(host):
    host.write("/etc/vdev/vdev0.conf/left-by-docker")
    assert offered(host) == [FIRST, SECOND]
    host.write("/etc/vdev/vdev1.conf", "cu_count: 16")
    assert offered(host) == []


def test_the_plugin_slurm_and_check_say_why_they_skip_split_cards(host):
    for number, address in enumerate((FIRST, SECOND)):
        host.write(f"/etc/vdev/vdev{number}.conf", VDEV.format(address))
    state = served(host)
    assert state.components["hygon.device-plugin"].reason == "virtual-devices"
    for reasons in (left_out(state), reasons_to_skip(state, Config(), host.memory, None)):
        assert "/etc/vdev/vdev1.conf" in reasons[SECOND]
