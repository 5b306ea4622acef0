// MIG in the stand-in NVML, with an H100's profiles and placements, and with the real one's refusals.
//
//   mig, mig-unsure, mig-denied   A fixed 3g.40gb and 1g.10gb+me; with a slot that fails; with no right to the whole GPU.
//   no-mig                        The GPU has no MIG.
//   mig-needs-reset               A new mode is only pending, as for an A100 in a virtual machine.
//   mig-busy                      A process uses the GPU and all its instances.
//   mig-room=N, mig-stall=N       Once the GPU has N instances, making another fails; or waits for the word to go.
//
// Otherwise a GPU's layout is in the file TROUBLE.mig-<card in hex>, which tests/support/mig.py reads and writes:
//   mode NOW PENDING
//   gi ID PROFILE START           PROFILE is NVML's constant: 0 is 1g, 1 2g, 2 3g, 3 4g, 4 7g, 7 1g+me, 9 1g.20gb.
//   ci GI ID PROFILE              Numbered alike. Each is a MIG device, whose slot is its place in the file.
//
// A MIG device's handle is its GPU's with its slot above it. That of an instance has its ids there.
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

enum { RESET_REQUIRED = 16, IN_USE = 19, INSUFFICIENT_RESOURCES = 23 };

#define LAB_DRIVER "/proc/driver/nvidia/lab-mig"
#define SLOT(g) ((unsigned)(g >> 32 & 0xff))
#define GI(g) ((unsigned)(g >> 40 & 0xff) - 1)
#define CI(g) ((unsigned)(g >> 48 & 0xff) - 1)
#define GI_HANDLE(id) (CARD | (gpu)(id + 1) << 40)
#define CI_HANDLE(gi, id) (GI_HANDLE(gi) | (gpu)(id + 1) << 48)
#define FIXED (HAS("mig") || HAS("mig-unsure") || HAS("mig-denied"))
#define MIG (layout_of(g).now)
#define EACH(each, list, count) for (typeof(&*list) each = list; each < list + count; each++)

struct gi_info { unsigned id, p2p, slices, most, multiprocessors, copy, decoders, encoders, jpeg, ofa; uint64_t mebibytes; };
struct ci_info { unsigned id, slices, most, multiprocessors, copy, decoders, encoders, jpeg, ofa; };
struct placement { unsigned start, size; };

static const struct profile { const char *name; struct gi_info info; unsigned size, starts; } PROFILES[] = {
	[0] = { "1g.10gb", { 19, 0, 1, 7, 16, 1, 1, 0, 1, 0, 9984 }, 1, 0x7f },
	[1] = { "2g.20gb", { 14, 0, 2, 3, 32, 2, 2, 0, 2, 0, 20096 }, 2, 0x15 },
	[2] = { "3g.40gb", { 9, 0, 3, 2, 60, 3, 3, 0, 3, 0, 40448 }, 4, 0x11 },
	[3] = { "4g.40gb", { 5, 0, 4, 1, 64, 4, 4, 0, 4, 0, 40448 }, 4, 0x01 },
	[4] = { "7g.80gb", { 0, 0, 7, 1, 132, 8, 7, 0, 7, 1, 81152 }, 8, 0x01 },
	[7] = { "1g.10gb+me", { 20, 0, 1, 1, 16, 1, 1, 0, 1, 1, 9984 }, 1, 0x7f },
	[9] = { "1g.20gb", { 15, 0, 1, 4, 26, 1, 1, 0, 1, 0, 20096 }, 2, 0x55 },
};
static const unsigned CI_SLICES[] = { 1, 2, 3, 4, 7, 8, 6, 1 };

struct layout {
	unsigned now, pending, gis, cis;
	struct gi { unsigned id, profile, start; } gi[8];
	struct ci { unsigned gi, id, profile, slot; } ci[8];
};

static int minor_of(gpu g)
{
	char line[PATH_MAX];
	int minor = -1;

	snprintf(line, sizeof line, "/proc/driver/nvidia/gpus/%04lx:%02lx:00.0/information", CARD >> 8, CARD & 0xff);
	FILE *file = fopen(line, "r");
	while (file && fgets(line, sizeof line, file))
		sscanf(line, "Device Minor: %d", &minor);
	if (file)
		fclose(file);
	return minor;
}

