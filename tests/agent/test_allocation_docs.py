"""The agent accepts the example configurations of the allocation, RDMA and HAMi pages."""

import re
from pathlib import Path

import pytest

from agent.configuration.schema import Config, check_against_profiles
from probes.document import Document
from tests.support.host import PROFILES


@pytest.mark.parametrize("page", ["allocation", "rdma", "hami"])
def test_every_example_is_valid_and_changes_something(page):
    text = (Path(__file__).parents[2] / f"docs/{page}.md").read_text()
    examples = re.findall(r"(?s)```yaml\n( *(?:vendors|rdma|allocation):.*?) *```", text)
    assert examples
    for example in examples:
        document = Document(page, example.encode())
        config = document.decode(Config)
        check_against_profiles(config, PROFILES, document)
        assert config != Config()
