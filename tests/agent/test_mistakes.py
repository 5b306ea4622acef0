"""Every setting either takes effect, or fails `config check` and is reported by the agent."""

import re
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner
from msgspec import inspect
from msgspec.structs import replace

from agent.cli.config import check
from agent.configuration.schema import Config
from agent.decide.exclusions import with_exclusions
from agent.decide.intents import remember_node
from agent.decide.mistakes.in_file import in_file
from agent.persistence.memory import Memory
from agent.state import Sample
from modules.verdict import failed, ready, skipped
from probes.readings import Readings
from probes.slow_reads import Silence
from tests.support.allocation import KUBELET, usable
from tests.support.host import PROFILES, parse_config, uuid_of

ROOT = Path(__file__).parents[2]
GPU, MLU, NIC = "0000:0f:00.0", "0000:4f:00.0", "0000:0c:00.0"
MLU_UUID = "MLU-11111111-2222-3333-4444-555555555555"
DRA = "\nallocation: {mode: dra}"
POOL = "\nrdma: {pools: [{resourceName: x.io/a}]}"
SRIOV = "rdma: {sriov: [{resourceName: x.io/a}, {resourceName: x.io/b}]}"


def vendor(name, keys):
    return f"vendors: {{{name}: {{{keys}}}}}"


