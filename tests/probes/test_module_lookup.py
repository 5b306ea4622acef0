"""Module names are resolved as kmod resolves them, and no rule is run."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.snapshot.sample import RELEASE
from probes.install_rules import MAX_COMMAND, parse_install
from tests.support.allocation import findings

RULES = "/etc/modprobe.d/nvidia.conf"
DEBIAN = """\
install nvidia modprobe -i nvidia-current $CMDLINE_OPTS
install nvidia-uvm modprobe nvidia ; modprobe -i nvidia-current-uvm $CMDLINE_OPTS
"""


def first_step(host, config=""):
    return host.decide(config).state.steps[0]


@pytest.fixture
def cold(host):
    host.function("0000:0f:00.0", "10de:20b0", "030200")
    host.install("nvidia", "nvidia_current", "nvidia_current_uvm", "nvidia_384", "ipmi_devintf")
    return host


@pytest.mark.parametrize(
    ("rules", "file"),
    [
        ("", "nvidia"),
        (DEBIAN, "nvidia-current"),
        ("\ufeff" + DEBIAN.replace("\n", "\r\n").replace(" ", " \t"), "nvidia-current"),
        ("alias nvidia nvidia-384", "nvidia-384"),
        ("alias nvid?[a-c]* nvidia_384", "nvidia-384"),
        ("alias nvidia gone\nalias nvidia nvidia_384", "nvidia-384"),
        ("alias nvidia nvidia_384\nalias nvidia_384 nvidia_current", "nvidia-384"),
        ("alias nvidia nvidia_384\n" + DEBIAN, "nvidia-384"),
        ("alias nvidia gone", None),
        ("install nvidia* /sbin/modprobe --ignore-install nvidia-384", "nvidia-384"),
        (DEBIAN + "install nvidia /bin/false", "nvidia-current"),
        ("install nvidia modprobe ipmi_devintf; modprobe -qi nvidia && modprobe nvidia-uvm", "nvidia"),
        (
            "install nvidia PATH=$PATH:/bin; if /sbin/modprobe -i nvidia; then mknod /dev/x c 1 2; fi",
            "nvidia",
        ),
        ("install nvidia modprobe -i nvidia-legacy || modprobe -i nvidia-384", "nvidia-384"),
        ("install nvidia modprobe -r nvidia-384; modprobe -C /x.conf nvidia-current", "nvidia-current"),
        ("install nvidia modprobe nvidia-new\nalias nvidia-new nvidia-384", "nvidia-384"),
        ("install nvidia /sbin/insmod /opt/driver/nvidia.ko", "nvidia"),
        ("install nvidia modprobe -i nvidia-gone", None),
        ("install nvidia modprobe -i nvidia-384 $CMDLINE_OPTS || modprobe -i nvidia", "nvidia-384"),
        ("install nvidia modprobe -i nvidia-current-uvm-470 || modprobe -i nvidia-384", "nvidia-384"),
        (DEBIAN + "install nvidia* /bin/false", "nvidia-current"),
        ("install nvidia* modprobe --ignore-install ${MODPROBE_MODULE}", "nvidia"),
        ("install nvidia echo try#1; modprobe -i nvidia-384 # it's the old one", "nvidia-384"),
        (DEBIAN + "softdep nvidia pre: ipmi_devintf", "nvidia"),
        (DEBIAN + "softdep nvidia pre: gone", "nvidia-current"),
    ],
)
def test_the_file_that_modprobe_would_insert(cold, rules, file):
    cold.write(RULES, rules)
    module = cold.observe().vendors[0].modules[0]
    assert (module.file and module.file.path.rpartition("/")[2].partition(".")[0]) == file
    assert (module.unclear_rule, first_step(cold).verdict.reason) == (
        None,
        "loading" if file else "not-installed",
    )


@pytest.mark.parametrize(
    ("rules", "reason"),
    [
        ("install nvidia exit 1", "blacklisted"),
        ("install nvidia* /bin/true", "blacklisted"),
        ("install nvidia echo 'not here; sorry' >&2; /bin/false", "blacklisted"),
        ("alias nvidia* off", "blacklisted"),
        ("blacklist nvidia-current\n" + DEBIAN, "blacklisted"),
        ("install nvidia modprobe nvidia", "bad-install-rule"),
        ('install nvidia modprobe -i "nvidia', "bad-install-rule"),
    ],
)
def test_a_load_that_cannot_work_is_not_planned(cold, rules, reason):
    cold.write(RULES, rules)
    step = first_step(cold)
    assert (step.verdict.reason, step.load, step.verdict.remedy.endswith(f"{RULES}:1")) == (
        reason,
        None,
        True,
    )


def test_a_rule_that_only_a_shell_understands_is_left_to_modprobe_and_named(cold, tmp_path):
    cold.write(RULES, f"# ours\ninstall nvidia-uvm modprobe nvidia; $(touch {tmp_path}/ran)")
    state = cold.decide().state
    assert [step.load.module for step in state.steps if step.load] == ["nvidia", "nvidia_uvm"]
    assert f"{RULES}:2" in findings(state)["unclear-install-rule"].evidence
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "command",
    [
        "modprobe -i ipmi_devintf; insmod /lib/modules/$(uname -r)/extra/nvidia.ko",
        "modprobe -i ipmi_devintf",
        "/usr/local/sbin/load-nvidia && modprobe nvidia-384",
        "logger `modprobe -i nvidia`",
    ],
)
def test_a_loaded_helper_is_not_mistaken_for_the_module(cold, command):
    cold.load("ipmi_devintf", "nvidia_384")
    cold.write(RULES, f"install nvidia {command}")
    state = cold.decide().state
    assert (state.steps[0].state, "unclear-install-rule" in findings(state)) == ("would-load", True)


@pytest.fixture
def debian(host):
    host.add_gpu()
    host.installed[""] = {}
    host.install("nvidia_current", "nvidia_current_uvm")
    host.write(RULES, DEBIAN)
    return host


def test_an_upgrade_of_a_renamed_module_is_pending(debian):
    debian.write("/sys/module/nvidia/version", "550.54.15")
    debian.module_files("nvidia_current", version="580.82.07")
    assert "nvidia-current.ko.zst is 580.82.07" in findings(debian.decide().state)["reload-pending"].evidence


def test_a_renamed_module_is_the_hosts_own_driver(debian):
    state = debian.decide("vendors: {nvidia: {driverImage: driver}}").state
    assert state.components["nvidia.driver"].reason == "verified"
    assert state.labels["own"]["accelnode.io/nvidia.driver-container"] == "false"


@pytest.mark.parametrize("path", [RULES, f"/lib/modules/{RELEASE}/modules.alias"])
def test_a_module_may_be_loaded_under_the_name_that_its_alias_leads_to(host, path):
    host.function("0000:4f:00.0", "cabc:0590", "120000")
    host.install("mlu_510")
    host.write(path, "alias cambricon-drv mlu_510")
    assert first_step(host).load.other_names == ("mlu_510",)
    host.load("mlu_510")
    assert first_step(host).state == "loaded"


def test_an_alias_in_modprobe_d_chooses_the_driver_for_a_modalias(host):
    host.add_spu(ready=False)
    host.install("other_name")
    host.write(RULES, "alias pci:v00001F36d*sv*sd*bc*sc*i* other-name")
    assert first_step(host).load.module == "other_name"


def test_a_driver_root_follows_its_own_rules(cold):
    root = "/run/nvidia/driver"
    cold.install("nvidia_open", root=root)
    cold.write(f"{root}{RULES}", "alias nvidia nvidia-open")
    cold.write("/run/nvidia/validations/.driver-ctr-ready")
    load = first_step(cold, f"vendors: {{nvidia: {{driverRoot: {root}}}}}").load
    assert (load.root, load.other_names) == (root, ("nvidia_open",))


def test_nixos_keeps_its_modules_with_the_booted_system(host):
    host.function("0000:0f:00.0", "10de:20b0", "030200")
    host.remove("/lib/modules")
    host.install("nvidia", root="/run/booted-system/kernel-modules")
    assert host.observe().vendors[0].modules[0].file.path.startswith("/run/booted-system/")


WORDS = (
    "modprobe",
    "insmod",
    "-i",
    "-a",
    "-C",
    "nvidia",
    "/a/b.ko",
    ";",
    "&&",
    "(",
    "'",
    '"',
    "\\",
    "#",
    "if",
    "",
)


@given(st.lists(st.sampled_from(WORDS) | st.text(max_size=4), max_size=12))
def test_any_command_is_judged_and_only_a_load_has_targets(words):
    command = parse_install("nvidia", " ".join(words))
    assert (command.effect == "loads") == bool(command.targets)


def test_a_command_past_the_limit_is_not_parsed():
    assert parse_install("nvidia", "modprobe -i nvidia" + " " * MAX_COMMAND).effect == "opaque"
