"""What helm makes of the chart. No cluster is needed."""

import json
import os
import re
import runpy
import subprocess

import pytest
import yaml

from agent.configuration.rdma_pools import read_shared_config
from agent.configuration.settings import resolve
from agent.metrics.counters import read_counters
from tests.lab.control_plane import BIN, CHART, OLD_BIN, helm
from tests.lab.prepare import REPOSITORY

pytestmark = pytest.mark.usefixtures("loopback")
EXAMPLES = sorted((CHART / "examples").glob("*.yaml"))
DRIVER = "drivers: {nvidia: {image: nvcr.io/nvidia/driver:1}}"
LEAVING_DRA = "dra: {keepPermissions: true}"


def render(values="", version="1.34.0", binaries=BIN, more=()):
    """The objects, by kind and name."""
    options = "--namespace=ns", f"--kube-version={version}", "--values=-", *more
    text = helm("template", "accelnode", CHART, *options, binaries=binaries, input=values)
    return {f"{each['kind']}/{each['metadata']['name']}": each for each in yaml.safe_load_all(text) if each}


def pod(objects, name="accelnode"):
    return objects[f"DaemonSet/{name}"]["spec"]["template"]


def settings_of(objects, host, directory, existing=None):
    """Fills the pod's configuration volume as the kubelet would, and reads it as the agent does."""
    maps = {"accelnode": objects["ConfigMap/accelnode"]["data"], **(existing or {})}
    (volume,) = (each for each in pod(objects)["spec"]["volumes"] if each["name"] == "config")
    (directory / "vendors.d").mkdir()
    for source in (each["configMap"] for each in volume["projected"]["sources"]):
        data = maps[source["name"]]
        for item in source.get("items") or [{"key": key, "path": key} for key in data]:
            (directory / item["path"]).write_text(data[item["key"]].replace("/etc/accelnode", str(directory)))
    return resolve({"config": str(directory / "config.yaml"), "host_root": str(host.root)})


def test_the_shipped_manifests_are_the_charts():
    generate = runpy.run_path(REPOSITORY / "packaging/generate.py")
    for file, name in (
        ("daemonset.yaml", "daemonset"),
        ("packaging/admission-policy.yaml", "admission_policy"),
    ):
        assert (REPOSITORY / file).read_text() == generate[name](BIN / "helm"), "run `make manifests`"


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_an_example_configures_the_agent_under_helm_3_and_4(example, host, tmp_path):
    helm("lint", "--strict", CHART, "--values", example)
    objects = render(example.read_text())
    assert objects == render(example.read_text(), binaries=OLD_BIN)
    config = settings_of(objects, host, tmp_path).config
    assert config.maintenance.lease_namespace == "ns"
    assert not config.metrics.counters or read_counters(config.metrics.counters)


def test_the_manuals_values_reach_the_agent(host, tmp_path_factory):
    manual = "".join((REPOSITORY / f"docs/{page}.md").read_text() for page in ("helm", "security"))
    examples = re.findall(r"(?s)```yaml\n(.*?)```", manual)
    configs = [
        settings_of(render(values), host, tmp_path_factory.mktemp("volume")).config
        for values in ("", *examples)
    ]
    assert examples
    assert configs[0] not in configs[1:]