# Each row: the key that is reported, the configuration, and part of the message.
IN_FILE = [
    ("vendors.hygon.peermem", vendor("hygon", "peermem: false"), "no peer-memory module"),
    (
        "vendors.hygon.partitionStrategy",
        vendor("hygon", "partitionStrategy: mixed"),
        "no resource.partitionName",
    ),
    ("vendors.nvidia.partitionStrategy", vendor("nvidia", "partitionStrategy: mixed"), "MIG devices"),
    ("vendors.hygon.migStrategy", vendor("hygon", "migStrategy: mixed"), "no MIG"),
    ("vendors.cambricon.cdiHooks", vendor("cambricon", "cdiHooks: true"), "no CDI hooks"),
    (
        "vendors.nvidia.cdiHooks",
        vendor("nvidia", "cdiHooks: true") + "\nallocation: {delivery: runtime}",
        "CDI",
    ),
    ("vendors.nvidia.renameShared", vendor("nvidia", "renameShared: true"), "more than one replica"),
    ("vendors.nvidia.onePerContainer", vendor("nvidia", "onePerContainer: true"), "more than one replica"),
    ("vendors.nvidia.replicaPolicy", vendor("nvidia", "replicaPolicy: pack"), "more than one replica"),
    ("vendors.mellanox.renameShared", vendor("mellanox", "renameShared: true"), "as a pool"),
    ("vendors.mellanox.resourceName", vendor("mellanox", "resourceName: x.io/b") + POOL, "replace"),
    ("vendors.mellanox.replicas", vendor("mellanox", "replicas: 5") + POOL, "replace"),
    ("vendors.nvidia.replicas", vendor("nvidia", "replicas: 2") + DRA, "dra"),
    ("vendors.nvidia.imex", vendor("nvidia", "imex: {required: true}"), "no channel"),
    ("vendors.hygon.imex", vendor("hygon", "imex: {channelIDs: [0]}"), "no IMEX"),
    ("vendors.hygon.migLayouts", vendor("hygon", "migLayouts: {enabled: true}"), "no MIG"),
    (
        "vendors.nvidia.resourceByModel.*T4",
        vendor("nvidia", "resourceByModel: {'*': x.io/a, '*T4': x.io/b}"),
        "first",
    ),
    (
        "vendors.nvidia.moduleParameters.nvida",
        vendor("nvidia", "moduleParameters: {nvida: {a: 1}}"),
        "'nvidia'?",
    ),
    (
        "vendors.nvidia.moduleParameters.mlx5-ib",
        vendor("nvidia", "moduleParameters: {mlx5-ib: {a: 1}}"),
        "of mellanox",
    ),
    (
        "vendors.mellanox.moduleParameters.ib_ipoib",
        vendor("mellanox", "moduleParameters: {ib_ipoib: {a: 1}}"),
        "ipoib",
    ),
    (
        "vendors.nvidia.moduleParameters.nvidia-uvm",
        vendor("nvidia", "moduleParameters: {nvidia-uvm: {a: 1}, nvidia_uvm: {b: 1}}"),
        "same module",
    ),
    (
        "vendors.nvidia.replicasByResource.nvidia.com/gpus",
        vendor("nvidia", "replicasByResource: {nvidia.com/gpus: 2, nvidia.com/mig-1g.5gb: 2}"),
        "'nvidia.com/gpu'?",
    ),
    ("rdma.pools", POOL + DRA, "dra"),
    ("rdma.sriov", SRIOV + DRA, "dra"),
    ("rdma.sriov[1]", SRIOV, "x.io/a comes first"),
    ("allocation.delivery", "allocation: {mode: dra, delivery: mounts}", "by CDI"),
    *(
        (
            f"allocation.hami.{pair.split(':')[0]}",
            f"allocation: {{hami: {{{pair}}}}}",
            "mode is device-plugin",
        )
        for pair in (
            *("split: 4", "encoding: comma", "initContainerSlots: false"),
            *("memoryScaling: 2", "coreScaling: 2", "directory: /opt"),
        )
    ),
    ("containerToolkit.addRuntime", "containerToolkit: {addRuntime: nvidia}", "enabled is false"),
    ("containerToolkit.addRuntime", "containerToolkit: {addRuntime: nvida}", "'nvidia'?"),
    (
        "containerToolkit.addRuntime",
        "containerToolkit: {enabled: true, addRuntime: moffett}",
        "no container runtime",
    ),
    ("containerToolkit.setAsDefault", "containerToolkit: {enabled: true, setAsDefault: true}", "no runtime"),
    *(
        (f"health.severities.{code}", f"health: {{severities: {{'{code}': count}}}}", said)
        for code, said in {
            "xid79": "'xid-79'?",
            "xid-079": "'xid-79'?",
            "xid": "'xid-*'?",
            "aer-fatel": "'aer-fatal'?",
            "xd-*": "'xid-*'?",
        }.items()
    ),
    ("monitors.namespaceQuotaMebibytes", "monitors: {namespaceQuotaMebibytes: 4096}", "2048"),
    ("monitors.fileMebibytes", "monitors: {fileMebibytes: 100}", "64"),
]
ON_HOST = [
    ("nvidia.exclude[1]", f"exclude: [{GPU}, '0000:0e:00.0']", f"did you mean '{GPU}'?"),
    ("nvidia.exclude[0]", f"exclude: [{MLU}]", "a card of cambricon"),
    ("nvidia.exclude[0]", f"exclude: [{uuid_of(7)}]", f"did you mean '{uuid_of(0).lower()}'?"),
    ("cambricon.exclude[0]", f"exclude: [{uuid_of(0)}]", "a card of nvidia"),
    ("cambricon.exclude[0]", f"exclude: [{MLU_UUID}]", "only cambricon's library can tell"),
    ("mellanox.exclude[0]", f"exclude: [{MLU_UUID}]", "mellanox has no card"),
    ("nvidia.include[1]", "include: [1004, '0000:0e:00.0']", f"did you mean '{GPU}'?"),
    ("nvidia.deviceNodes.0e:00.0", "deviceNodes: {'0e:00.0': [/dev/a]}", "nvidia has no card"),
    ("nvidia.deviceNodes.0f:00.0", f"deviceNodes: {{'{GPU}': [/dev/nvidia0], '0f:00.0': [/dev/a]}}", "twice"),
    ("nvidia.resourceByModel.*H100*", "resourceByModel: {'*H100*': x.io/a}", "matches no card"),
    ("nvidia.resourceByModel.*A1OO*", "resourceByModel: {'*A1OO*': x.io/a, '*': x.io/b}", "A100-SXM4-40GB"),
    ("mellanox.moduleParameters.mlx4_core", "moduleParameters: {mlx4_core: {a: 1}}", "'mlx5_core'?"),
    ("moffett.moduleParameters.some_nam", "moduleParameters: {some_nam: {a: 1}}", "'some_name'?"),
    ("hygon.moduleParameters.hycu", "moduleParameters: {hycu: {a: 1}}", "hymgr service loads it"),
]
# For every other key: why a wrong value cannot be accepted and then silently ignored.
OTHERS = {
    "a switch, or a number that its feature always reads": """
        vendors.enabled modules.timeoutSeconds modules.settleSeconds allocation.mode rdma.ipoib
        allocation.takeOverAfterSeconds containerToolkit.enabled maintenance.vendorLabels labels.graceSeconds
        maintenance.remoteReloads maintenance.maxParallel maintenance.leaseSeconds metrics.enabled
        metrics.intervalSeconds metrics.timeoutSeconds metrics.vendorNames health.observeOnly
        health.quietSeconds monitors.enabled monitors.totalQuotaMebibytes monitors.minFreePercent
        logFormat logLevel labels.waitForPeermem maintenance.installTimeoutSeconds
        check.automatic check.timeoutSeconds slurm.drainOn""",
    "a wrong one is a row or an error of the command that reads it": "check.rdmaDevice slurm.scontrol",
    "the default of a flag of `accelnode reload`": """
        maintenance.evict maintenance.drain maintenance.force maintenance.podSelector
        maintenance.timeoutSeconds maintenance.deleteEmptyDirData maintenance.install""",
    "a wrong one is an error when the file is read": """
        hostRoot vendorsDir topologyFile listen labels.families rdma.sharedConfig metrics.counters
        cluster.faultCondition""",
    "a wrong one shows as a failed or waiting component or output, or as a finding": """
        stateDir runDir nodeName kubeconfig kubeletDir devicePluginDir cdiDir vendors.driverRoot
        vendors.driverImage vendors.sharedNodes containerToolkit.runtime containerToolkit.configFile
        containerToolkit.socket maintenance.leaseNamespace labels.featureFile monitors.directory
        expect.kernel expect.vendors""",
    "test_imex.py has its tests": "vendors.imex.channelIDs vendors.imex.required",
    "a wrong one makes a change of layout refuse": """
        vendors.migLayouts.enabled vendors.migLayouts.file vendors.migLayouts.default""",
    "it names a taint, and a Node without it is the goal": "cluster.startupTaint",
    "a wrong one makes a reload refuse or fail": "vendors.installCommand",
    "test_node_groups.py and test_plugin_configs.py have its tests": "nodeGroups vendors.pluginConfigs",
    "it has a test of its own below": "vendors.devicePlugin vendors.takeOver",
}


