# MOFFETT SPUs, in place of MOFFETT's operator. Uninstall it first: see docs/migrating.md.
# The moffett.ai/spu.deploy.* labels keep their meaning.
config:
  vendors:
    moffett:
      takeOver: true

# The DCSM exporter's port and names.
metrics:
  port: 7788
  service:
    enabled: true
counters:
  inline: |
    DCSM_FI_DEV_SPU_TEMP,    gauge, Chip temperature (C).
    DCSM_FI_DEV_POWER_USAGE, gauge, Power draw (W).
    DCSM_FI_DEV_SERIAL,      label, The board's serial number.
    DCSM_FI_DRIVER_VERSION,  label, The driver's version.

# For nodes without SOLA. MOFFETT does not publish its driver image's layout, so these paths are
# placeholders: take the real ones from the driver DaemonSet that came with your image.
drivers:
  moffett:
    image: registry.example.com/moffett/driver:3.13.0
    root: /run/moffett/driver
    hostPaths:
      - {path: /run/moffett, type: DirectoryOrCreate, mountPropagation: Bidirectional}
