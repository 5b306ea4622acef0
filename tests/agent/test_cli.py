import os
import subprocess
import sys

import pytest
import yaml

from tests.support.agent import accelnode, report


def test_a_dry_run_succeeds_and_a_snapshot_loads_nothing(host):
    host.add_mlu(ready=False)
    host.add_gpu(ready=False)
    host.add_nic()
    modules = report("load", "Cambricon", "--dry-run", "--host-root", host.root)["modules"]
    assert [(m["name"], m["state"]) for m in modules][-3:] == [
        ("rdma_ucm", "loaded"),
        ("cambricon_drv", "would-load"),
        ("cambricon_peermem", "would-load"),
    ]
    assert accelnode("load", "--dry-run", "--host-root", host.root).returncode == 0
    real = accelnode("load", "--host-root", host.root)
    assert (real.returncode, "is a snapshot" in real.stderr) == (1, True)


def test_load_prints_the_cause_and_the_fix(host):
    host.add_gpu(ready=False)
    host.write("/etc/modprobe.d/no.conf", "\nblacklist nvidia")
    done = accelnode("load", "--host-root", host.root)
    assert (done.returncode, "Fix: Remove the entry: /etc/modprobe.d/no.conf:2" in done.stdout) == (1, True)


def test_load_verifies_each_device(host):
    host.add_gpu()
    assert accelnode("load", "--host-root", host.root).returncode == 0
    host.function("0000:47:00.0", "10de:20b0", "030200")
    done = accelnode("load", "--host-root", host.root)
    assert (done.returncode, "no driver has taken 0000:47:00.0" in done.stdout) == (1, True)


def test_a_flag_beats_a_variable_which_beats_the_file(host, tmp_path):
    (tmp_path / "config.yaml").write_text("hostRoot: /from-file")
    variables = os.environ | {"ACCELNODE_CONFIG": str(tmp_path / "config.yaml")}
    assert "/from-file" in accelnode("probe", env=variables).stderr
    variables |= {"ACCELNODE_HOST_ROOT": "/from-variable", "ACCELNODE_OUTPUT": "yaml"}
    assert "/from-variable" in accelnode("probe", env=variables).stderr
    assert yaml.safe_load(accelnode("probe", "--host-root", host.root, env=variables).stdout)["devices"] == []


@pytest.mark.parametrize(
    ("arguments", "config", "message"),
    [
        (["load", "nvdia"], "", "unknown vendor 'nvdia'; did you mean 'nvidia'?"),
        (["wait", "nvidia.peer"], "", "did you mean 'peermem'?"),
        (["run", "--listen", "9412"], "", "is not HOST:PORT"),
        (["run", "--require-live"], "", "is not a mounted sysfs"),
        (["probe", "--config", "/no/such.yaml"], "", "/no/such.yaml: No such file"),
        (
            ["config", "check"],
            "vendors:\n  nvida: {enabled: false}",
            "config.yaml:2: vendors.nvida: unknown vendor",
        ),
        (
            ["config", "check"],
            "vendors: {hygon: {resourceName: nvidia.com/gpu}}",
            "already the resource of nvidia",
        ),
    ],
)
def test_bad_usage_exits_2_with_one_clear_line(host, tmp_path, monkeypatch, arguments, config, message):
    (tmp_path / "config.yaml").write_text(config)
    monkeypatch.setenv("ACCELNODE_CONFIG", str(tmp_path / "config.yaml"))
    done = accelnode(*arguments, "--host-root", host.root)
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)
    assert message in done.stderr


def test_a_wheel_works_outside_the_checkout(host, tmp_path, request):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=request.config.rootpath, check=True, capture_output=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-index",
        "--target",
        tmp_path / "site",
    ]
    subprocess.run([*install, *tmp_path.glob("*.whl")], check=True, capture_output=True)
    host.add_mlu()
    command = [tmp_path / "site/bin/accelnode", "probe", "--host-root", host.root]
    variables = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    assert "MLU590-M9" in subprocess.check_output(command, cwd=tmp_path, env=variables, text=True)