def keys(kind, prefix=""):
    for field in kind.fields:
        inner = field.type.value_type if isinstance(field.type, inspect.DictType) else field.type
        name = prefix + field.encode_name
        yield from keys(inner, f"{name}.") if isinstance(inner, inspect.StructType) else [name]


def test_every_key_has_a_rule_or_a_reason_to_need_none():
    every = set(keys(inspect.type_info(Config)))
    places = [*(row[0] for row in IN_FILE), *(f"vendors.{row[0]}" for row in ON_HOST)]
    places = [re.sub(r"^vendors\.\w+", "vendors", place) for place in places]
    ruled = {key for key in every if any(re.match(rf"{key}\b", place) for place in places)}
    assert sorted(" ".join(OTHERS.values()).split()) == sorted(every - ruled)


@pytest.fixture
def cards(host):
    host.add_gpu(GPU)
    host.add_mlu(MLU)
    host.add_nic(NIC)
    host.add_dcu()
    host.add_spu(node="spu0")
    return host


def config_check(host, text):
    path = host.root.with_name("config.yaml")
    path.write_text(text)
    return CliRunner().invoke(check, ["--host-root", host.root, "--config", path], standalone_mode=False)


def unused(host, config, sample=None, **situation):
    samples = {"cambricon": sample or Sample(skipped("no-source", "libcndev.so is not installed"), {})}
    findings = host.decide(config, samples=samples, **situation).state.findings
    return {each.subject: each.evidence for each in findings if each.code == "setting-unused"}


def mlu_says(uuid):
    return Sample(ready("sampling", ""), {MLU: Readings(traits={"uuid": uuid})})


