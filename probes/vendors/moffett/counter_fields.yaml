# The fields that a DCSM exporter counters file may name. `unit` is the exporter's unit in our base units.
prefixes: [DCSM_FI_]

fields:
  DCSM_FI_DEV_SPU_TEMP: {reading: temperature}
  DCSM_FI_DEV_POWER_USAGE: {reading: power}

labelFields:
  DCSM_FI_DRIVER_VERSION: driver
  DCSM_FI_DEV_SERIAL: serial
