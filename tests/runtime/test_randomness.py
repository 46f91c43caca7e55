"""The noise that attacks draw on an accelerator."""

import pytest
import torch
from scipy.stats import kstest

from muonbench.runtime.randomness import hashed_rows, uniform_rows

IDS = torch.cat([torch.arange(32) + salt * 2**32 for salt in (-2, -1, 0, 1, 9)])


@pytest.mark.parametrize("rows", [hashed_rows, uniform_rows])
def test_a_row_does_not_depend_on_its_batch(rows):
    order = torch.randperm(len(IDS), generator=torch.Generator().manual_seed(0))[:7]
    assert torch.equal(rows(IDS[order], 50, 0, "a"), rows(IDS, 50, 0, "a")[order])


def test_hashed_noise_is_uniform_and_uncorrelated():
    noise = torch.cat([hashed_rows(IDS, 3072, *key) for key in ((0, "a"), (1, "a"), (0, "b"))])
    assert noise.dtype == torch.float32 and 0 <= noise.min() <= noise.max() < 1
    assert kstest(noise.flatten(), "uniform").pvalue > 0.001
    for table in (noise, noise.T[:500]):
        correlations = torch.corrcoef(table).fill_diagonal_(0)
        assert correlations.abs().max() < 5.5 / table.shape[1] ** 0.5


def test_an_accelerator_draws_its_noise_itself():
    assert uniform_rows(IDS, 8, 0, device=torch.device("meta")).is_meta