@pytest.mark.parametrize(("key", "config", "said"), IN_FILE)
def test_a_mistake_that_the_file_shows(key, config, said):
    (mistake,) = in_file(parse_config(config), PROFILES)
    assert (mistake.key, said in mistake.cause) == (key, True), mistake


def test_a_vendor_without_a_resource_has_nothing_to_serve():
    bare = [replace(profile, resource=None) for profile in PROFILES]
    keys = "devicePlugin: false, takeOver: true, replicas: 2"
    assert len(list(in_file(parse_config(vendor("hygon", keys)), bare))) == 3
    assert list(in_file(parse_config(vendor("hygon", f"{keys}, resourceName: x.io/a")), bare)) == []


@pytest.mark.parametrize(("key", "setting", "said"), ON_HOST)
def test_a_mistake_that_the_host_shows(cards, key, setting, said):
    ((subject, evidence),) = unused(cards, vendor(key.split(".")[0], setting)).items()
    assert (subject, said in evidence) == (f"vendors.{key}", True), evidence


def test_config_check_names_file_line_and_key_of_each_mistake(cards):
    text = "health:\n  severities:\n    xid79: count\n"
    text += f"vendors:\n  nvidia:\n    exclude:\n    - {GPU}\n    - {MLU}"
    done = config_check(cards, text)
    assert (done.return_value, done.stdout) == (2, "")
    first, second = done.stderr.splitlines()
    assert "config.yaml:3: health.severities.xid79: no fault has this code; did you mean 'xid-79'?" in first
    assert f"config.yaml:8: vendors.nvidia.exclude[1]: {MLU} is a card of cambricon" in second


def test_one_file_suits_a_fleet(host):
    host.add_gpu(GPU)
    text = """
        vendors:
          nvidia:
            exclude: ["0F:00.0"]
            replicas: 2
            renameShared: true
            resourceByModel: {NVIDIA-A100-SXM4-40GB: x.io/a, "*T4": x.io/b}
            moduleParameters: {nvidia-uvm: {a: 1}, nv_peer_mem: {a: 1}}
          cambricon: {exclude: ["0000:01:00.0"], moduleParameters: {cambricon_gdrdrv: {a: 1}}}
          moffett: {deviceNodes: {"0000:01:00.0": [/dev/a]}, moduleParameters: {any_name: {a: 1}}}
          hygon: {enabled: false, replicas: 2}
        rdma: {pools: [{resourceName: x.io/c, selectors: {ifNames: [ib9]}}]}
        metrics: {enabled: false, vendorNames: true}
        health:
          severities: {xid-1234: count, "xid-?9": count, "*-*0": count, "aer-*": count, check-failed: fatal}
    """
    assert (config_check(host, text).return_value, unused(host, text)) == (0, {})


def test_a_mistake_below_an_absent_vendor_fails_only_the_check(host):
    text = vendor("hygon", "moduleParameters: {hycuu: {a: 1}}")
    assert config_check(host, text).return_value == 2
    assert list(in_file(parse_config(text), PROFILES, present={"nvidia"})) == []


@pytest.mark.parametrize("name", [GPU, uuid_of(0)])
def test_a_card_that_is_missing_or_does_not_answer_is_no_mistake(cards, name):
    cards.add_gpu("0000:47:00.0", 1)
    config = vendor("nvidia", f"exclude: [{name}], deviceNodes: {{'{GPU}': [/dev/a]}}")
    cards.decide()
    cards.remove(f"/sys/bus/pci/devices/{GPU}")
    assert unused(cards, config) == {}
    cards.memory = Memory()
    assert unused(cards, config, facts=replace(cards.observe(config), unreadable=(GPU,))) == {}
    silent = {GPU: Silence(None, 5.0, answered=False)}
    assert unused(cards, config, facts=replace(cards.observe(config), silent_cards=silent)) == {}
    assert len(unused(cards, config)) == 2


def test_a_card_that_is_not_identified_yet_is_no_mistake(host):
    host.add_gpu(GPU, ready=False)
    assert (
        unused(host, vendor("nvidia", f"exclude: [{uuid_of(0)}], resourceByModel: {{'*RTX*': x.io/a}}")) == {}
    )
    host.add_mlu(MLU)
    config = vendor("cambricon", f"exclude: [{MLU_UUID}]")
    assert unused(host, config, Sample(failed("library-hung", "", ""), {})) == {}
    assert len(unused(host, config, mlu_says(MLU_UUID.replace("1", "9")))) == 1
    assert unused(host, config, mlu_says(MLU_UUID)) == {}


