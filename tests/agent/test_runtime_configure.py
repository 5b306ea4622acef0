"""`accelnode runtime configure` on files as distributions and people write them."""

import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from agent.cli.runtime import runtime
from agent.runtime.documents import ConfigFile
from probes.document import DocumentError
from probes.runtime import Runtime
from tests.support.runtimes import CONFIG, CRI, DEBIAN, PROGRAM, make_machine, parse

SHIM = "io.containerd.runc.v2"
V3 = "io.containerd.cri.v1.runtime"
DOCKER = "/etc/docker/daemon.json"
DROP_IN = "/etc/crio/crio.conf.d/99-accelnode.conf"
NVIDIA = ("--add-runtime", "nvidia", "--set-as-default")
RUNC = f'runtime_type = "{SHIM}", options = {{ SystemdCgroup = true }}'
LAYOUTS = {
    "tables": f"""# mine
version = 2
[plugins."{CRI}"]  # the kubelet's
  enable_cdi = false  # for now
  [plugins."{CRI}".containerd]
    default_runtime_name = 'runc'
    [plugins."{CRI}".containerd.runtimes.runc]
      runtime_type = "{SHIM}"
      [plugins."{CRI}".containerd.runtimes.runc.options]
        SystemdCgroup = true
# about metrics
[metrics]
""",
    "out of order": f"""version = 2
[plugins."{CRI}".containerd.runtimes.runc.options]
SystemdCgroup = true # mine
[debug]
level = "info"
[plugins."{CRI}".containerd.runtimes.runc]
runtime_type = "{SHIM}"
[plugins."{CRI}".cni]
bin_dir = "/x"
""",
    "dotted": f"""version = 2 # mine
plugins."{CRI}".containerd.runtimes.runc.runtime_type = "{SHIM}"
plugins."{CRI}".containerd.runtimes.runc.options.SystemdCgroup = true
""",
    "inline": f"""version = 2
[plugins."{CRI}"] # mine
containerd = {{ runtimes = {{ runc = {{ {RUNC} }} }} }}
""",
    "all inline": f"""version = 2
plugins = {{ "{CRI}" = {{ containerd.runtimes.runc = {{ {RUNC} }} }} }} # mine
""",
}
LAYOUTS["windows"] = "\ufeff" + LAYOUTS["tables"].replace("\n", "\r\n")
LAYOUTS["no last newline"] = LAYOUTS["out of order"].rstrip()


@pytest.fixture
def machine(tmp_path, monkeypatch):
    machine = make_machine(tmp_path, monkeypatch)
    monkeypatch.setattr("agent.configuration.settings._open_host", lambda _: machine.host)
    monkeypatch.setattr("agent.cli.runtime_session.ask_runtime", machine.ask)

    def configure(*arguments, status=0):
        arguments = ["configure", "--state-dir", str(machine.state), *arguments]
        result = CliRunner().invoke(runtime, arguments, standalone_mode=False, catch_exceptions=False)
        assert result.return_value == status, result.output
        return result.output

    machine.configure = configure
    machine.start()
    return machine


def test_the_diff_is_shown_and_a_backup_kept(machine):
    machine.write(CONFIG, DEBIAN)
    preview = machine.configure("--dry-run")
    assert [line for line in preview.splitlines()[2:] if line[0] in "+-"] == ["+    enable_cdi = true"]
    assert (machine.read(), machine.state.exists()) == (DEBIAN, False)
    output = machine.configure()
    assert output.startswith(preview)
    [backup] = machine.state.glob("runtime/config.toml.*")
    assert (backup.read_text(), backup.parent.stat().st_mode & 0o777) == (DEBIAN, 0o700)
    assert str(backup) in output
    assert machine.restarts == 0
    assert machine.configure("--restart").endswith("containerd 1.7.24 runs with CDI on.\n")
    assert machine.configure("--restart") == "Nothing to change: containerd is configured for CDI on.\n"
    assert machine.restarts == 1
    machine.configure("--undo", "--restart")
    assert (machine.read(), machine.running.cdi) == (DEBIAN, False)
    assert "Nothing to undo" in machine.configure("--undo")


