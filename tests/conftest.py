import pytest
import torch
from hypothesis import settings

import dawa_core as dawa
from dawa_core.data.gallery import load_gallery

settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(autouse=True, scope="session")
def _on_one_cpu_core():
    """The models here are so small that more threads only wait for each other."""
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DAWA_DEVICE", "cpu")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


@pytest.fixture(scope="session")
def flagship():
    return dawa.load_defense("cifar10/pgd-at+ducat")


@pytest.fixture(scope="session")
def undefended():
    return dawa.load_defense("cifar10/undefended")


@pytest.fixture(scope="session")
def gallery():
    data = load_gallery("cifar10")
    return data.images(), data.labels