static struct layout layout_of(gpu g)
{
	struct layout l = {};
	char line[PATH_MAX];

	if (FIXED)
		return (struct layout){ 1, 1, 2, 2, { { 1, 2, 0 }, { 3, 7, 4 } }, { { 1, 0, 2, 1 }, { 3, 0, 0, 3 } } };
	snprintf(line, sizeof line, "%s.mig-%lx", TROUBLE, CARD);
	FILE *file = fopen(line, "r");
	while (file && fgets(line, sizeof line, file)) {
		struct gi *gi = &l.gi[l.gis];
		struct ci *ci = &l.ci[l.cis];

		sscanf(line, "mode %u %u", &l.now, &l.pending);
		l.gis += sscanf(line, "gi %u %u %u", &gi->id, &gi->profile, &gi->start) == 3;
		if (sscanf(line, "ci %u %u %u", &ci->gi, &ci->id, &ci->profile) == 3)
			ci->slot = ++l.cis;
	}
	if (file)
		fclose(file);
	if (!l.gis || access(LAB_DRIVER, F_OK))
		return l;
	// Unloading the driver has made an H100 whole again.
	sprintf(line, "/proc/driver/nvidia/capabilities/gpu%d/mig/gi%u", minor_of(g), l.gi[0].id);
	return access(line, F_OK) ? (struct layout){} : l;
}

static int save(gpu g, struct layout *l)
{
	char path[PATH_MAX], draft[PATH_MAX];

	snprintf(path, sizeof path, "%s.mig-%lx", TROUBLE, CARD);
	snprintf(draft, sizeof draft, "%s.draft", path);
	FILE *file = fopen(draft, "w");
	if (!file)
		return NO_PERMISSION;
	fprintf(file, "mode %u %u\n", l->now, l->pending);
	EACH(gi, l->gi, l->gis)
		fprintf(file, "gi %u %u %u\n", gi->id, gi->profile, gi->start);
	EACH(ci, l->ci, l->cis)
		fprintf(file, "ci %u %u %u\n", ci->gi, ci->id, ci->profile);
	fclose(file);
	return rename(draft, path) ? UNKNOWN : OK;
}

static struct gi *find_gi(struct layout *l, unsigned id)
{
	EACH(gi, l->gi, l->gis)
		if (gi->id == id)
			return gi;
	return NULL;
}

// By a MIG device's handle, or by a compute instance's.
static struct ci *find_ci(struct layout *l, gpu g)
{
	EACH(ci, l->ci, l->cis)
		if (SLOT(g) ? ci->slot == SLOT(g) : ci->gi == GI(g) && ci->id == CI(g))
			return ci;
	return NULL;
}

static const struct profile *find_profile(unsigned id)
{
	EACH(each, PROFILES, sizeof PROFILES / sizeof *PROFILES)
		if (each->name && each->info.id == id)
			return each;
	return NULL;
}

// Each declares `l`, and `gi` and `profile`; the second also `ci`.
#define WITH_GI(id) \
	struct layout l = layout_of(g); \
	struct gi *gi = find_gi(&l, id); \
	if (!gi) \
		return NOT_FOUND; \
	const struct profile *profile = &PROFILES[gi->profile]
#define WITH_CI \
	struct layout found = layout_of(g); \
	if (!find_ci(&found, g)) \
		return SLOT(g) || CI(g) != -1u ? NOT_FOUND : NOT_SUPPORTED; \
	WITH_GI(find_ci(&found, g)->gi); \
	struct ci *ci = find_ci(&l, g)

// ---- The kernel's side

// The driver lists each instance in procfs. The lab's is told to, and keeps one that is open. A made-up host has plain files.
static int tell_kernel(gpu g, char sign, unsigned gi, int ci)
{
	char path[PATH_MAX];
	int minor = minor_of(g), control = open(LAB_DRIVER, O_WRONLY), length;

	if (control >= 0) {
		int status = dprintf(control, "%c %d %u %d", sign, minor, gi, ci) < 0 && errno == EBUSY ? IN_USE : OK;
		close(control);
		return status;
	}
	if (minor < 0)
		return OK;
	length = sprintf(path, "/proc/driver/nvidia/capabilities/gpu%d/mig/gi%u/", minor, gi);
	length += ci < 0 ? 0 : sprintf(path + length, "ci%d/", ci);
	for (char *slash = path; sign == '+' && (slash = strchr(slash + 1, '/')); *slash = '/') {
		*slash = 0;
		mkdir(path, 0755);
	}
	strcpy(path + length, "access");
	FILE *file = sign == '+' ? fopen(path, "w") : NULL;
	if (file) {
		fprintf(file, "DeviceFileMinor: %d\nDeviceFileMode: 292\n", 3 + minor * 135 + gi * 9 + ci + 1);
		fclose(file);
	} else if (!unlink(path)) {
		path[length] = 0;
		rmdir(path);
	}
	return OK;
}