def test_an_edit_that_waited_for_its_restart_is_rolled_back_too(machine):
    machine.write(CONFIG, DEBIAN)
    machine.configure()
    machine.accepts = lambda text: text == DEBIAN
    assert "was restored" in machine.configure("--restart", status=1)
    assert (machine.read(), machine.running.cdi) == (DEBIAN, False)


def test_the_command_retries_what_the_daemon_will_not(machine):
    machine.accepts = lambda text: not text
    assert machine.ensure().state == "failed"
    machine.accepts = lambda text: True
    machine.configure("--restart")
    assert machine.ensure().state == "ready"


@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
def test_every_layout_is_edited_and_restored(machine, text):
    machine.write(CONFIG, text)
    machine.configure(*NVIDIA)
    expected = parse(text)
    table = expected["plugins"][CRI]
    table["enable_cdi"], table["containerd"]["default_runtime_name"] = True, "nvidia"
    options = {"SystemdCgroup": True, "BinaryName": PROGRAM}
    table["containerd"]["runtimes"]["nvidia"] = {"runtime_type": SHIM, "options": options}
    edited = machine.read()
    assert parse(edited) == expected
    assert all(f"#{comment}" in edited for line in text.splitlines() for comment in line.split("#")[1:])
    assert edited.count("\r\n") == edited.count("\n") * ("\r" in text)
    assert "Nothing to change" in machine.configure(*NVIDIA)
    machine.configure("--undo")
    assert machine.read() == text


@pytest.mark.parametrize("text", LAYOUTS.values(), ids=LAYOUTS)
def test_undo_keeps_later_edits(machine, text):
    def later(text):
        return text.replace("version = 2", "oom_score = -5 # later\r\nversion = 2")

    machine.write(CONFIG, text)
    machine.configure()
    machine.configure(*NVIDIA)
    machine.write(CONFIG, later(machine.read()))
    assert "warning" not in machine.configure("--undo")
    assert parse(machine.read()) == parse(later(text))
    assert "# later" in machine.read()
    assert all(f"#{each}" in machine.read() for line in text.splitlines() for each in line.split("#")[1:])


def test_undo_leaves_a_handler_that_someone_made_the_default(machine):
    machine.write(CONFIG, DEBIAN)
    machine.configure("--add-runtime", "nvidia", "--no-cdi")
    machine.write(CONFIG, machine.read() + f'[plugins."{CRI}".containerd]\ndefault_runtime_name = "nvidia"\n')
    assert "runtimes.nvidia stays" in machine.configure("--undo", "--restart")
    assert machine.running.handlers == ("runc", "nvidia")


@pytest.mark.parametrize("theirs", ["# later\n", f'[plugins."{CRI}".cni]\nbin_dir = "/x"\n'])
def test_undo_leaves_the_version_only_if_later_settings_depend_on_it(machine, theirs):
    machine.configure(*NVIDIA)
    machine.write(CONFIG, machine.read() + theirs)
    machine.configure("--undo", "--restart")
    assert parse(machine.read()) == (parse(theirs) and parse(theirs) | {"version": 2})
    assert theirs in machine.read()


