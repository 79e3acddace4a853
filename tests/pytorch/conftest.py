import pytest
import torch


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.manual_seed(0)
    torch.compiler.reset()
    torch.set_num_threads(1)  # Later tests fork, which OpenMP's threads do not survive.
