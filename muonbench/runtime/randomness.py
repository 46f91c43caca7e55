"""Random streams named by what they are for, so that none depends on batching, ranks or a restart."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from muonbench.store import digest


def derive_seed(*key: int | str) -> int:
    return int(digest(key)[:15], 16)


def generator(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*key))


def uniform_rows(ids: Tensor, width: int, *key: int | str) -> Tensor:
    """One row of uniform noise for each sample id, the same in whatever batch the sample comes."""
    rows = torch.empty(len(ids), width)
    for row, sample in zip(rows, ids.tolist(), strict=True):
        row.uniform_(generator=generator(*key, sample))
    return rows


@contextmanager
def forked(device: torch.device, *key: int | str) -> Iterator[None]:
    """For code that draws from the global generators (initialisation, dropout): seeded inside, restored after."""
    cuda = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=cuda):
        torch.default_generator.manual_seed(derive_seed(*key))
        for each in cuda:
            torch.cuda.default_generators[each.index or 0].manual_seed(derive_seed(*key))
        yield
