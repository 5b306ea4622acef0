"""The labels of MOFFETT's DCSM exporter. Its names are in counter_fields.yaml."""

from functools import partial

from probes.vendors.exporter import Exporter, dcgm_style_labels

EXPORTER = Exporter(labels=partial(dcgm_style_labels, index_label="spu"))
