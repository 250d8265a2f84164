import pytest
import torch


@pytest.fixture(autouse=True)
def threaded():
    """Kernels are tested on several threads, however few the rest of the suite is given."""
    usual = torch.get_num_threads()
    torch.set_num_threads(max(usual, 2))
    yield
    torch.set_num_threads(usual)
