import pytest
import torch

from muonbench.data.npz import read_npz
from muonbench.training.plan import make_plan
from muonbench.training.run import resolve_recipe
from tests.toys import TINY, TINY_FLAGS


@pytest.fixture
def words(toy_data):
    return ["train", "--dataset", toy_data, *TINY_FLAGS, "--epochs", "1"]


@pytest.fixture
def plan(toy_data):
    return lambda **options: make_plan(resolve_recipe(None, TINY | {"dataset": toy_data} | options))


@pytest.fixture
def images(toy_data):
    images = read_npz(toy_data, "test").images
    return images.take(torch.arange(48)), images.labels