@pytest.mark.parametrize(
    ("release", "text", "version", "table", "cdi"),
    [
        ("1.7.24", None, 2, CRI, True),
        ("1.7.24", "", 2, CRI, True),
        ("1.7.24", '# mine\nroot = "/data"\n[debug]\nlevel = "info"\n', 2, CRI, True),
        ("1.7.24", '[plugins.cri]\nsandbox_image = "x"\n', None, "cri", True),
        ("1.7.24", "version = 1\n", 1, "cri", True),
        ("1.7.24", 'disabled_plugins = ["zfs"]\n', None, "cri", True),
        ("1.6.20", DEBIAN, 2, CRI, None),
        ("2.1.0", DEBIAN, 2, CRI, None),
        ("2.1.0", None, 3, V3, None),
        ("2.1.0", f"version = 3\n[plugins.'{V3}']\nenable_cdi = false\n", 3, V3, True),
        ("2.3.0", "version = 4\n", 4, V3, None),
    ],
)
def test_each_version_gets_its_own_table(machine, release, text, version, table, cdi):
    machine.version = release
    machine.start()
    if text is not None:
        machine.write(CONFIG, text)
    machine.configure("--add-runtime", "nvidia")
    tree = parse(machine.read())
    assert (tree.get("version"), tree["plugins"][table].get("enable_cdi")) == (version, cdi)
    assert list(tree["plugins"][table]["containerd"]["runtimes"]) == ["runc", "nvidia"]
    machine.configure("--undo")
    assert (machine.read() if machine.path().exists() else None) == text


@pytest.mark.parametrize(("release", "inherited"), [("1.7.24", {}), ("2.1.0", {"SystemdCgroup": True})])
def test_the_import_that_wins_is_edited(machine, release, inherited):
    machine.version = release
    machine.start()
    machine.write(CONFIG, main := 'imports = ["conf.d/*.toml", "config.toml"]\n' + LAYOUTS["inline"])
    machine.write("/etc/containerd/conf.d/a.toml", DEBIAN)
    machine.write("/etc/containerd/conf.d/b.toml", "version = 2\n")
    machine.configure(*NVIDIA)
    runtimes = parse(machine.read("/etc/containerd/conf.d/a.toml"))["plugins"][CRI]["containerd"]["runtimes"]
    assert (runtimes["nvidia"]["options"], machine.read()) == (inherited | {"BinaryName": PROGRAM}, main)
    assert "Nothing to change" in machine.configure(*NVIDIA)
    assert "Nothing to undo" in machine.configure("--undo", "--config-file", "/etc/other.toml")
    machine.configure("--undo", "--config-file", CONFIG)
    assert machine.read("/etc/containerd/conf.d/a.toml") == DEBIAN


def test_a_drop_in_that_no_line_imports_is_not_edited(machine):
    machine.version = "2.2.1"
    machine.start()
    machine.write("/etc/containerd/conf.d/a.toml", DEBIAN)
    machine.configure(*NVIDIA)
    assert machine.read("/etc/containerd/conf.d/a.toml") == DEBIAN
    assert "nvidia" in parse(machine.read())["plugins"][V3]["containerd"]["runtimes"]


@pytest.mark.parametrize("installed", [True, False])
def test_anothers_handler_keeps_its_program_if_that_exists(machine, installed):
    machine.write(CONFIG, LAYOUTS["tables"] + f'[plugins."{CRI}".containerd.runtimes.nvidia.options]\n')
    machine.write(CONFIG, machine.read() + 'BinaryName = "/opt/theirs"\n')
    if installed:
        machine.write("/opt/theirs", "").chmod(0o755)
    machine.configure(*NVIDIA)
    assert ("/opt/theirs" in machine.read(), PROGRAM in machine.read()) == (installed, not installed)


def test_containerd_2_is_not_given_settings_that_it_would_ignore(machine):
    machine.version = "2.1.9"
    machine.start()
    machine.write(CONFIG, "[plugins.cri]\n")
    assert "Nothing to change" in machine.configure()
    with pytest.raises(DocumentError, match="version 1 file"):
        machine.configure(*NVIDIA)


def test_the_running_process_names_its_file(machine):
    machine.write("/proc/9/comm", "containerd\n")
    machine.write("/proc/9/cmdline", "containerd\0--config\0/etc/other.toml\0")
    assert "Created /etc/other.toml." in machine.configure()


