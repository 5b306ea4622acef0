// NVML's ABI, as far as the agent uses it. A handle is the GPU's domain and bus.
// With -DDRIVER=525 or 550 it has only the calls and structures of that release.
//
// Its words, besides those of trouble.h and of the headers named nvml_*.h:
//   no-driver, unlisted, lost, no-access    It does not start; or gives no handle, for one of three reasons.
//   action=N                                The recovery action: 1 reset, 2 reboot, 3 drain, 4 both, 5 IMEX.
//   clocks=MASK                             0x4 power cap, 0x8 hardware, 0x20 and 0x40 heat, 0x80 power brake.
//   ecc=N, remap-pending, remap-failed      Uncorrected errors, and rows.
//   retirement-pending                      Pages, as before Ampere.
//   links-down=N, link-fails, no-links      The first N are down; the call for link 3 fails; it has none.
//   Field82=STATUS, Field230=STATUS         That field fails, while the call succeeds.
//   vgpu=FEATURE, licensed                  It takes a licence, for 1 vGPU or 4 compute; and holds it.
//   InstanceMemory=STATUS                   The call for memory fails for a MIG device only.
//   encoders                                It has an encoder and a decoder.
//   garbled                                 Its serial is not UTF-8.
#include "trouble.h"

#ifndef DRIVER
#define DRIVER 580
#endif

typedef uintptr_t gpu;
enum { OK, INVALID_ARGUMENT = 2, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 6, DRIVER_NOT_LOADED = 9, GPU_IS_LOST = 15, VERSION_MISMATCH = 25, UNKNOWN = 999 };

struct memory { unsigned version; uint64_t total, reserved, free, used; };
struct field { uint32_t id, scope; int64_t time, latency; uint32_t type, status; union { unsigned ui; uint64_t ull; } value; };

#define CARD (g & 0xffffff)
#define HAS(word) in_trouble(word, CARD)
#define ANSWER(name, type, value) int nvmlDeviceGet##name(gpu g, type *out) { MAY_FAIL(name, CARD); *out = value; return OK; }
#define ANSWER_FOR(name, value) int nvmlDeviceGet##name(gpu g, unsigned which, unsigned *out) { MAY_FAIL(name, CARD); *out = value; return OK; }
#define TEXT(name, ...) int nvmlDeviceGet##name(gpu g, char *out, unsigned size) { MAY_FAIL(name, CARD); snprintf(out, size, __VA_ARGS__); return OK; }

int nvmlInitWithFlags(unsigned flags)
{
	puts("libraries print things");
	fflush(stdout);
	return in_trouble("no-driver", NO_CARD) ? DRIVER_NOT_LOADED : OK;
}

const char *nvmlErrorString(int code) { return code == 19 ? "In use by another client" : code == 23 ? "Insufficient Resources" : "an error"; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12080; return OK; }

int nvmlDeviceGetHandleByPciBusId_v2(const char *address, gpu *handle)
{
	unsigned domain, bus;

	sscanf(address, "%x:%x", &domain, &bus);
	gpu g = *handle = domain << 8 | bus;
	if (HAS("unlisted")) // as for a GPU that cannot initialise
		return NOT_FOUND;
	return HAS("lost") ? GPU_IS_LOST : HAS("no-access") ? UNKNOWN : OK;
}

#include "nvml_mig.h"
#include "nvml_traits.h"
#include "nvml_gpm.h"

TEXT(Serial, "%s%07lu", HAS("garbled") ? "\377" : "165292", g)
TEXT(VbiosVersion, "96.00.74.00.0D")
ANSWER(Index, unsigned, g >> 9)
ANSWER(PowerUsage, unsigned, 312500)
ANSWER(EnforcedPowerLimit, unsigned, 700000)
ANSWER(TotalEnergyConsumption, uint64_t, 5000000000123)
ANSWER(PcieReplayCounter, unsigned, 2)
ANSWER_FOR(Temperature, 61)
ANSWER_FOR(ClockInfo, which == 1 ? 1980 : 2619)
ANSWER(CurrentClocksThrottleReasons, uint64_t, HAS("clocks"))
#if DRIVER >= 535
ANSWER(CurrentClocksEventReasons, uint64_t, HAS("clocks"))
#endif

int nvmlDeviceGetEncoderUtilization(gpu g, unsigned *rate, unsigned *period) { *rate = 12; return HAS("encoders") && !MIG ? OK : NOT_SUPPORTED; }
int nvmlDeviceGetDecoderUtilization(gpu g, unsigned *rate, unsigned *period) { *rate = 34; return HAS("encoders") && !MIG ? OK : NOT_SUPPORTED; }

