"""Virtual functions while the kernel adds or removes them, when they have no `physfn` link."""

import pytest

PORT = ["0000:00:01.0"]


@pytest.fixture
def parent(host):
    return host.function(
        "0000:04:00.0", "15b3:1021", "020700", above=PORT, sriov_totalvfs=8, sriov_vf_device="101e"
    )


def found(host):
    return {str(device.address): device.managed for device in host.observe().devices}


@pytest.mark.parametrize("driver", [None, "mlx5_core"])
def test_a_virtual_function_without_its_link_is_not_a_card(host, parent, driver):
    function = host.function("0000:04:00.2", "15b3:101e", "020700", above=PORT, driver=driver)
    assert found(host) == {"0000:04:00.0": True}
    host.link(f"{function}/physfn", parent)
    assert found(host) == {"0000:04:00.0": True, "0000:04:00.2": False}


def test_a_second_port_and_one_that_was_passed_into_a_vm_are_cards(host, parent):
    host.function("0000:04:00.1", "15b3:1021", "020700", above=PORT)
    host.function("0000:05:00.0", "15b3:101e", "020700", above=["0000:00:02.0"])
    assert found(host) == {"0000:04:00.0": True, "0000:04:00.1": True, "0000:05:00.0": True}