// Every process that has the library is a client of every GPU, and keeps the others from changing a mode.
static int clients = -1;
__attribute__((constructor)) static void become_client(void)
{
	flock(clients = open(TROUBLE ".clients", O_RDONLY | O_CREAT | O_CLOEXEC, 0644), LOCK_SH);
}

static int has_other_clients(void)
{
	int others = clients >= 0 && flock(clients, LOCK_EX | LOCK_NB);

	flock(clients, LOCK_SH);
	return others;
}

// ---- The mode

int nvmlDeviceGetMigMode(gpu g, unsigned *now, unsigned *next)
{
	MAY_FAIL(MigMode, CARD);
	struct layout l = layout_of(g);
	*now = l.now;
	*next = l.pending;
	return HAS("no-mig") ? NOT_SUPPORTED : OK;
}

int nvmlDeviceSetMigMode(gpu g, unsigned mode, int *activation)
{
	MAY_FAIL(SetMigMode, CARD);
	struct layout l = layout_of(g);
	if (HAS("no-mig") || mode > 1)
		return mode > 1 ? INVALID_ARGUMENT : NOT_SUPPORTED;
	if (!mode && l.gis)
		return IN_USE;
	*activation = mode == l.now ? OK : HAS("mig-needs-reset") ? RESET_REQUIRED : HAS("mig-busy") || has_other_clients() ? IN_USE : OK;
	l.pending = mode;
	l.now = *activation ? l.now : mode;
	return save(g, &l);
}

// ---- GPU instances

int nvmlDeviceGetGpuInstanceProfileInfo(gpu g, unsigned number, struct gi_info *out)
{
	MAY_FAIL(GpuInstanceProfileInfo, CARD);
	if (number > 17)
		return INVALID_ARGUMENT;
	if (HAS("no-mig") || number > 9 || !PROFILES[number].name || (DRIVER <= 535 && !MIG))
		return NOT_SUPPORTED;
	*out = PROFILES[number].info;
	return OK;
}

// Version 2 has the fields of the first after its own, and then a name.
int nvmlDeviceGetGpuInstanceProfileInfoV(gpu g, unsigned number, unsigned *out)
{
	struct gi_info info;
	int status = *out == 0x02000098 ? nvmlDeviceGetGpuInstanceProfileInfo(g, number, &info) : VERSION_MISMATCH;

	if (!status) {
		memcpy(out + 1, &info, 40);
		memcpy(out + 12, &info.mebibytes, 8);
		sprintf((char *)(out + 14), "MIG %s", PROFILES[number].name);
	}
	return status;
}

int nvmlDeviceGetGpuInstancePossiblePlacements_v2(gpu g, unsigned id, struct placement *out, unsigned *count)
{
	const struct profile *profile = find_profile(id);

	if (!profile || HAS("no-mig"))
		return NOT_SUPPORTED;
	for (unsigned start = *count = 0; start < 8; start++)
		if (profile->starts >> start & 1 && ++*count && out)
			*out++ = (struct placement){ start, profile->size };
	return OK;
}

int nvmlDeviceCreateGpuInstanceWithPlacement(gpu g, unsigned id, const struct placement *at, gpu *handle)
{
	MAY_FAIL(CreateGpuInstance, CARD);
	struct layout l = layout_of(g);
	const struct profile *profile = find_profile(id);
	unsigned alike = 0;

	while (HAS("mig-stall") && l.gis >= HAS("mig-stall"))
		usleep(20000);
	if (!l.now)
		return NOT_SUPPORTED;
	if (!profile || at->size != profile->size || at->start > 7 || !(profile->starts >> at->start & 1))
		return INVALID_ARGUMENT;
	EACH(gi, l.gi, l.gis) {
		alike += &PROFILES[gi->profile] == profile;
		if (gi->start < at->start + at->size && at->start < gi->start + PROFILES[gi->profile].size)
			return INSUFFICIENT_RESOURCES;
	}
	if (alike == profile->info.most || (HAS("mig-room") && l.gis >= HAS("mig-room")))
		return INSUFFICIENT_RESOURCES;
	unsigned number = (8 + at->start) / at->size - 1; // so an id comes back, for another instance
	l.gi[l.gis++] = (struct gi){ number, profile - PROFILES, at->start };
	*handle = GI_HANDLE(number);
	return tell_kernel(g, '+', number, -1) ?: save(g, &l);
}

