"""MIG instances on a made-up host."""

CAPABILITIES = "/proc/driver/nvidia/capabilities/gpu0/mig"


def create_instance(host, number, shape, uuid=None):
    """Creates a MIG instance on the first GPU. Returns its entry in NVML's `partitions` trait."""
    for path, minor in ((f"gi{number}", 10 * number), (f"gi{number}/ci0", 10 * number + 1)):
        host.write(f"{CAPABILITIES}/{path}/access", f"DeviceFileMinor: {minor}")
        host.write(f"/dev/nvidia-caps/nvidia-cap{minor}")
    return f"gi{number}/ci0,{shape},{uuid or f'MIG-{number}'}"


def destroy_instance(host, number):
    host.remove(f"{CAPABILITIES}/gi{number}")
