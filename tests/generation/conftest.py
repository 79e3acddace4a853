import pytest

import relaxkit
from relaxkit.generation import batch
from tests.generation import decoders


@pytest.fixture(scope="session")
def summing():
    """A compiled decoder with a table of 40 positions, and its reference."""
    proto = decoders.summing()
    return relaxkit.compile(proto), decoders.Reference(proto)


@pytest.fixture
def steps(monkeypatch):
    """The lengths of the sequences in each step of a batch."""
    seen, step = [], batch.Batch.step
    monkeypatch.setattr(
        batch.Batch, "step", lambda self, ids: seen.append(self.lengths[:]) or step(self, ids)
    )
    return seen