def test_mode_owner_and_symlink_stay(machine):
    real = machine.write("/srv/real.toml", DEBIAN)
    real.chmod(0o640)
    with suppress(PermissionError):
        os.chown(real, 12, 34)
    before = real.stat()
    machine.path().parent.mkdir(parents=True)
    machine.path().symlink_to("/srv/real.toml")
    machine.configure()
    after = real.stat()
    assert (machine.path().is_symlink(), "enable_cdi" in real.read_text()) == (True, True)
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)


def test_crio_gets_a_drop_in(machine):
    machine.running = Runtime("crio", "1.31.0", "/run/crio/crio.sock", cdi=True)
    packaged = '[crio.runtime.runtimes.crun]\nruntime_root = "/run/crun"\nmonitor_path = "/x/conmon"\n'
    machine.write(
        "/etc/crio/crio.conf.d/10-crio.conf", '[crio.runtime]\ndefault_runtime = "crun"\n' + packaged
    )
    assert "Nothing to change" in machine.configure()
    machine.configure(*NVIDIA)
    handler = {"runtime_type": "oci", "monitor_path": "/x/conmon", "runtime_path": PROGRAM}
    expected = {"default_runtime": "nvidia", "runtimes": {"nvidia": handler}}
    assert parse(machine.read(DROP_IN)) == {"crio": {"runtime": expected}}
    assert "Nothing to change" in machine.configure(*NVIDIA)
    machine.configure("--undo")
    assert os.listdir(machine.path(DROP_IN).parent) == ["10-crio.conf"]
    machine.write("/etc/crio/crio.conf.d/99-z.conf", '[crio.runtime]\ndefault_runtime = "crun"\n')
    with pytest.raises(DocumentError, match=r"99-z\.conf: sets default_runtime"):
        machine.configure(*NVIDIA)


def test_docker_keeps_its_order_and_indent(machine):
    machine.running = None
    machine.write(DOCKER, '{\n\t"log-driver": "local",\n\t"debug": true\n}\n')
    machine.configure(*NVIDIA)
    assert machine.read(DOCKER).startswith('{\n\t"log-driver": "local",\n\t"debug": true,\n')
    ours = {"features": {"cdi": True}, "runtimes": {"nvidia": {"path": PROGRAM}}, "default-runtime": "nvidia"}
    assert json.loads(machine.read(DOCKER)) == {"log-driver": "local", "debug": True} | ours
    machine.write(DOCKER, machine.read(DOCKER).replace("local", "journald"))
    machine.configure("--undo")
    assert json.loads(machine.read(DOCKER)) == {"log-driver": "journald", "debug": True}


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        (CONFIG, "version = 2\n[plugins\n", "not valid TOML: .* line 2"),
        (CONFIG, "version =\xa02", "line 1.*no-break space"),
        (CONFIG, "version = 9", "version is 9"),
        (CONFIG, 'version = "2"', "version is '2'"),
        (CONFIG, "version = 2\nplugins = 1", "plugins is a value"),
        (CONFIG, f'version = 2\n[plugins."{CRI}"]\ncontainerd = []', "containerd is a value"),
        (CONFIG, 'disabled_plugins = ["cri"]', "turns off CRI"),
        (CONFIG, 'imports = "x"', "not a list of strings"),
        (CONFIG, DEBIAN.replace("version = 2", ""), "needs `version = 2`"),
        (CONFIG, b"\n# \xe9", ":2: not UTF-8"),
        (CONFIG, "#" * 300_000, "larger than the limit"),
        (CONFIG, "a = " + "[" * 5000 + "]" * 5000, "nested"),
        (CONFIG, "a." * 100_000 + "a = 1", "nested deeper than the limit of 16"),
        (CONFIG, "[" + "'a' . " * 30_000 + "a]", "nested deeper than the limit of 16"),
        (CONFIG, "a = [" + "1," * 50_000 + "]", "more than the limit of 50000 values"),
        (CONFIG, f"imports = {[str(n) for n in range(1001)]}", "more than the limit of 1000 patterns"),
        (DOCKER, '{\n"a": 1,\n}', "not valid JSON: .* line"),
        (DOCKER, '{"a": 1, "a": 2}', "'a' is given twice"),
        (DOCKER, "[]", "expected an object"),
        (DOCKER, "[" * 100_000, "nested"),
    ],
    ids=lambda each: repr(each[:24]),
)
def test_a_bad_file_is_named_and_left_alone(machine, path, text, cause):
    before = machine.write(path, text).read_bytes()
    with pytest.raises(DocumentError, match=f"^{path}.*{cause}"):
        machine.configure("--runtime", "docker" if path == DOCKER else "containerd", *NVIDIA)
    assert machine.path(path).read_bytes() == before


