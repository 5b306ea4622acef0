// libdcmi's ABI. The file CHIPS has a line for each chip, which is read once, by dcmi_init:
//   card chip logic-id physical-id address device-id subsystem-id name memory-MiB
// With -DOLD it has only the first calls, which know no PCI domain. With -DV2 it is the Ascend 950's.
//
// Its words, besides those of trouble.h. CALL is a name without "dcmi_get_device_" and "_v2".
//   level=N, code=N, code2=N    Its health, and its active faults.
//   ecc=N                       Double-bit errors.
//   second                      These, and CALL=STATUS, hold only for the second chip of a card.
//   init=STATUS                 The library does not start.
#include "trouble.h"

enum { OK, INVALID = -8001, NOT_READY = -8012, UNSUPPORTED = -8255, DDR = 0, HBM = 2, HCCS = 3, SYS = 1, SIO = 6 };

struct place { unsigned vendor, subvendor, id, subsystem; int domain; unsigned bus, device, function; char spare[32]; };
struct old_place { unsigned id, vendor, subvendor, subsystem, device, bus, function; };
struct name { char type[32], name[32], version[32]; unsigned cores; };
struct die { unsigned words[5]; };
struct hbm { unsigned long long size; unsigned clock; unsigned long long used; int degrees; unsigned busy; };
struct ddr { unsigned long long size, available; unsigned clock; unsigned long huge[3]; unsigned share; char spare[60]; };
struct old_ddr { unsigned long long size; unsigned clock, share; };
struct ecc { int enabled; unsigned one, two, ever_one, ever_two, pages[4]; };

static struct chip { int card, chip, logic, physical, domain, bus, id, subsystem, memory; char name[32]; } chips[64];
static int count = -1;

static int start(void)
{
	FILE *file = fopen(CHIPS, "r");
	struct chip *c = chips;
	int status = in_trouble("init", NO_CARD);

	while (!status && fscanf(file, "%d %d %d %d %x:%x:00.0 %x %x %31s %d", &c->card, &c->chip, &c->logic, &c->physical,
				 &c->domain, &c->bus, &c->id, &c->subsystem, c->name, &c->memory) == 10)
		c++;
	fclose(file);
	count = status ? -1 : c - chips;
	return status;
}

#define EACH(c) for (struct chip *c = chips; c < chips + count; c++)
#define IS_310P ((c->id & 0xff00) == 0xd500)

static long has(const struct chip *c, const char *word)
{
	long at = c->domain << 8 | c->bus;
	return written("second", at) && !c->chip ? 0 : in_trouble(word, at);
}

static struct chip *find(int card, int chip)
{
	EACH(c) if (chip < 0 ? c->logic == card : c->card == card && c->chip == chip) return c;
	return NULL;
}

