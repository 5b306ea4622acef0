"""`accelnode expect`, the agent's comparison, and `accelnode check --passive`."""

import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from msgspec import to_builtins
from msgspec.structs import replace

from agent.configuration.settings import resolve
from agent.decide.acceptance.expectation import compare
from agent.decide.acceptance.inventory import Inventory, SeenCard, SeenVendor, describe, inventory_of
from agent.decide.acceptance.passive import passive_of
from agent.persistence.memory import Check
from agent.state import Sample
from agent.telemetry.sampler import Sampler
from modules.verdict import ready
from probes.document import DocumentError
from probes.readings import Readings
from probes.versions import Library
from tests.support.agent import accelnode
from tests.support.captures import snapshot_of
from tests.support.checking import record, server
from tests.support.faults import cycle, log, xid
from tests.support.host import PROFILES, FakeHost, parse_config, uuid_of
from tests.support.sampling import LIVE, sample
from tests.support.waiting import becomes

GPU, NIC = "0001:03:00.0", "0001:04:00.0"
DEVICES = "/sys/bus/pci/devices"


def sampled(links=12, firmware="92.00.19"):
    gpus = {f"000{n}:03:00.0": Readings({"links_up": links}, {"firmware": firmware}) for n in range(2)}
    return {"nvidia": Sample(ready("sampling", ""), gpus), "mellanox": Sample(ready("sampling", ""), {})}


def described(host, **situation):
    inventory = inventory_of(host.decide(**situation).state, PROFILES, parse_config(""))
    return json.dumps({"expect": to_builtins(describe(inventory))})


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return described(server(FakeHost(tmp_path_factory.mktemp("good"))), samples=sampled())


def failures(host, config, samples=None):
    state, config = host.decide(config, samples=samples or sampled(), live=False).state, parse_config(config)
    checks = list(compare(config.expect, inventory_of(state, PROFILES, config)))
    assert all(each.measured and each.expected and each.remedy for each in checks if each.result == "fail")
    found = {(c.name, c.subject): (c.measured, c.expected) for c in checks if c.result == "fail"}
    return state, found


def test_expect_describes_the_server_model_and_nothing_of_one_machine(good):
    gpus = {"model": "NVIDIA A100-SXM4-40GB", "deviceId": "20b0", "count": 2, "width": 16, "links": 12}
    nics = {"model": "ConnectX-7", "deviceId": "1021", "count": 2, "width": 16, "ports": [400]}
    cards = [gpus | {"pair": "PIX", "firmware": "92.00.19"}]
    assert json.loads(good)["expect"] == {
        "kernel": "6.8.0-sample",
        "vendors": [
            {"name": "mellanox", "cards": [nics]},
            {"name": "nvidia", "driver": "550.54.15", "gpudirect": "peermem", "cards": cards},
        ],
    }


def test_a_node_of_that_model_is_ok(host, good):
    state, found = failures(server(host), good)
    assert (state.health, state.findings, found) == ("ok", (), {})


def test_a_node_that_first_boots_a_card_short_has_failed(host, good):
    server(host).remove(f"{DEVICES}/{GPU}")
    assert host.decide(samples=sampled()).state.health == "ok"
    state, found = failures(host, good)
    assert found == {("cards", "nvidia"): ("1 x NVIDIA A100-SXM4-40GB", "2 x NVIDIA A100-SXM4-40GB")}
    assert (state.health, [each.code for each in state.findings]) == ("failed", ["expected-card-missing"])


def test_a_vendor_with_no_card_at_all_is_reported_unless_it_is_switched_off(host, good):
    assert [each.subject for each in failures(host, good)[0].troubles] == ["mellanox", "nvidia"]
    off = json.dumps(
        json.loads(good) | {"vendors": {name: {"enabled": False} for name in ("mellanox", "nvidia")}}
    )
    assert failures(host, off)[0].health == "ok"


def narrow(host):
    for n in range(2):  # both GPUs, so that neither is worse than its peer
        host.write(f"{DEVICES}/000{n}:03:00.0/current_link_width", "8")


def slow(host):
    for n in range(2):
        host.write(f"/sys/class/infiniband/mlx5_{n}/ports/1/rate", "200 Gb/sec (4X HDR)")


