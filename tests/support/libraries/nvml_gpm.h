// The counters of the stand-in NVML that mean something only as a difference: GPM's, and NVLink's.
//
//   no-gpm                                  It is older than Hopper.
//   gpm-version=N                           The version of GPM's structures that it takes, if not 1.
//   GpmQueryDeviceSupport=STATUS, GpmSampleGet=STATUS, GpmMigSampleGet=STATUS, GpmMetricsGet=STATUS
//   gpm-fails=ID, gpm-nan=ID                That metric fails, or is not a number, while the call succeeds.
//   link-counters-reset                     NVLink's counters start again.
//   Field138=STATUS, Field139=STATUS        The counter of one direction fails.
#include <time.h>

enum { GRAPHICS = 1, ANY_TENSOR = 5, DRAM_BANDWIDTH = 10, PCIE_TX = 20, PCIE_RX, MOST_METRICS = 98 };

struct gpm_sample { gpu g; int instance; double at; }; // instance is -1 for the whole GPU
struct gpm_metric { unsigned id, status; double value; char *short_name, *long_name, *unit; };
struct gpm_query { unsigned version, count; struct gpm_sample *older, *newer; struct gpm_metric metrics[MOST_METRICS]; };

int gpm_samples_held; // for a test to find a leak

static double seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

// All links together send 3,000,000 KiB a second, and receive 1,000,000. The counters are past 32 bits.
static unsigned link_data(gpu g, struct field *field)
{
	double since = seconds() + (HAS("link-counters-reset") ? 0 : 1e6);

	field->type = 3;
	field->value.ull = HAS("no-links") ? 0 : since * (field->id == 138 ? 3e6 : 1e6) / (field->scope == -1U ? 1 : 18);
	return field->id == 138 ? HAS("Field138") : HAS("Field139");
}

int nvmlGpmQueryDeviceSupport(gpu g, unsigned *support)
{
	MAY_FAIL(GpmQueryDeviceSupport, CARD);
	support[1] = !HAS("no-gpm");
	return support[0] == (HAS("gpm-version") ?: 1) ? OK : VERSION_MISMATCH;
}

int nvmlGpmSampleAlloc(struct gpm_sample **sample) { *sample = calloc(1, sizeof **sample); gpm_samples_held++; return OK; }
int nvmlGpmSampleFree(struct gpm_sample *sample) { free(sample); gpm_samples_held--; return sample ? OK : INVALID_ARGUMENT; }

int nvmlGpmSampleGet(gpu g, struct gpm_sample *sample)
{
	MAY_FAIL(GpmSampleGet, CARD);
	if (HAS("no-gpm") || MIG)
		return NOT_SUPPORTED;
	*sample = (struct gpm_sample){ g, -1, seconds() };
	return OK;
}

int nvmlGpmMigSampleGet(gpu g, unsigned instance, struct gpm_sample *sample)
{
	gpu device;
	unsigned id;

	MAY_FAIL(GpmMigSampleGet, CARD);
	if (HAS("no-gpm") || !MIG)
		return NOT_SUPPORTED;
	if (HAS("mig-denied"))
		return NO_PERMISSION;
	for (unsigned slot = 0; slot < 7 && !SLOT(g); slot++)
		if (!nvmlDeviceGetMigDeviceHandleByIndex(g, slot, &device) && !nvmlDeviceGetGpuInstanceId(device, &id) && id == instance) {
			*sample = (struct gpm_sample){ g, instance, seconds() };
			return OK;
		}
	return INVALID_ARGUMENT;
}

// In percent, and for PCIe in MiB a second. An instance's figures are lower by its id.
int nvmlGpmMetricsGet(struct gpm_query *query)
{
	static const double values[MOST_METRICS] = { [GRAPHICS] = 85.5, [ANY_TENSOR] = 62, [DRAM_BANDWIDTH] = 40, [PCIE_TX] = 120, [PCIE_RX] = 2048.5 };
	struct gpm_sample *older = query->older, *newer = query->newer;

	if (!older || !newer || !query->count || query->count > MOST_METRICS)
		return INVALID_ARGUMENT;
	gpu g = newer->g;
	MAY_FAIL(GpmMetricsGet, CARD);
	if (query->version != (HAS("gpm-version") ?: 1))
		return VERSION_MISMATCH;
	if (!older->at || older->g != g || older->instance != newer->instance || newer->at - older->at <= 0.1)
		return INVALID_ARGUMENT;
	for (struct gpm_metric *each = query->metrics; each < query->metrics + query->count; each++) {
		int known = each->id < MOST_METRICS && values[each->id] && (newer->instance < 0 || each->id < PCIE_TX);

		each->status = !known ? NOT_SUPPORTED : each->id == HAS("gpm-fails") ? UNKNOWN : OK;
		each->value = each->status ? 0 : each->id == HAS("gpm-nan") ? __builtin_nan("") : values[each->id] - (newer->instance < 0 ? 0 : newer->instance);
	}
	return OK;
}