def test_a_uuid_that_only_the_library_knows_excludes_its_card(cards):
    config, samples = (
        parse_config(vendor("cambricon", f"exclude: [{MLU_UUID}]")),
        {"cambricon": mlu_says(MLU_UUID)},
    )

    def excluded(samples):
        facts = with_exclusions(cards.observe(), config, cards.memory, samples)
        return [str(device.address) for device in facts.devices if device.excluded]

    assert (excluded({}), excluded(samples)) == ([], [MLU])
    cards.decide(samples=samples)
    assert (excluded({}), excluded({"cambricon": mlu_says("MLU-another")})) == ([MLU], [])


def test_what_we_ship_and_show_has_no_mistake():
    charts = (ROOT / "packaging/chart/values.yaml", *ROOT.glob("packaging/chart/examples/*.yaml"))
    texts = [path.read_text() for path in charts]
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        texts += re.findall(r"(?s)```yaml\n(.*?) *```", page.read_text())
    found = [each.get("config", each) for each in map(yaml.safe_load, texts) if isinstance(each, dict)]
    configs = [each for each in found if each and set(each) <= set(Config.__struct_encode_fields__)]
    assert len(configs) > 10
    for config in configs:
        assert list(in_file(parse_config(yaml.safe_dump(config)), PROFILES)) == [], config


def test_the_agent_reports_the_files_mistakes_but_not_those_of_absent_vendors(host):
    host.add_mlu(MLU)
    config = "vendors: {hygon: {peermem: false}, cambricon: {migStrategy: single, cdiHooks: true}}"
    config += "\nhealth: {severities: {xid79: count, xid-79: count}}"
    host.memory = remember_node(host.memory, PROFILES, {"accelnode.io/deploy.hygon": "no"}, {})
    assert {
        (each.code, each.subject) for each in host.decide(config).state.findings if "unused" in each.code
    } == {
        ("setting-unused", "vendors.cambricon.migStrategy"),
        ("setting-unused", "health.severities.xid79"),
        ("cdi-hooks-unused", "cambricon"),
    }


def test_a_card_that_its_library_names_as_excluded_is_never_offered(host):
    host.add_mlu(MLU)
    host.add_mlu("0000:50:00.0", 1)
    config = vendor("cambricon", f"exclude: [{MLU_UUID}]")

    def offered(**samples):
        return usable(host.decide(config, kubelet=KUBELET, samples=samples).state)["cambricon.com/mlu"]

    assert offered() == []
    assert offered(cambricon=mlu_says(MLU_UUID)) == ["0000:50:00.0"]
    host.boot("second")
    assert offered(cambricon=Sample(failed("library-hung", "", ""), {})) == ["0000:50:00.0"]


@pytest.mark.parametrize(
    ("pattern", "reported"),
    [
        *((each, False) for each in ("*RTX*4090*", "*B100*", "NVIDIA A800-SXM4-40GB", "*A100X*")),
        *((each, True) for each in ("*A1OO*", "A100", "NVIDA A100*", "*A100_SXM4*")),
    ],
)
def test_a_fleets_file_may_name_any_other_model_but_no_near_miss(host, pattern, reported):
    host.add_gpu(GPU)
    keys = f"resourceByModel: {{'{pattern}': x.io/r, '*A100*': x.io/a, '*': nvidia.com/gpu}}"
    assert len(unused(host, vendor("nvidia", keys))) == reported


def test_a_no_break_space_in_a_quoted_selector_or_glob_is_a_space(host):
    host.add_gpu(GPU)
    text = vendor("nvidia", 'resourceByModel: {"NVIDIA\xa0A100*": x.io/a}')
    text += '\nmaintenance: {podSelector: "app=a,\xa0tier=b"}'
    assert (parse_config(text).maintenance.pod_selector, unused(host, text)) == ("app=a, tier=b", {})