def another_model(host):
    host.nvidia_gpu(GPU, 1, "NVIDIA A100-SXM4-80GB", uuid_of(1))


@pytest.mark.parametrize(
    ("change", "samples", "key", "values"),
    [
        (narrow, {}, ("link-width", GPU), ("x8", "x16")),
        (slow, {}, ("ports", NIC), ("200 Gb/s", "400 Gb/s")),
        (id, {"links": 6}, ("links", GPU), ("6 up", "12 up")),
        (id, {"firmware": "92.00.20"}, ("firmware", GPU), ("92.00.20", "92.00.19")),
        (
            lambda host: host.nvidia_version("535.1.1"),
            {},
            ("driver-version", "nvidia"),
            ("535.1.1", "550.54.15"),
        ),
        (lambda host: host.unload("nvidia_peermem"), {}, ("gpudirect", "nvidia"), ("none", "peermem")),
        (lambda host: host.remove(f"{DEVICES}/{NIC}"), {}, ("pair", GPU), ("a NIC at SYS", "a NIC at PIX")),
        (another_model, {}, ("cards", "nvidia"), ("1 x NVIDIA A100-SXM4-80GB", "0 x NVIDIA A100-SXM4-80GB")),
    ],
)
def test_each_difference_has_both_values_and_the_node_is_not_ok(host, good, change, samples, key, values):
    change(server(host))
    state, found = failures(host, good, sampled(**samples))
    assert found[key] == values
    assert {each.code for each in state.findings} & {"not-as-expected", "expected-card-missing"}
    assert state.health != "ok"


def test_what_is_not_known_yet_is_neither_a_pass_nor_a_finding(host, good):
    host.add_gpu("0000:03:00.0", 0, ready=False)
    host.add_gpu(GPU, 1, ready=False)
    config = json.dumps({"expect": {"vendors": json.loads(good)["expect"]["vendors"][1:]}}).replace(
        "PIX", "SYS"
    )
    host.add_nic(ready=False)
    state, wanted = host.decide(config).state, parse_config(config)
    results = {
        each.name: each.result for each in compare(wanted.expect, inventory_of(state, PROFILES, wanted))
    }
    unknown = dict.fromkeys(("driver-version", "gpudirect", "link-width", "links", "firmware"), "unknown")
    assert results == {
        "cards": "skipped",
        "pair": "pass",
        **unknown,
    }  # "cards" is skipped because `expect` does not name the NIC's vendor
    assert not [each for each in state.findings if "expected" in each.code]


def test_globs_and_cards_that_are_only_counted(host):
    cards = "[{model: '*a100*', count: 2, width: 16}]"
    config = f"expect: {{kernel: 6.8.*, vendors: [{{name: NVIDIA, driver: 550.*, cards: {cards}}}]}}\n"
    server(host).write(f"{DEVICES}/{GPU}/current_link_width", "1")
    assert failures(host, config + f"vendors: {{nvidia: {{exclude: ['{GPU}']}}}}")[1] == {}


def test_a_mistyped_model_is_no_missing_card_and_a_vendor_that_is_named_has_some(host):
    state, found = failures(
        server(host), "expect: {vendors: [{name: nvidia, cards: [{model: A100, count: 2}]}]}"
    )
    assert (state.health, [*found]) == ("degraded", [("cards", "nvidia")])
    assert failures(host, "expect: {vendors: [{name: hygon, driver: 6.*}]}")[0].health == "failed"


def test_floors_come_from_the_last_check(host):
    server(host)
    for card, rate in (("0000:03:00.0", 50e9), (GPU, 55e9)):
        record(host, card, "memory=pass", Check("copy-rate", card, "pass", rates={"in": rate, "out": 60e9}))
    assert json.loads(described(host))["expect"]["vendors"][1]["cards"][0]["copyGigabytes"] == 40


CARDS = st.builds(
    SeenCard,
    address=st.uuids().map(str),
    device_id=st.sampled_from(["1021", "101d"]),
    model=st.sampled_from(["ConnectX-7", "A [B]*"]),
    named=st.just(True),
    in_use=st.just(True),
    width=st.sampled_from([None, 8, 16]),
    ports=st.sampled_from([None, (), (200.0,), (400.0,), (200.0, 100.0)]),
    links=st.sampled_from([None, 0, 12, 18]),
    pair=st.sampled_from([None, "PIX", "SYS", "none"]),
    firmware=st.sampled_from([None, "1.0", "2.0"]),
)


