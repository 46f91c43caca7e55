import os
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["XDG_STATE_HOME"] = (_state := TemporaryDirectory()).name  # Where absolute paths are remembered.

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import muonbench
from muonbench import plugins
from muonbench.cli import main
from tests.toys import TINY, blobs

torch.set_num_threads(1)
with suppress(ImportError):  # The GPU tests need no hypothesis, and a GPU machine may lack it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
    settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not (torch.cuda.is_available() or torch.mps.is_available()):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def _own_folder(request, tmp_path, monkeypatch):
    """Default paths land in the test's folder, and only GPU tests see a GPU."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("GITHUB_STEP_SUMMARY", raising=False)
    if "gpu" not in request.keywords:
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@pytest.fixture(scope="session")
def shared() -> Path:
    from benchmarks.measure import TEST_DATA

    if not (TEST_DATA / "models" / "autoattack.json").is_file():
        pytest.skip("MUONBENCH_TEST_DATA does not point at the test data")
    return TEST_DATA


@pytest.fixture
def cli():
    """Runs a command in this process. It must exit with `code`, and never through an exception."""

    def run(*words, code=0):
        result = CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)
        assert result.exit_code == code, result.output
        assert "Traceback" not in result.output
        return result

    return run


@pytest.fixture
def refused(cli):
    def run(cause, *words):
        message = cli(*words, code=2).stderr
        assert cause in message and f"\n{message}".count("\nError:") == 1, message

    return run


@pytest.fixture(scope="session")
def toy_data(tmp_path_factory) -> Path:
    path = tmp_path_factory.mktemp("data") / "blobs.npz"
    (x_train, y_train), (x_test, y_test) = blobs(288, 0), blobs(48, 1)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test)
    return path


@pytest.fixture(scope="session")
def train(toy_data):
    """Trains a toy model, in 16 steps unless told otherwise."""
    return lambda out, **options: muonbench.train(out=out, **TINY | {"dataset": toy_data, "device": "cpu"} | options)


@pytest.fixture(scope="session")
def toy_run(train, tmp_path_factory):
    """Not to be changed by a test."""
    return train(tmp_path_factory.mktemp("runs") / "toy", epochs=8)


@pytest.fixture
def registries(monkeypatch):
    """Forgets what the test registers."""
    for registry in (
        plugins.OPTIMIZERS,
        plugins.OBJECTIVES,
        plugins.ARCHITECTURES,
        plugins.ATTACKS,
        plugins.CERTIFIERS,
        plugins.NORMS,
        plugins.THREATS,
    ):
        registry.names()
        monkeypatch.setattr(registry, "_entries", dict(registry._entries))


@pytest.fixture
def brief(monkeypatch):
    """Cuts the long searches short, for tests of what surrounds them."""
    import pyautoattack

    from muonbench.attacks import square
    from muonbench.attacks.sparse.sparse_rs import SparseRS

    construct, search = pyautoattack.AutoAttack.__init__, square.random_search

    def shortened(self, *args, **kwargs):
        construct(self, *args, **kwargs)
        self.apgd.n_iter = self.apgd_targeted.n_iter = 10
        self.fab.n_iter, self.square.n_queries = 2, 50
        self.apgd.n_restarts = self.fab.n_restarts = 1

    def short_sparse_search(self, arena, rows, search=SparseRS._search):
        search(self.model_copy(update={"queries": 200}), arena, rows)

    def short_square_search(arena, rows, queries, *rest, **options):
        return search(arena, rows, min(queries, 200), *rest, **options)

    monkeypatch.setattr(pyautoattack.AutoAttack, "__init__", shortened)
    monkeypatch.setattr(SparseRS, "_search", short_sparse_search)
    monkeypatch.setattr(square, "random_search", short_square_search)