struct licences { int supported; unsigned count; struct { unsigned code, state; char rest[276]; } features[3]; };

int nvmlDeviceGetGridLicensableFeatures_v4(gpu g, struct licences *out)
{
	MAY_FAIL(GridLicensableFeatures, CARD);
	*out = (struct licences){ !!HAS("vgpu"), !!HAS("vgpu"), { { HAS("vgpu"), HAS("licensed") } } };
	return OK;
}

int nvmlDeviceGetNvLinkState(gpu g, unsigned link, unsigned *up)
{
	if (link >= 18)
		return INVALID_ARGUMENT;
	MAY_FAIL(NvLinkState, CARD);
	*up = link >= HAS("links-down");
	return HAS("no-links") ? NOT_SUPPORTED : link == 3 && HAS("link-fails") ? UNKNOWN : OK;
}

int nvmlDeviceGetUtilizationRates(gpu g, unsigned *rates)
{
	MAY_FAIL(UtilizationRates, CARD);
	rates[0] = 87;
	rates[1] = 41;
	return MIG ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetTotalEccErrors(gpu g, unsigned kind, unsigned span, uint64_t *count)
{
	MAY_FAIL(TotalEccErrors, CARD);
	*count = kind ? HAS("ecc") : 7;
	return OK;
}

int nvmlDeviceGetRemappedRows(gpu g, unsigned *correctable, unsigned *uncorrectable, unsigned *pending, unsigned *failed)
{
	MAY_FAIL(RemappedRows, CARD);
	*correctable = 1;
	*uncorrectable = *pending = HAS("remap-pending");
	*failed = HAS("remap-failed");
	return MIG ? NOT_SUPPORTED : OK;
}

int nvmlDeviceGetRetiredPagesPendingStatus(gpu g, unsigned *pending)
{
	MAY_FAIL(RetiredPagesPendingStatus, CARD);
	return (*pending = HAS("retirement-pending")) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(gpu g, struct memory *memory)
{
	MAY_FAIL(MemoryInfo, CARD);
	uint64_t size = instance_mebibytes(g);
	if (size) { // 1000 MiB of an instance are in use
		*memory = (struct memory){ memory->version, size << 20, 0, (size - 1000) << 20, 1000ULL << 20 };
		return HAS("InstanceMemory");
	}
	*memory = (struct memory){ memory->version, 81559ULL << 20, 559ULL << 20, 41000ULL << 20, 40000ULL << 20 };
	return SLOT(g) ? INVALID_ARGUMENT : HAS("mig-denied") ? NO_PERMISSION : OK;
}

// The first version counts what is reserved as used.
int nvmlDeviceGetMemoryInfo(gpu g, uint64_t *out)
{
	struct memory memory = {};
	int status = nvmlDeviceGetMemoryInfo_v2(g, &memory);

	memcpy(out, (uint64_t[]){ memory.total, memory.free, memory.used + memory.reserved }, 24);
	return status;
}

int nvmlDeviceGetFieldValues(gpu g, int count, struct field *fields)
{
	MAY_FAIL(FieldValues, CARD);
	for (struct field *field = fields; field < fields + count; field++) {
		if (field->id == 138 || field->id == 139) {
			field->status = link_data(g, field);
			continue;
		}
		field->type = 1;
		field->value.ui = field->id == 82 ? 68 : HAS("action");
		field->status = field->id == 82 ? HAS("Field82") : field->id != 230 ? NOT_SUPPORTED : DRIVER < 570 ? INVALID_ARGUMENT : HAS("Field230");
	}
	return OK;
}

struct pci { char legacy[16]; unsigned domain, bus, device, id, subsystem; char address[32]; };

// Two links lead to the lab's other GPU.
int nvmlDeviceGetNvLinkRemotePciInfo_v2(gpu g, unsigned link, struct pci *peer)
{
	MAY_FAIL(NvLinkRemotePciInfo, CARD);
	*peer = (struct pci){ .domain = 3 - (g >> 8), .bus = g & 0xff };
	return link < 2 ? OK : NOT_SUPPORTED;
}

int nvmlSystemGetDriverVersion(char *out, unsigned size)
{
	FILE *file = fopen("/sys/module/nvidia/version", "r");

	return file && fgets(out, size, file) && !fclose(file) && strtok(out, "\n") ? OK : DRIVER_NOT_LOADED;
}
