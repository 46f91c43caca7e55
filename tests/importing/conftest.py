"""Shared by the tests of models."""

import pytest
from safetensors.torch import load_file


@pytest.fixture
def toy(toy_run, toy_data):
    """The toy model's weights, and the words that import them from w.pt."""
    flags = ["--arch-opt", "width=8", "--dataset", toy_data, "--mean", "0.5", "--std", "0.25", "--out", "m"]
    return load_file(toy_run.best / "model.safetensors"), ["import", "small-cnn", "--weights", "w.pt", *flags]
