"""MIG instances on a made-up host."""

CAPABILITIES = "/proc/driver/nvidia/capabilities/gpu{gpu}/mig"


def write_capability(host, path, minor, gpu=0, *, node=True):
    """Writes the /proc entry of `path`, such as gi1 or gi1/ci0, and with `node` its file in /dev."""
    host.write(f"{CAPABILITIES.format(gpu=gpu)}/{path}/access", f"DeviceFileMinor: {minor}")
    if node:
        host.write(f"/dev/nvidia-caps/nvidia-cap{minor}")


def create_instance(host, number, shape, uuid=None):
    """Creates a MIG instance on the first GPU. Returns its entry in NVML's `partitions` trait."""
    write_capability(host, f"gi{number}", 10 * number)
    write_capability(host, f"gi{number}/ci0", 10 * number + 1)
    return f"gi{number}/ci0,{shape},{uuid or f'MIG-{number}'}"


def destroy_instance(host, number):
    host.remove(f"{CAPABILITIES.format(gpu=0)}/gi{number}")