def test_a_snapshot_only_gets_the_diff(machine):
    machine.host = machine.host.open(machine.root)
    assert "+enable_cdi = true" in machine.configure("--restart")
    assert (machine.path().exists(), machine.restarts) == (False, 0)


KEYS = st.lists(st.sampled_from(["a", "b", "c.d"]), max_size=3)
LINES = st.one_of(
    KEYS.filter(bool).map(lambda keys: "[" + ".".join(map(json.dumps, keys)) + "] # header"),
    st.tuples(KEYS, st.sampled_from(["x = 1", "y = 2 # pair", "a = { x = 1 }", "b = {}"])).map(
        lambda line: ".".join([*map(json.dumps, line[0]), line[1]])
    ),
    st.just("# comment"),
)


@given(st.lists(LINES, max_size=7), KEYS, st.sampled_from([True, {"k": "v", "t": {"n": [1]}}]))
def test_any_layout_takes_a_key_and_gives_it_up(lines, tables, value):
    text = ""
    for line in lines:
        with suppress(ValueError):
            parse(longer := f"{text}{line}\n")
            text = longer
    expected = table = parse(text)
    for key in tables:
        table = table.setdefault(key, {})
    table["new"] = value
    added = ConfigFile("f", "toml", text.encode()).put((*tables, "new"), value)
    assert parse(added.text) == expected
    removed = added.put((*tables, "new"), None)
    assert "new" not in str(parse(removed.text))
    assert added.text.count("#") == removed.text.count("#") == text.count("#")


@pytest.mark.parametrize(
    "form", ["# {}", 'a = "\\"{}"', "a = '{}'", 'a = """\n""{}""""', "a = '''\n[{}]'''", '"{}" = 1']
)
def test_dots_in_a_string_or_a_comment_are_not_nesting(form):
    text = form.format("a." * 40 + "a") + "\n"
    assert ConfigFile("f", "toml", text.encode()).put(("b",), 1).text == f"b = 1\n{text}"


@pytest.mark.parametrize(
    ("text", "left"),
    [
        ("x = 1\n\n[a]\ny = 1\n\n[a.b]\nz = 1\n", "x = 1\n"),
        ("x = 1\n\n[a]\ny = 1\n\n# one\n\n# two\n[c]\n[a.b]\n", "x = 1\n\n# one\n\n# two\n[c]\n"),
        ("[a]\ns = '''\n[c]\n# in the string'''\n[c]\n", "[c]\n"),
    ],
)
def test_a_table_is_removed_whole_and_lines_of_comment_stay(text, left):
    assert ConfigFile("f", "toml", text.encode()).put(("a",), None).text == left


def test_a_journal_of_format_1_is_undone(machine):
    machine.write(CONFIG, f'version = 2\n[plugins."{CRI}"]\nenable_cdi = true\n# later\n')
    (machine.state / "runtime").mkdir(parents=True)
    shutil.copy(Path(__file__).with_name("journal-1.json"), machine.state / "runtime/journal.json")
    machine.configure("--undo")
    assert parse(machine.read()) == {"version": 2, "plugins": {CRI: {}}}
