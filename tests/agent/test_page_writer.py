"""The writer that reuses text gives what the Prometheus client gives, whatever changes between scrapes."""

from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from agent.metrics.text import PageWriter

ROWS = st.lists(
    st.tuples(st.text('a "\\\n\r\u2028é}', max_size=3), st.floats().map(lambda x: x + 0.0)), max_size=3
)
KINDS = st.sampled_from([GaugeMetricFamily, CounterMetricFamily])


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(KINDS, st.sampled_from(["One.", "Two\nlines."]), ROWS), min_size=2, max_size=4))
def test_every_scrape_is_as_the_library_writes_it(scrapes):
    writer = PageWriter()
    for kind, about, rows in scrapes:
        for shift in (0, 1):  # the same series again, with other values
            family = kind("reading", about, labels=["pod"])
            for pod, value in rows:
                family.add_metric([pod], value + shift)
            assert writer.write([family]) == generate_latest(SimpleNamespace(collect=[family].copy))