int nvmlDeviceGetGpuInstances(gpu g, unsigned id, gpu *out, unsigned *count)
{
	MAY_FAIL(GpuInstances, CARD);
	struct layout l = layout_of(g);
	*count = 0;
	EACH(gi, l.gi, l.gis)
		if (PROFILES[gi->profile].info.id == id)
			out[(*count)++] = GI_HANDLE(gi->id);
	return !l.now ? NOT_SUPPORTED : find_profile(id) ? OK : INVALID_ARGUMENT;
}

int nvmlDeviceGetGpuInstanceById(gpu g, unsigned id, gpu *handle)
{
	WITH_GI(id);
	*handle = GI_HANDLE(id);
	return OK;
}

struct gi_details { gpu device; unsigned id, profile; struct placement at; };

int nvmlGpuInstanceGetInfo(gpu g, struct gi_details *out)
{
	WITH_GI(GI(g));
	*out = (struct gi_details){ CARD, gi->id, profile->info.id, { gi->start, profile->size } };
	return OK;
}

int nvmlGpuInstanceDestroy(gpu g)
{
	WITH_GI(GI(g));
	EACH(ci, l.ci, l.cis)
		if (ci->gi == gi->id)
			return IN_USE;
	*gi = l.gi[--l.gis];
	return HAS("mig-busy") ? IN_USE : tell_kernel(g, '-', GI(g), -1) ?: save(g, &l);
}

// ---- Compute instances

int nvmlGpuInstanceGetComputeInstanceProfileInfo(gpu g, unsigned number, unsigned engines, struct ci_info *out)
{
	WITH_GI(GI(g));
	const struct gi_info *all = &profile->info;
	if (number > 7 || engines)
		return INVALID_ARGUMENT;
	unsigned slices = CI_SLICES[number];
	// Only the last profile has all the multiprocessors of a 1g.20gb.
	int whole = gi->profile == 9 ? number == 7 : slices == all->slices;
	if ((number == 7 && !whole) || (slices != all->slices && slices * 2 > all->slices + 1))
		return NOT_SUPPORTED;
	*out = (struct ci_info){ number, slices, all->slices / slices, whole ? all->multiprocessors : 16 * slices,
				 all->copy, all->decoders, all->encoders, all->jpeg, all->ofa };
	return OK;
}

int nvmlGpuInstanceGetComputeInstanceProfileInfoV(gpu g, unsigned number, unsigned engines, unsigned *out)
{
	return *out == 0x02000088 ? nvmlGpuInstanceGetComputeInstanceProfileInfo(g, number, engines, (void *)(out + 1)) : VERSION_MISMATCH;
}

int nvmlGpuInstanceCreateComputeInstance(gpu g, unsigned number, gpu *handle)
{
	MAY_FAIL(CreateComputeInstance, CARD);
	WITH_GI(GI(g));
	struct ci_info info;
	unsigned used = 0, id = 0;

	if (nvmlGpuInstanceGetComputeInstanceProfileInfo(g, number, 0, &info))
		return NOT_SUPPORTED;
	EACH(ci, l.ci, l.cis)
		if (ci->gi == gi->id) {
			used += CI_SLICES[ci->profile];
			id = ci->id < id ? id : ci->id + 1;
		}
	if (used + info.slices > profile->info.slices)
		return INSUFFICIENT_RESOURCES;
	l.ci[l.cis++] = (struct ci){ gi->id, id, number };
	*handle = CI_HANDLE(gi->id, id);
	return tell_kernel(g, '+', gi->id, id) ?: save(g, &l);
}

