import pytest
from text_probe import running_probe


@pytest.fixture(scope="session")
def probe():
    with running_probe() as running:
        yield running
