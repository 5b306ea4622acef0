"""The chart's tests that need no helm. The rest are in tests/lab/test_chart*.py."""

import runpy
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

PACKAGING = Path(__file__).parents[1] / "packaging"


@pytest.mark.parametrize(
    ("function", "file"),
    [("values_schema", "values.schema.json"), ("values", "values.yaml"), ("vendors", "files/vendors.yaml")],
)
def test_the_chart_knows_the_configuration_and_the_vendors(function, file):
    generated = runpy.run_path(PACKAGING / "generate.py")[function]()
    assert (PACKAGING / "chart" / file).read_text() == generated, "run `make manifests`"


def test_the_chart_installs_this_version():
    assert yaml.safe_load((PACKAGING / "chart/Chart.yaml").read_text())["appVersion"] == version("accelnode")


def test_every_value_is_listed():
    def keys(values, prefix=""):
        for key, value in values.items():
            section = (
                isinstance(value, dict) and value and key not in ("nodeSelector", "resources", "drivers")
            )
            yield from keys(value, f"{prefix}{key}.") if section else [prefix + key]

    manual = (PACKAGING.parent / "docs/helm.md").read_text()
    values = yaml.safe_load((PACKAGING / "chart/values.yaml").read_text())
    driver = yaml.safe_load((PACKAGING / "chart/values.schema.json").read_text())["definitions"]["driver"]
    assert [key for key in (*keys(values), *driver["properties"]) if f"`{key}`" not in manual] == []