def permissions(values):
    return {
        f"{verb} {resource}"
        for name, role in render(values).items()
        if name in ("Role/accelnode", "ClusterRole/accelnode")
        for rule in role["rules"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def test_permissions_follow_the_features():
    def allow(verbs, resource):
        return {f"{verb} {resource}" for verb in verbs.split()}

    def beyond_base(more="", mode="device-plugin", reloads=False):
        config = {
            "allocation": {"mode": mode},
            "maintenance": {"remoteReloads": reloads},
            "monitors": {"enabled": False},
        }
        granted = permissions(f"config: {json.dumps(config)}\n{more}")
        assert base <= granted
        return granted - base

    base = allow("list watch patch", "nodes") | {"patch nodes/status", "create events"}
    reloading = allow("list create update delete", "leases") | {"list pods", "create pods/eviction"}
    slices = allow("list watch create update delete", "resourceslices")
    assert beyond_base() == set()
    assert beyond_base(reloads=True) == beyond_base(DRIVER) == reloading
    assert beyond_base(mode="hami") == allow("get list patch", "pods") | {"get nodes"}
    assert beyond_base(mode="dra") == beyond_base(LEAVING_DRA) == slices | {"get resourceclaims"}
    monitoring = allow("list watch", "podusagemonitors") | {"patch podusagemonitors/status", "watch pods"}
    assert permissions("") == base | reloading | monitoring


def test_the_chart_grants_and_installs_what_any_node_group_needs():
    base = {"maintenance": {"remoteReloads": False}, "monitors": {"enabled": False}}
    for own in (
        {"allocation": {"mode": "hami"}},
        {"allocation": {"mode": "dra"}},
        {"maintenance": {"remoteReloads": True}},
    ):
        groups = [{"name": "a", "selector": "a"}, {"name": "b", "selector": {"b": "c"}, "config": own}]
        whole, grouped = (f"config: {json.dumps(base | more)}" for more in (own, {"nodeGroups": groups}))
        assert permissions(grouped) == permissions(whole) != permissions(f"config: {json.dumps(base)}")
        assert (render(grouped).keys(), pod(render(grouped))) == (render(whole).keys(), pod(render(whole)))


def test_a_vendors_configmap_is_mounted_where_the_configuration_says():
    objects = render(
        "pluginConfigMaps: {nvidia: slices}\nconfig: {vendors: {nvidia: {pluginConfigs: {default: a}}}}"
    )
    wanted = yaml.safe_load(objects["ConfigMap/accelnode"]["data"]["config.yaml"])["vendors"]["nvidia"][
        "pluginConfigs"
    ]
    spec = pod(objects)["spec"]
    (mount,) = (
        each for each in spec["containers"][0]["volumeMounts"] if each["mountPath"] == wanted["directory"]
    )
    assert (
        {"name": mount["name"], "configMap": {"name": "slices"}} in spec["volumes"],
        wanted["default"],
    ) == (True, "a")


def test_only_what_is_read_at_startup_restarts_the_agents():
    usual = pod(render())
    assert pod(render("config: {vendors: {nvidia: {replicas: 4}}}")) == pod(render(DRIVER)) == usual
    assert pod(render("config: {vendors: {nvidia: {installCommand: [a]}}}")) != usual
    assert pod(render("config: {logLevel: debug}")) != usual
    assert pod(render("config: {monitors: {fileMebibytes: 1}}")) != usual
    assert pod(render("profiles: {nec: 'name: nec'}")) != pod(render("profiles: {nec: 'name: ve'}"))


def test_each_resource_of_a_node_in_dra_mode_has_one_class():
    def names(values):
        specs = (each.get("spec", {}) for each in render(json.dumps(values)).values())
        return sorted(spec["extendedResourceName"] for spec in specs if "extendedResourceName" in spec)

    dra = {"allocation": {"mode": "dra"}}
    usual = names({"config": dra})
    assert {"nvidia.com/gpu", "huawei.com/Ascend310P", "vpc.amazonaws.com/efa"} < set(usual)
    assert names({"config": dra, "dra": {"extendedResources": {"enabled": False}}}) == []
    vendors = {
        "hygon": {"resourceName": "hygon.com/hcu"},
        "moffett": {"devicePlugin": False},
        "mellanox": {"resourceName": "rdma/pool"},
        "nvidia": {"resourceByModel": {"*T4": "x.io/T4", "*T40": "x.io/t4", "*": "nvidia.com/gpu"}},
    }
    groups = [{"name": "a", "selector": "a", "config": dra | {"vendors": vendors}}]
    own = names({"config": {"vendors": {"gaudi": {"enabled": False}}, "nodeGroups": groups}})
    left_out = {"hygon.com/dcu", "moffett.ai/spu", "habana.ai/gaudi"}
    assert own == sorted({*usual, "hygon.com/hcu", "x.io/T4", "x.io/t4"} - left_out)


def test_losing_the_right_to_delete_slices_restarts_the_agents():
    assert pod(render("config: {allocation: {mode: dra}}")) == pod(render(LEAVING_DRA)) != pod(render())


def test_the_cleanup_job_selects_the_releases_nodes_and_has_a_deadline():
    def job(values):
        spec = render(values)["Job/accelnode-cleanup"]["spec"]
        return spec["activeDeadlineSeconds"], *spec["template"]["spec"]["containers"][0]["args"][2:]

    own = "nodeSelector: {gpu: 'on'}"
    assert job(own) == (540, "--timeout=240", "--selector=gpu=on,kubernetes.io/os=linux")
    wider = f"{own}\ncleanup: {{selector: pool, timeoutSeconds: 900}}"
    assert job(wider) == (1200, "--timeout=900", "--selector=pool")


def test_the_agent_listens_on_loopback_unless_there_is_a_service():
    def listen(objects):
        env = pod(objects)["spec"]["containers"][0]["env"]
        return next(each["value"] for each in env if each["name"] == "ACCELNODE_LISTEN")

    assert listen(render("metrics: {port: 9000}")) == "127.0.0.1:9000"
    assert listen(render("metrics: {port: 9000, service: {enabled: true}}")) == "[$(POD_IP)]:9000"


def test_the_registry_and_its_secret_reach_every_pod(host, tmp_path):
    objects = render(
        f"""
        registry: mirror.example.com:5000/gpu/
        imagePullSecrets: [{{name: key}}]
        image: {{repository: localhost/team/accelnode, tag: v2}}
        config: {{allocation: {{mode: hami}}}}
        {DRIVER}
        """
    )
    specs = [
        each["spec"]["template"]["spec"] for each in objects.values() if "template" in each.get("spec", {})
    ]
    specs.append(json.loads(objects["ConfigMap/accelnode-cleanup"]["data"]["pod.json"])["spec"])
    assert [spec["imagePullSecrets"] for spec in specs] == [[{"name": "key"}]] * 4
    images = {
        each["image"] for spec in specs for each in (*spec["containers"], *spec.get("initContainers", ()))
    }
    names = "team/accelnode:v2", "projecthami/hami:v2.10.0", "nvidia/driver:1"
    assert images == {f"mirror.example.com:5000/gpu/{name}" for name in names}
    driver = pod(objects, "accelnode-nvidia-driver")["spec"]["containers"][0]["image"]
    assert settings_of(objects, host, tmp_path).config.vendor("nvidia").driver_image == driver


def test_files_come_inline_or_from_an_existing_config_map(host, tmp_path):
    values = """
        config:
          allocation: {mode: off}
          labels: {families: {nfd: on}}
          maintenance: {timeoutSeconds: 604800}
        counters: {existingConfigMap: theirs, key: dcgm.csv}
        rdmaSharedConfig:
          inline: '{"configList": [{"resourceName": "a", "rdmaHcaMax": 5, "devices": ["ib0"]}]}'
        profiles:
          hygon: "name: hygon\\nresource: {name: hygon.com/hcu}"
    """
    theirs = {"theirs": {"dcgm.csv": "DCGM_FI_DEV_GPU_TEMP, gauge, Temperature.\n"}}
    settings = settings_of(render(values), host, tmp_path, theirs)
    config = settings.config
    assert (config.allocation.mode, config.labels.families) == ("off", {"nfd": "on"})
    assert config.maintenance.timeout_seconds == 604_800
    assert [each.field for each in read_counters(config.metrics.counters)] == ["DCGM_FI_DEV_GPU_TEMP"]
    assert read_shared_config(tmp_path / config.rdma.shared_config)[0].resource_name == "rdma/a"
    assert "hygon.com/hcu" in [profile.resource.name for profile in settings.profiles]


def test_mig_managers_config_map_is_used_as_it_is_and_brings_the_right_to_evict(host, tmp_path):
    values = """
        config:
          maintenance: {remoteReloads: false}
          nodeGroups:
            - {name: a, selector: pool=a, config: {vendors: {nvidia: {migLayouts: {enabled: true}}}}}
        migConfig: {existingConfigMap: theirs}
    """
    rendered = render(values)
    settings = settings_of(rendered, host, tmp_path, {"theirs": {"config.yaml": "version: v1\n"}})
    layouts = settings.by_node.groups[0].config.vendor("nvidia").mig_layouts
    assert (layouts.enabled, (tmp_path / layouts.file).read_text()) == (True, "version: v1\n")
    assert "pods/eviction" in str(rendered)
    assert "pods/eviction" not in str(render("config: {maintenance: {remoteReloads: false}}"))


def test_the_configuration_may_be_an_existing_config_map(host, tmp_path):
    theirs = {"theirs": {"config.yaml": "labels: {graceSeconds: 7}"}}
    settings = settings_of(render("existingConfigMap: theirs"), host, tmp_path, theirs)
    assert settings.config.labels.grace_seconds == 7


def test_what_a_cluster_is_too_old_for_is_left_out_or_refused():
    assert "ValidatingAdmissionPolicy/accelnode" not in render(version="1.29.9")
    assert "ValidatingAdmissionPolicy/accelnode" in render(version="v1.30.2-eks-1234")
    with pytest.raises(AssertionError, match=r"dra needs Kubernetes 1\.34"):
        render("config: {allocation: {mode: dra}}", "1.33.0")


@pytest.mark.parametrize(
    ("values", "complaint"),
    [
        ("tolerance: []", "tolerance"),
        ("config:", "missing property 'config'"),
        ("nodeSelector: {gpu: on}", "/nodeSelector/gpu"),
        ("metrics: {port: 70000}", "/metrics/port"),
        ("metrics: {serviceMonitor: {interval: 30}}", "/metrics/serviceMonitor/interval"),
        ("config: {vendors: {nvidia: {replica: 2}}}", "replica"),
        ("config: {allocation: {mode: DRA}}", "/config/allocation/mode"),
        ("config: {listen: ':1'}", "use metrics.port"),
        ("config: {kubeletDir: /data/kubelet}", "config.kubeletDir: .* write /host/data/kubelet"),
        ("config: {labels: {featureFile: /etc/a}}", "config.labels.featureFile: .* write /host/etc/a"),
        ("profiles: {a/b: 'name: b'}", "a/b"),
        ("counters: {inline: a, existingConfigMap: b}", "counters: give either"),
        ("drivers: {moffett: {image: sola}}", "drivers.moffett.root"),
        ("drivers: {nvidia: {readyFile: '/a; b'}}", "/drivers/nvidia/readyFile"),
        (f"existingConfigMap: a\n{DRIVER}", "drivers.nvidia.image"),
    ],
)
def test_bad_values_are_refused_by_name(values, complaint):
    with pytest.raises(AssertionError, match=complaint):
        render(values)


def test_hamis_library_is_replaced_without_touching_the_one_in_use(tmp_path):
    image, directory = tmp_path / "image", tmp_path / "vgpu"
    values = {
        "hami": {"library": f"{image}/libvgpu.so*"},
        "config": {"allocation": {"mode": "hami", "hami": {"directory": str(directory)}}},
    }
    (container,) = pod(render(json.dumps(values)))["spec"]["initContainers"]
    env = {"PATH": os.defpath} | {each["name"]: each["value"] for each in container["env"]}

    def install():
        return subprocess.run(container["command"], env=env, capture_output=True, text=True, umask=0o77)

    image.mkdir()
    directory.mkdir()
    refusal = install()
    assert (refusal.returncode, list(directory.iterdir())) == (1, [])
    assert "hami.library" in refusal.stderr

    (directory / "libvgpu.so").write_text("old")
    (image / "libvgpu.so.v2.10.0").write_text("new")
    with (directory / "libvgpu.so").open() as in_use:
        assert install().returncode == 0
        assert in_use.read() == "old"
    assert {file.name: (file.read_text(), file.stat().st_mode & 0o777) for file in directory.iterdir()} == {
        "libvgpu.so": ("new", 0o644),
        "ld.so.preload": (f"{directory}/libvgpu.so\n", 0o644),
    }


HEADERS = "/run/mellanox/drivers/usr/src"


def nvidia_driver(**values):
    drivers = {"nvidia": {"image": "driver:1", **values.pop("nvidia", {})}, **values}
    spec = pod(render(json.dumps({"drivers": drivers})), "accelnode-nvidia-driver")["spec"]
    (container,), paths = (
        spec["containers"],
        {each["name"]: each["hostPath"]["path"] for each in spec["volumes"]},
    )
    env = {each["name"]: each["value"] for each in container["env"]}
    return (
        container["command"],
        env,
        [(each["mountPath"], paths[each["name"]]) for each in container["volumeMounts"]],
    )


@pytest.mark.parametrize(
    ("values", "enabled", "headers"),
    [
        ({}, "true", ["/usr/src"]),
        ({"mellanox": {"image": "ofed:1"}}, "true", []),
        ({"nvidia": {"waitFor": "/run/mellanox/drivers/.driver-ready"}}, "true", []),
        ({"nvidia": {"ofed": "container"}}, "true", []),
        ({"nvidia": {"ofed": "none"}}, None, []),
        ({"nvidia": {"env": {"GPU_DIRECT_RDMA_ENABLED": "false"}}}, "false", ["/usr/src"]),
        ({"nvidia": {"extraHostPaths": [{"path": "/opt/src", "mountPath": HEADERS}]}}, "true", ["/opt/src"]),
    ],
)
def test_nvidias_image_is_shown_ofeds_headers(values, enabled, headers):
    _, env, mounts = nvidia_driver(**values)
    assert env.get("GPU_DIRECT_RDMA_ENABLED") == enabled
    assert [source for target, source in mounts if target == HEADERS] == headers


@pytest.mark.parametrize("has_ofed", [True, False])
def test_nvidias_image_is_told_of_ofed_only_on_a_node_that_has_it(has_ofed, tmp_path):
    command, env, _ = nvidia_driver(nvidia={"command": ["printenv", "GPU_DIRECT_RDMA_ENABLED"]})
    (tmp_path / ("ofa_kernel" if has_ofed else "linux-headers")).mkdir()
    command = [word.replace(HEADERS, str(tmp_path)) for word in command]
    assert (
        subprocess.check_output(command, env=env | {"PATH": os.defpath}, text=True).strip()
        == str(has_ofed).lower()
    )


def test_on_openshift_every_pod_may_be_privileged():
    objects = render(DRIVER, more=["--api-versions=security.openshift.io/v1"])
    roles = {
        name.partition("/")[2]
        for name, each in objects.items()
        if any(
            rule.get("resourceNames") == ["privileged"] and rule["verbs"] == ["use"]
            for rule in each.get("rules", ())
        )
    }
    bindings = (each for each in objects.values() if each.get("roleRef", {}).get("name") in roles)
    granted = {subject["name"] for each in bindings for subject in each["subjects"]}
    specs = [
        each["spec"]["template"]["spec"] for each in objects.values() if "template" in each.get("spec", {})
    ]
    assert {spec["serviceAccountName"] for spec in specs} == granted
    assert granted == {name.partition("/")[2] for name in objects if name.startswith("ServiceAccount/")}
    assert "openshift" not in str(render(DRIVER))