@given(st.lists(CARDS, max_size=10), st.randoms(use_true_random=False))
def test_any_node_meets_its_own_description_in_any_order(cards, random):
    def inventory(cards):
        return Inventory("6.8", (SeenVendor("mellanox", None, None, tuple(cards)),))

    expect = parse_config(
        yaml.safe_dump(json.loads(json.dumps({"expect": to_builtins(describe(inventory(cards)))})))
    ).expect
    moved = [replace(card, address=str(n)) for n, card in enumerate(random.sample(cards, len(cards)))]
    assert {each.result for each in compare(expect, inventory(moved))} == {"pass"}


def test_a_groups_expect_replaces_that_of_the_base_configuration(host, short_path):
    expect = "{vendors: [{name: %s, cards: [{model: '*', count: 2}]}]}"
    group = f"{{name: a, selector: pool=a, config: {{expect: {expect % 'cambricon'}}}}}"
    (short_path / "c.yaml").write_text(f"expect: {expect % 'nvidia'}\nnodeGroups: [{group}]")
    (found,) = resolve({"config": str(short_path / "c.yaml"), "host_root": str(host.root)}).by_node.groups
    assert [vendor.name for vendor in found.config.expect.vendors] == ["cambricon"]
    for count in ("nvidia.com/gpu.count", "accelnode.io/nvidia.count"):
        (short_path / "c.yaml").write_text(f"nodeGroups: [{group.replace('pool=a', f'{count}=2')}]")
        with pytest.raises(DocumentError, match="would escape the group's `expect`"):
            resolve({"config": str(short_path / "c.yaml"), "host_root": str(host.root)})


@pytest.mark.parametrize(
    ("vendors", "error"),
    [
        ("[{name: nvidia, cards: [{count: 8}]}]", r"expect.vendors\[0\].cards\[0\]: give a 'model'"),
        ("[{name: nvidia, cards: [{model: a}]}]", "the key 'count' is required"),
        ("[{name: nvidia}, {name: Nvidia}]", "nvidia is given twice"),
        ("[{name: nvidia, cards: [{model: a, count: 1, pair: near}]}]", "pair: unknown value 'near'"),
        (f"[{{name: nvidia, cards: [{'{model: a, count: 1}, ' * 65}]}}]", "limit of 64 entries"),
    ],
)
def test_a_bad_file_names_the_place(vendors, error):
    with pytest.raises(DocumentError, match=f"config.yaml:1: .*{error}"):
        parse_config(f"expect: {{vendors: {vendors}}}")


@pytest.mark.parametrize(
    ("vendor", "key", "role"),
    [
        ("mellanox", "rdmaGigabits: 300", "accelerators"),
        ("mellanox", "copyGigabytes: 0", "accelerators"),
        ("mellanox", "pair: PIX", "accelerators"),
        ("nvidia", "ports: [400]", "NICs"),
    ],
)
def test_a_key_that_none_of_a_vendors_cards_can_meet_is_refused(host, short_path, vendor, key, role):
    cards = f"[{{model: a, count: 1}},\n  {{model: b, count: 1, {key}}}]"
    expect = f"expect: {{vendors: [{{name: {vendor}, cards: {cards}}}]}}"
    error = rf"c.yaml:2: .*cards\[1\].{key.partition(':')[0]}: it is for {role}, and {vendor} has none"
    for text in (expect, f"nodeGroups: [{{name: a, selector: pool=a, config: {{{expect}}}}}]"):
        (short_path / "c.yaml").write_text(text)
        with pytest.raises(DocumentError, match=error):
            resolve({"config": str(short_path / "c.yaml"), "host_root": str(host.root)})


def test_what_is_expected_of_a_switch_is_not_passed_over_in_silence():
    seen = SeenVendor("nvidia", None, None, (SeenCard("0000:05:00.0", "22a3", "NVSwitch", True),))

    def rows(more):
        config = f"expect: {{vendors: [{{name: nvidia, cards: [{{deviceId: 22a3, count: 1{more}}}]}}]}}"
        return [each.result for each in compare(parse_config(config).expect, Inventory(None, (seen,)))]

    assert (rows(""), rows(", width: 2")) == (["pass"], ["pass", "skipped"])


