// The MIG devices of the stand-in NVML.
//
//   mig, mig-unsure, mig-denied             MIG mode; with a slot that fails; with no right to the whole GPU.

// In MIG mode slots 0 and 2 hold a MIG device, whose handle is its GPU's with the slot above it.
#define SLOT(g) ((unsigned)(g >> 32))
#define MIG (HAS("mig") || HAS("mig-unsure") || HAS("mig-denied"))

int nvmlDeviceGetMigMode(gpu g, unsigned *now, unsigned *next) { MAY_FAIL(MigMode, CARD); *now = *next = MIG; return OK; }

int nvmlDeviceGetMigDeviceHandleByIndex(gpu g, unsigned index, gpu *handle)
{
	*handle = g | (gpu)(index + 1) << 32;
	return index == 2 && HAS("mig-unsure") ? UNKNOWN : index == 0 || index == 2 ? OK : NOT_FOUND;
}

ANSWER(MaxMigDeviceCount, unsigned, 7)
ANSWER(GpuInstanceId, unsigned, SLOT(g))
ANSWER(ComputeInstanceId, unsigned, 0)

TEXT(Name, "NVIDIA H100 80GB HBM3%s", !SLOT(g) ? "" : SLOT(g) == 1 ? " MIG 3g.40gb" : " MIG 1g.10gb+me")
TEXT(UUID, "%s-1ab00000-%04x-4000-8000-000000%06lx", SLOT(g) ? "MIG" : "GPU", SLOT(g), g & 0xffffff)
