// A stand-in for Habana's libhlml, with cards on the buses 19, 1a and 43.
//
// Its words, beside those of trouble.h, where CALL is a name without "hlml_device_get_":
//   init=STATUS   hlml_init fails.
//   late          hlml_init does not list the card, as when the driver is still starting it.
//   pending, throttle=BITS, ecc=COUNT
#include "trouble.h"

enum { SUCCESS, UNINITIALIZED, INVALID_ARGUMENT, NOT_SUPPORTED, ALREADY_INITIALIZED = 5, NOT_FOUND, INSUFFICIENT_SIZE };

static struct card { long bus; unsigned minor; int listed; } cards[] = {{0x19, 0}, {0x1a, 1}, {0x43, 2}};
static int initialized;

#define ENTER(name) \
	if (!initialized) return UNINITIALIZED; \
	if (card < cards || card >= cards + 3) return INVALID_ARGUMENT; \
	MAY_FAIL(name, card->bus)

int hlml_init(void)
{
	int status = in_trouble("init", NO_CARD);

	if (status || initialized)
		return status ?: ALREADY_INITIALIZED;
	for (int i = 0; i < 3; i++)
		cards[i].listed = !written("late", cards[i].bus);
	initialized = 1;
	return SUCCESS;
}

int hlml_shutdown(void)
{
	int status = initialized ? SUCCESS : UNINITIALIZED;

	initialized = 0;
	return status;
}

int hlml_device_get_handle_by_pci_bus_id(const char *address, struct card **card)
{
	unsigned domain, bus, device, function;

	if (!initialized)
		return UNINITIALIZED;
	if (sscanf(address, "%x:%x:%x.%x", &domain, &bus, &device, &function) != 4)
		return INVALID_ARGUMENT;
	for (int i = 0; i < 3; i++)
		if (cards[i].listed && cards[i].bus == (domain << 8 | bus)) {
			*card = &cards[i];
			return SUCCESS;
		}
	return NOT_FOUND;
}

#define GET(name, type, value) \
	int hlml_device_get_##name(struct card *card, type *result) { ENTER(name); *result = value; return SUCCESS; }

GET(minor_number, unsigned, card->minor)
GET(power_usage, unsigned, 92500)
GET(utilization_rates, unsigned, 37)
GET(pcie_replay_counter, unsigned, 4)
GET(replaced_rows_pending_status, int, in_trouble("pending", card->bus))
GET(current_clocks_throttle_reasons, uint64_t, in_trouble("throttle", card->bus))

#define GET_TEXT(name, format) \
	int hlml_device_get_##name(struct card *card, char *text, unsigned length) \
	{ ENTER(name); return snprintf(text, length, format, card->minor) < length ? SUCCESS : INSUFFICIENT_SIZE; }

GET_TEXT(serial, "AN0000000%u")
GET_TEXT(uuid, "01P0-HL2080A0-15-TEST00-00-00-0%u")

int hlml_device_get_temperature(struct card *card, int sensor, unsigned *degrees)
{
	ENTER(temperature);
	*degrees = sensor ? 31 : 44;
	return sensor > 1 ? NOT_SUPPORTED : SUCCESS;
}

int hlml_device_get_clock_info(struct card *card, int clock, unsigned *megahertz)
{
	ENTER(clock_info);
	*megahertz = 1650;
	return clock ? NOT_SUPPORTED : SUCCESS;
}

int hlml_device_get_memory_info(struct card *card, struct { uint64_t free, total, used; } *memory)
{
	ENTER(memory_info);
	memory->total = 96ULL << 30;
	memory->used = 768 << 20;
	memory->free = memory->total - memory->used;
	return SUCCESS;
}

int hlml_device_get_total_ecc_errors(struct card *card, int uncorrected, int aggregate, uint64_t *count)
{
	ENTER(total_ecc_errors);
	*count = aggregate ? 99 : in_trouble("ecc", card->bus);
	return uncorrected ? SUCCESS : NOT_SUPPORTED;
}

int hlml_device_get_replaced_rows(struct card *card, int double_bit, unsigned *count, void *rows)
{
	ENTER(replaced_rows);
	if (rows && *count < 2)
		return INSUFFICIENT_SIZE;
	*count = double_bit ? 1 : 2;
	return SUCCESS;
}