def test_the_health_rules_are_rows(gpus):
    log(gpus, xid(79))
    passive = passive_of(cycle(gpus).state, PROFILES, parse_config(""))
    assert [(each.name, each.subject, each.result) for each in passive.health] == [
        ("xid-79", "0000:0f:00.0", "fail"),
        ("driver", "nvidia", "pass"),
        ("peermem", "nvidia", "skipped"),
        ("health", "0000:47:00.0", "pass"),
    ]
    assert all((passive.health[0].measured, passive.health[0].expected, passive.health[0].remedy))


def test_a_passive_scan_asks_no_library_and_calls_no_card_healthy(gpus, monkeypatch):
    monkeypatch.setattr("tests.support.sampling.Sampler", lambda root: Sampler(root, opens_devices=False))
    monkeypatch.setattr("modules.channel.Child", None)
    taken = sample(replace(gpus.observe().vendors[0], library=Library("/", "/lib.so")), root=LIVE)
    rows = passive_of(gpus.decide(samples={"nvidia": taken}).state, PROFILES, parse_config("")).health
    assert [each.result for each in rows if each.name == "health"] == ["unknown"] * 2


def test_from_a_good_node_to_a_bad_ones_snapshot(host, tmp_path):
    made = accelnode("expect", "--host-root", server(host).root)
    assert (made.returncode, made.stderr, list(yaml.safe_load(made.stdout))) == (0, "", ["expect"])
    (file := tmp_path / "a100.yaml").write_text(made.stdout)
    assert accelnode("check", "--passive", "--host-root", host.root, "--config", file).returncode == 0

    host.remove(f"{DEVICES}/{GPU}")
    host.unload("nvidia_peermem")
    accelnode("snapshot", tmp_path / "bad.tar", "--host-root", host.root, "--config", file)
    done = accelnode(
        "check", "--passive", "--host-root", tmp_path / "bad.tar", "--expect", file, "-o", "json"
    )
    rows = json.loads(done.stdout)["checks"]
    assert {(*row,) for row in rows} == {
        ("name", "subject", "result", "measured", "expected", "evidence", "remedy")
    }
    failed = [row["name"] for row in rows if row["result"] == "fail"]
    assert (done.returncode, failed) == (1, ["cards", "gpudirect", "module-not-loaded"])

    unsound = accelnode("expect", "--host-root", tmp_path / "bad.tar")
    assert (unsound.returncode, "nvidia_peermem is not loaded" in unsound.stderr) == (0, True)
    assert parse_config(unsound.stdout).expect.vendors[1].cards[0].count == 1


def test_a_host_that_cannot_be_read_is_no_pass(tmp_path):
    assert accelnode("check", "--passive", "--host-root", tmp_path).returncode == 1


def test_an_active_check_that_tests_no_card_is_no_pass(host):
    done = accelnode("check", "--host-root", server(host).root)
    assert (done.returncode, "a snapshot has no card to open" in done.stdout) == (1, True)
    assert done.stderr.endswith("No card was tested.\n")


def test_the_running_agent_compares_after_an_edit_and_answers_check(host, agent, good):
    server(host).remove(f"{DEVICES}/{GPU}")
    agent.start()
    becomes(lambda: agent.status()["health"], "ok")
    agent.config.write_text(good)
    becomes(lambda: agent.status()["labels"]["accelnode.io/health"], "failed")
    done = accelnode("check", "--passive", *agent.common, "-o", "json")
    assert (done.returncode, json.loads(done.stdout)["source"]) == (1, "agent")


def test_a_dgx_a100(tmp_path):
    done = accelnode("expect", "--host-root", snapshot_of("udev-dgx-a100.txt", tmp_path))
    mellanox, nvidia = parse_config(done.stdout).expect.vendors
    assert [(each.model, each.count, each.pair) for each in nvidia.cards if each.pair] == [
        ("NVIDIA A100-SXM4-40GB", 8, "PXB")
    ]
    assert sum(each.count for each in mellanox.cards) >= 8