#define BEGIN(word, card, place) \
	struct chip *c = find(card, place); \
	int status = !c ? INVALID : has(c, #word) ?: has(c, "fail"); \
	if (status) return status

// A call about one chip: the word for it, its name, and its name in the second API.
#ifdef V2
#define CALL(word, name, name2, ...) int dcmiv2_get_device_##name2(int card, __VA_ARGS__) { BEGIN(word, card, -1);
#else
#define CALL(word, name, name2, ...) int dcmi_get_device_##name(int card, int chip, __VA_ARGS__) { BEGIN(word, card, chip);
#endif
#define SAME(name, ...) CALL(name, name, name, __VA_ARGS__)
#define GIVE(...) *out = (__typeof__(*out)){__VA_ARGS__}; return OK; }
#define ONLY_IF(supported) if (!(supported)) return UNSUPPORTED

static int codes(const struct chip *c, int *number, unsigned *list)
{
	*number = 0;
	if (has(c, "code")) list[(*number)++] = has(c, "code");
	if (has(c, "code2")) list[(*number)++] = has(c, "code2");
	return OK;
}

static int physical(unsigned logic, unsigned *out) { BEGIN(phyid, logic, -1); GIVE(c->physical)

#ifdef V2
int dcmi_init(void) { return UNSUPPORTED; }
int dcmiv2_init(void) { return start(); }
int dcmiv2_get_chip_phy_id_by_dev_id(unsigned logic, unsigned *out) { return physical(logic, out); }
int dcmiv2_get_device_list(int *list, int *number, int room) { *number = 0; EACH(c) list[(*number)++] = c->logic; return OK; }
#else
int dcmi_init(void) { return start(); }
int dcmi_get_device_phyid_from_logicid(unsigned logic, unsigned *out) { return physical(logic, out); }
int dcmi_get_device_logic_id(int *out, int card, int chip) { BEGIN(logic_id, card, chip); GIVE(c->logic)
int dcmi_get_device_num_in_card(int card, int *number) { *number = 0; EACH(c) *number += c->card == card; return *number ? OK : INVALID; }
int dcmi_mcu_get_power_info(int card, int *out) { BEGIN(mcu, card, 0); ONLY_IF(IS_310P); GIVE(428)

int dcmi_get_card_list(int *number, int *list, int room)
{
	*number = 0;
	EACH(c) if (!c->chip) list[(*number)++] = c->card;
	return count < 0 ? NOT_READY : OK;
}

CALL(errorcode_string, errorcode_string, , unsigned code, char *out, int room) snprintf(out, room, "words for %x", code); return OK; }
#endif

#ifdef OLD
SAME(pcie_info, struct old_place *out) GIVE(c->id, 0x19e5, 0x19e5, c->subsystem, 0, c->bus, 0)
SAME(errorcode, int *number, unsigned *list, int *width) *width = 4; return codes(c, number, list); }
SAME(die, struct die *out) GIVE({0xe0f4ee64, 0x140c979, c->physical, 4, 5})
int dcmi_get_memory_info(int card, int chip, struct old_ddr *out) { BEGIN(memory_info, card, chip); GIVE(c->memory, 1200, 25)
#else
CALL(pcie_info, pcie_info_v2, pcie_info, struct place *out) GIVE(0x19e5, 0x19e5, c->id, c->subsystem, c->domain, c->bus)
CALL(errorcode, errorcode_v2, error_code_list, int *number, unsigned *list, unsigned room) return room ? codes(c, number, list) : INVALID; }
CALL(die, die_v2, die_id, int kind, struct die *out) ONLY_IF(kind == 1); GIVE({0xe0f4ee64, 0x140c979, c->physical, 4, 5})
CALL(memory_info, memory_info_v3, none, struct ddr *out) ONLY_IF(IS_310P); GIVE(c->memory, c->memory - 1000)

// A board links eight chips, and a card its own two.
int dcmi_get_topo_info_by_device_id(int card, int chip, int other_card, int other_chip, int *out)
{
	BEGIN(topo, card, chip);
	struct chip *other = find(other_card, other_chip);
	ONLY_IF(!IS_310P);
	if (!other || has(other, "fail"))
		return INVALID;
	GIVE(card == other_card ? SIO : c->physical / 8 == other->physical / 8 ? HCCS : SYS)
#endif

SAME(health, unsigned *out) GIVE(has(c, "level"))
SAME(chip_info, struct name *out) *out = (struct name){"Ascend", "", "V1", 24}; strcpy(out->name, c->name); return OK; }
SAME(temperature, int *out) GIVE(47 + c->chip)
SAME(power_info, int *out) ONLY_IF(!IS_310P); GIVE(1013)
SAME(utilization_rate, int kind, unsigned *out) ONLY_IF(kind == 2); GIVE(c->chip ? 20 : 60)
SAME(frequency, int kind, unsigned *out) ONLY_IF(kind == 7); GIVE(1800)
SAME(hbm_info, struct hbm *out) ONLY_IF(!IS_310P); GIVE(c->memory, 1600, 3432, 41, 7)
SAME(ecc_info, int kind, struct ecc *out) ONLY_IF(kind == (IS_310P ? DDR : HBM)); GIVE(1, 3, has(c, "ecc"), 90, 9)
