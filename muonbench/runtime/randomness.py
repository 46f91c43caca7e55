"""Random streams named by what they are for, so that none depends on batching, ranks or a restart."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from muonbench.store import digest

_WORD = 2**32 - 1


def derive_seed(*key: int | str) -> int:
    return int(digest(key)[:15], 16)


def generator(*key: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*key))


def _mixed(words: Tensor) -> Tensor:
    """A bijection of 32-bit words in which each bit changes about half of the others. No product passes 2⁶³."""
    for shift, factor in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        words = ((words ^ (words >> shift)) * factor) & _WORD
    return words ^ (words >> 15)


def hashed_rows(ids: Tensor, width: int, *key: int | str) -> Tensor:
    """Like `uniform_rows`, but all rows at once and on the device of `ids`: each number is a hash of its place."""
    seed, ids = derive_seed(*key), ids[:, None]
    low = _mixed((ids ^ seed) & _WORD)
    high = _mixed(low ^ (((ids ^ seed) >> 32) & _WORD))
    return (_mixed(_mixed(torch.arange(width, device=ids.device) ^ high) ^ low) >> 8) / 2**24


def uniform_rows(ids: Tensor, width: int, *key: int | str, device: torch.device | None = None) -> Tensor:
    """One row of uniform noise for each sample id, the same in whatever batch the sample comes."""
    if device is not None and device.type != "cpu":  # A generator for each row is the faster way only on a CPU.
        return hashed_rows(ids.to(device), width, *key)
    rows = torch.empty(len(ids), width)
    for row, sample in zip(rows, ids.tolist(), strict=True):
        row.uniform_(generator=generator(*key, sample))
    return rows


@contextmanager
def forked(device: torch.device, *key: int | str) -> Iterator[None]:
    """For code that draws from the global generators (initialisation, dropout): seeded inside, restored after."""
    seed = derive_seed(*key)
    accelerator = torch.accelerator.current_accelerator() if device.type not in ("cpu", "meta") else None
    kind = accelerator.type if accelerator else "cuda"
    with torch.random.fork_rng(devices=[device] if accelerator else [], device_type=kind):
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":  # `torch.cuda.manual_seed` would seed the current GPU, which may be another.
            torch.cuda.default_generators[device.index or 0].manual_seed(seed)
        elif accelerator:
            torch.get_device_module(kind).manual_seed(seed)
        yield


@contextmanager
def all_forked(device: torch.device, *key: int | str) -> Iterator[None]:
    """`forked`, and the same for `random` and NumPy, from which a user's model may draw."""
    states = random.getstate(), np.random.get_state()
    try:
        random.seed(derive_seed(*key))
        np.random.seed(derive_seed(*key) & _WORD)
        with forked(device, *key):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
