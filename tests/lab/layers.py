"""What the lab's layers are built with.

Each layer is cached outside the checkout, under a name that hashes what it is built from.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

LAB = Path(__file__).parent
REPOSITORY = LAB.parents[1]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "accelnode-lab"
CURRENT = CACHE / "current"  # links to the layers that the tests are to use
SUITE = "trixie"  # bookworm's containerd has no CDI
GUEST_PYTHON = "3.13"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{' '.join(done.args)} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def layer(build, *inputs):
    """Runs `build(directory, *inputs)` unless it has been run on the same inputs."""
    digest = hashlib.sha256()
    for each in inputs:
        if isinstance(each, Path) and CACHE not in each.parents:
            files = sorted(each.rglob("*")) if each.is_dir() else [each]
            for file in (file for file in files if file.is_file() and "__pycache__" not in file.parts):
                digest.update(file.name.encode() + file.read_bytes())
        else:
            digest.update(repr(each).encode())
    name = build.__name__
    directory = CACHE / f"{name}-{digest.hexdigest()[:12]}"
    if not (directory / ".complete").exists():
        for outdated in CACHE.glob(f"{name}-*"):
            run("rm", "-rf", "--one-file-system", outdated)
        began = time.monotonic()
        directory.mkdir(parents=True)
        build(directory, *inputs)
        (directory / ".complete").touch()
        print(f"lab: built {name} in {time.monotonic() - began:.0f} s", flush=True)
    CURRENT.mkdir(exist_ok=True)
    (CURRENT / name).unlink(missing_ok=True)
    (CURRENT / name).symlink_to(directory)
    return directory


def bootstrap(root, packages):
    query = ("indextargets", "--no-release-info", "--format", "$(REPO_URI)")
    mirrors = [uri for uri in run("apt-get", *query).split() if uri.rstrip("/").endswith("/debian")]
    slim = [f"--dpkgopt=path-exclude=/usr/share/{name}/*" for name in ("doc", "man", "locale")]
    run("mmdebstrap", "--variant=minbase", f"--include={packages}", *slim, SUITE, root, *mirrors[:1])


def download_wheels(directory, *requirements):
    platforms = [f"--platform=manylinux{glibc}_x86_64" for glibc in ("2014", "_2_17", "_2_24", "_2_28")]
    download = sys.executable, "-m", "pip", "download", "--only-binary=:all:", "--dest", directory
    run(*download, f"--python-version={GUEST_PYTHON}", *platforms, *requirements)


def run_inside(root, script, *namespaces):
    """Runs a script in a chroot with its own /proc. No process or mount outlives the script."""
    apart = "unshare", "--mount", "--pid", "--fork", f"--mount-proc={root}/proc", *namespaces
    run(*apart, "chroot", root, "sh", "-ec", script)


def buildah_in(directory):
    return "buildah", "--root", directory / "store", "--runroot", directory / "run", "--storage-driver", "vfs"


def import_images(root, archives):
    """Runs the guest's containerd in a chroot, because under emulation the import takes minutes."""
    (root / "images").mkdir()
    run("cp", *archives, root / "images")
    script = """
        mount -t tmpfs store /mnt; mount -t tmpfs run /run
        printf 'version = 2\\ndisabled_plugins = ["io.containerd.grpc.v1.cri"]\\n' >/run/config.toml
        containerd --config /run/config.toml --root /mnt &
        until ctr version; do kill -0 $!; sleep 0.2; done
        for each in /images/*; do ctr --namespace k8s.io images import $each; done
        kill $!; wait
        mkdir -p /var/lib/containerd; cp -a /mnt/. /var/lib/containerd; rm -r /images
    """
    run_inside(root, script, "--net")


def copy_system(directory, system):
    """Returns the copy, without its compiler, and its module tree."""
    root = directory / "root"
    run("cp", "-a", "--reflink=auto", system / "root", root)
    run("rm", "-rf", *(root / "usr/src").iterdir(), root / "usr/libexec/gcc", root / "usr/lib/gcc")
    (tree,) = (root / "usr/lib/modules").iterdir()
    return root, tree


def make_disk(root, tree, built, binaries, overlay, unit):
    """Adds the kubelet and the agent, then replaces `root` with its kernel, initrd and disk image."""
    directory = root.parent
    run("cp", "-r", f"{overlay}/.", root)
    run("cp", "-a", built / "accelnode", root / "opt")
    run("cp", "-L", binaries / "env/bin/kubelet", root / "usr/local/bin")
    run("cp", unit, root / "etc/systemd/system")
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n10.0.2.15 lab\n")
    run("chroot", root, "depmod", tree.name)
    run("chroot", root, "update-initramfs", "-u", "-k", tree.name)
    run("chroot", root, "systemctl", "enable", "lab")
    run("chroot", root, "systemctl", "disable", "munge", "slurmctld", "slurmd")  # a test starts them
    run("chroot", root, "systemctl", "mask", "apt-daily.timer", "apt-daily-upgrade.timer", "getty.target")
    shutil.copy(root / f"boot/vmlinuz-{tree.name}", directory / "vmlinuz")
    shutil.copy(root / f"boot/initrd.img-{tree.name}", directory / "initrd")
    run("mkfs.ext4", "-q", "-d", root, directory / "disk", "8G")
    run("rm", "-rf", "--one-file-system", root)
