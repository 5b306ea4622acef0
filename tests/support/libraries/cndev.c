// libcndev's ABI, for two cards at bus 5 of domains 1 and 2. The sizes are those of the vendor's header.
#include "trouble.h"

enum { OK, BAD_VERSION = 3, BAD_HANDLE = 6, FIRST_HANDLE = 40 };

struct count { int32_t version; uint32_t number; };
struct pcie { uint32_t subsystem, id; uint16_t vendor, subvendor; uint32_t domain, bus, device, function; uint16_t module, slot; uint32_t spare[8]; };
struct uuid { int32_t version; char text[37]; uint64_t ncs; };
struct serial { int32_t version; uint64_t card, board; };
struct versions { int32_t version; uint32_t mcu[3], driver[3]; };
struct temperature { int32_t version, board, cluster[20], die[8], chip, inlet, outlet, memory, video, cpu, isp; };
struct power { int32_t usage, cap, machine, tdp, most, spare[16]; };
struct memory { int64_t total, used, reserved, virtual_total, virtual_used; uint64_t global, spare[16]; };
struct busy { int32_t version, average, cores[80]; };
struct health { int32_t version, health, device, driver; };
struct ecc { int32_t version; uint64_t one, multiple_one, multiple, multiple_multiple, corrected, uncorrected, total, forbidden; };
struct link { uint32_t mac, serdes, presence, progress, spare[7]; };

#define SIZE(name, bytes) _Static_assert(sizeof(struct name) == bytes, #name)
SIZE(pcie, 64); SIZE(uuid, 56); SIZE(serial, 24); SIZE(versions, 28); SIZE(temperature, 148); SIZE(power, 84);
SIZE(memory, 176); SIZE(busy, 328); SIZE(health, 16); SIZE(ecc, 72); SIZE(link, 44);

#define PLAIN(name, type, ...) \
	int cndevGet##name(struct type *out, int32_t card) { *out = (struct type){ __VA_ARGS__ }; return card < FIRST_HANDLE ? BAD_HANDLE : OK; }
#define VERSIONED(name, type, ...) \
	int cndevGet##name(struct type *out, int32_t card) { if (out->version != 6) return BAD_VERSION; *out = (struct type){ 6, __VA_ARGS__ }; return OK; }

int cndevInit(int flags) { return OK; }
int cndevGetDeviceHandleByIndex(int32_t index, int32_t *card) { *card = FIRST_HANDLE + index; return OK; }
int cndevGetMLULinkPortNumber(int32_t card) { return 4; }
int cndevGetMLULinkStatusV2(struct link *out, int32_t card, int port) { out->mac = port; return OK; }

VERSIONED(DeviceCount, count, 2)
PLAIN(PCIeInfoV2, pcie, .domain = card - FIRST_HANDLE + 1, .bus = 5)
VERSIONED(CardSN, serial, .card = 0x5a2307000000 + card)
VERSIONED(VersionInfo, versions, .mcu = { 1, 3, 1 })
VERSIONED(TemperatureInfo, temperature, .board = 38, .chip = 52, .memory = -100)
PLAIN(DevicePowerInfo, power, 210, 550)
PLAIN(MemoryUsageV2, memory, 81920, 20480)
VERSIONED(DeviceUtilizationInfo, busy, .average = 64)
VERSIONED(ECCInfo, ecc, .corrected = 3, .uncorrected = 1)
VERSIONED(CardHealthState, health, !in_trouble("unhealthy"), 1, 4)

int cndevGetUUID(struct uuid *out, int32_t card)
{
	snprintf(out->text, sizeof(out->text), "10001012-1916-0000-0000-0000000000%02d", card % 100);
	return out->version == 6 ? OK : BAD_VERSION;
}

struct remote { int32_t version; char before[44], uuid[37], after[291]; };
SIZE(remote, 376);

int cndevGetMLULinkRemoteInfo(struct remote *out, int32_t card, int port)
{
	snprintf(out->uuid, sizeof(out->uuid), "10001012-1916-0000-0000-0000000000%02d", (card ^ 1) % 100);
	return out->version == 6 ? OK : BAD_VERSION;
}
