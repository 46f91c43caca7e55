"""A linear model of the network around each image, for the classes that could be within reach."""

from collections.abc import Iterator

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.criterion import counted

_DIRECTIONS, _STEP = 24, 0.01
_ALLOWANCE = 2.0
"""So many directions give less than half of a gradient's true length once in 14,000 times."""


def likeliest_class(arena: Arena) -> Tensor:
    """A mask (samples, classes) of the wrong class with the highest logit."""
    return torch.zeros_like(arena.clean_logits(), dtype=torch.bool).scatter_(1, arena.likely_targets(1), True)


def candidate_classes(arena: Arena, rows: Tensor, likeliest: int, length: float | Tensor) -> Tensor:
    """A mask (rows, classes) of the `likeliest` wrong classes, and of any other that may be within this L2 `length`.

    A class with a low logit can still be near, if that logit is steep. One step in a random direction shows the slope
    of every class at once, and a few of them estimate the length of each gradient, which bounds how far it can rise.
    """
    x, labels = arena.x[rows], arena.labels[rows, None]
    logits = arena.clean_logits()[rows]
    wrong = counted(arena.model.criterion, labels[:, 0], logits.shape[1])
    if likeliest >= int(wrong.sum(1).max()):
        return wrong
    top = logits.masked_fill(~wrong, -torch.inf).topk(likeliest).indices

    def leads(points: Tensor) -> Tensor:
        own = arena.logits(rows, points)
        return own - own.gather(1, labels)

    centre = x.clamp(_STEP, 1 - _STEP)
    base, squares = leads(centre), torch.zeros_like(logits)
    for number in range(_DIRECTIONS):
        direction = (arena.noise(rows, x.shape[1], "slopes", number) - 0.5).sign()
        squares += ((leads(centre + _STEP * direction) - base) / _STEP).square()
    rise = _ALLOWANCE * length * (squares / _DIRECTIONS).sqrt()
    return (wrong & (logits - logits.gather(1, labels) + rise > 0)).scatter_(1, top, True)


def linearised(arena: Arena, rows: Tensor, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """For the pairs in the mask `wanted`, a batch at a time: places in `rows`, classes, and the value and the
    gradient of the class's lead over the true one at the image."""
    wanted, size = wanted.clone(), arena.model.batch_size
    for places in wanted.any(1).nonzero()[:, 0].split(size) if wanted.any() else ():
        # As many classes as each of these images has share one forward pass.
        shared = (
            wanted[places].float().sort(descending=True, stable=True).indices[:, : int(wanted[places].sum(1).min())]
        )
        wanted[places[:, None], shared] = False
        for classes, seen in zip(shared.T, arena.slopes(rows[places], shared), strict=True):
            yield places, classes, *seen
    for pairs in wanted.nonzero().split(size) if wanted.any() else ():
        places, classes = pairs.T
        yield places, classes, *next(arena.slopes(rows[places], classes[:, None]))