int nvmlGpuInstanceGetComputeInstances(gpu g, unsigned number, gpu *out, unsigned *count)
{
	WITH_GI(GI(g));
	*count = 0;
	EACH(ci, l.ci, l.cis)
		if (ci->gi == gi->id && ci->profile == number)
			out[(*count)++] = CI_HANDLE(gi->id, ci->id);
	return OK;
}

int nvmlGpuInstanceGetComputeInstanceById(gpu g, unsigned id, gpu *handle)
{
	struct layout l = layout_of(g);

	return find_ci(&l, *handle = CI_HANDLE(GI(g), id)) ? OK : NOT_FOUND;
}

struct ci_details { gpu device, gi; unsigned id, profile; struct placement at; };

int nvmlComputeInstanceGetInfo_v2(gpu g, struct ci_details *out)
{
	WITH_CI;
	*out = (struct ci_details){ CARD, GI_HANDLE(gi->id), ci->id, ci->profile, { ci->id, CI_SLICES[ci->profile] } };
	return OK;
}

int nvmlComputeInstanceDestroy(gpu g)
{
	WITH_CI;
	memmove(ci, ci + 1, (l.ci + --l.cis - ci) * sizeof *ci);
	return HAS("mig-busy") ? IN_USE : tell_kernel(g, '-', GI(g), CI(g)) ?: save(g, &l);
}

// ---- MIG devices

ANSWER(MaxMigDeviceCount, unsigned, HAS("no-mig") ? 0 : 7)

int nvmlDeviceGetMigDeviceHandleByIndex(gpu g, unsigned index, gpu *handle)
{
	struct layout l = layout_of(g);

	*handle = g | (gpu)(index + 1) << 32;
	return index == 2 && HAS("mig-unsure") ? UNKNOWN : find_ci(&l, *handle) ? OK : NOT_FOUND;
}

int nvmlDeviceIsMigDeviceHandle(gpu g, unsigned *is) { *is = SLOT(g) != 0; return OK; }
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(gpu g, gpu *parent) { *parent = CARD; return SLOT(g) ? OK : INVALID_ARGUMENT; }
int nvmlDeviceGetGpuInstanceId(gpu g, unsigned *id) { MAY_FAIL(GpuInstanceId, CARD); WITH_CI; *id = gi->id; return OK; }
int nvmlDeviceGetComputeInstanceId(gpu g, unsigned *id) { MAY_FAIL(ComputeInstanceId, CARD); WITH_CI; *id = ci->id; return OK; }

struct attributes { unsigned multiprocessors, copy, decoders, encoders, jpeg, ofa, gi_slices, ci_slices; uint64_t mebibytes; };

int nvmlDeviceGetAttributes_v2(gpu g, struct attributes *out)
{
	MAY_FAIL(Attributes, CARD);
	WITH_CI;
	struct ci_info own;

	nvmlGpuInstanceGetComputeInstanceProfileInfo(GI_HANDLE(gi->id), ci->profile, 0, &own);
	*out = (struct attributes){ own.multiprocessors, own.copy, own.decoders, own.encoders, own.jpeg, own.ofa,
				    profile->info.slices, own.slices, profile->info.mebibytes };
	return OK;
}

// 0 for a whole GPU.
static uint64_t instance_mebibytes(gpu g)
{
	struct attributes own;

	return SLOT(g) && !nvmlDeviceGetAttributes_v2(g, &own) ? own.mebibytes : 0;
}

int nvmlDeviceGetName(gpu g, char *out, unsigned size)
{
	MAY_FAIL(Name, CARD);
	int length = snprintf(out, size, "NVIDIA H100 80GB HBM3");
	if (!SLOT(g))
		return OK;
	WITH_CI;
	unsigned slices = CI_SLICES[ci->profile];
	length += sprintf(out + length, slices == profile->info.slices ? " MIG " : " MIG %uc.", slices);
	strcpy(out + length, profile->name);
	return OK;
}

// As with the real one, a UUID follows from the GPU and the place, so another profile can get it too.
int nvmlDeviceGetUUID(gpu g, char *out, unsigned size)
{
	MAY_FAIL(UUID, CARD);
	snprintf(out, size, "GPU-1ab00000-0000-4000-8000-000000%06lx", CARD);
	if (!SLOT(g))
		return OK;
	WITH_CI;
	snprintf(out, size, "MIG-1ab00000-%02x%02x-4000-8000-000000%06lx", ci->id, gi->id, CARD);
	return OK;
}
