import pytest

from tests.laws.world import World


@pytest.fixture(scope="session")
def _world(tmp_path_factory):
    return World(tmp_path_factory.mktemp("world"))


@pytest.fixture
def world(_world, brief, registries):
    return _world
