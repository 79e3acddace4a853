import pytest

import relaxkit
from tests.generation import decoders


@pytest.fixture(scope="session")
def summing():
    """A compiled decoder with a table of 40 positions, and its reference."""
    proto = decoders.summing()
    return relaxkit.compile(proto), decoders.Reference(proto)
