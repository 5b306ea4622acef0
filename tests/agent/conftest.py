import pytest

from tests.support.faults import two_gpus


@pytest.fixture
def gpus(host):
    return two_gpus(host)
