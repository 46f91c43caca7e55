"""Which classes are within reach of an image, by a linear model of the network around it."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.ascent import joined, select
from muonbench.attacks.pairs import Pairs, closest
from muonbench.threats.l2 import L2

WAVE = 10
"""The classes that are screened together. So many in a row must be out of reach for the screening to stop."""
_DIRECTIONS = 16
"""So many random directions give the steepness of every logit to within about a fifth."""
_STEP = 0.01
_NEAR = 0.7
"""The order of the classes is only an estimate, so the screening goes on while it meets margin ratios under this.

It is about three standard errors of that estimate."""


def _with_gradients(arena: Arena, rows: Tensor, classes: Tensor) -> Iterator[tuple[Pairs, Tensor]]:
    for batch in torch.arange(len(rows), device=rows.device).split(arena.model.batch_size):
        samples = rows[batch]
        x = arena.x[samples]
        for targets, (lead, gradient) in zip(classes[batch].T, arena.slopes(samples, classes[batch]), strict=True):
            point = arena.vertex(samples, gradient)
            yield Pairs(samples, targets, lead, lead + torch.linalg.vecdot(gradient, point - x), point), gradient


def forecasts(arena: Arena, rows: Tensor, classes: Tensor) -> Iterator[Pairs]:
    """The pairs of `rows` with each column of `classes`, at the optimum and with the loss of the linear model."""
    return (pairs for pairs, _ in _with_gradients(arena, rows, classes))


class Likeliest(NamedTuple):
    """The forecast for each sample's likeliest class, and what the model shows at its optimum."""

    forecast: Pairs
    loss: Tensor
    turn: Tensor
    """How far the gradient has turned: 0 on a linear model, and 1 where the one at the image says nothing of it."""


def likeliest_forecasts(arena: Arena) -> Likeliest:
    parts, losses, turns = [], [], []
    for pairs, at_the_image in _with_gradients(arena, arena.rows, arena.likely_targets(1)):
        loss, at_the_optimum = arena.look(pairs.rows, pairs.point, targeted_margin, pairs.targets)
        cosine = torch.linalg.vecdot(_unit(at_the_image), _unit(at_the_optimum))
        parts.append(pairs)
        losses.append(loss)
        turns.append(1 - cosine.clamp(0, 1))
    return Likeliest(joined(parts), torch.cat(losses), torch.cat(turns))


def _unit(gradient: Tensor) -> Tensor:
    return L2().ascent(gradient, gradient)


def forecast_error(forecast: Pairs, found: Pairs, turn: Tensor) -> Tensor:
    """For each pair, the factor by which the linear model is off. It can be right by chance, so the turn counts too."""
    factor = found.removed / forecast.removed
    return torch.stack([factor, 1 / factor, 1 / (1 - turn)]).abs().amax(0).nan_to_num(torch.inf, torch.inf)


def _steepness(arena: Arena, rows: Tensor) -> Tensor:
    """For every class at once, the length of the gradient of its lead over the true class, up to a common factor."""
    labels = arena.labels[rows, None]

    def leads(points: Tensor) -> Tensor:
        logits = arena.logits(rows, points)
        return logits - logits.gather(1, labels)

    centre = arena.x[rows].clamp(_STEP, 1 - _STEP)
    with arena.model.in_fp32():
        base = leads(centre)
        squares = torch.zeros_like(base)
        for number in range(_DIRECTIONS):
            direction = (arena.noise(rows, centre.shape[1], "slopes", number) - 0.5).sign_()
            squares += (leads(centre.add(direction, alpha=_STEP)) - base).square()
    return squares.sqrt()


def _other_classes(arena: Arena, rows: Tensor) -> Tensor:
    """The wrong classes but the likeliest, nearest first.

    A class with a low logit can be near, if it is steep. But the steepness is only estimated, and its error decides
    the order where many classes are about as near. So a class comes early if either its distance or its logit says so.
    """
    classes = arena.likely_targets(arena.clean_logits().shape[1])[rows, 1:]
    if classes.shape[1] <= WAVE + _DIRECTIONS:  # To screen them all is no dearer than to order them.
        return classes
    logits = arena.clean_logits()[rows]
    gaps = logits.gather(1, arena.labels[rows, None]) - logits
    distances = (gaps / _steepness(arena, rows).clamp_min(1e-30)).gather(1, classes)
    by_distance = distances.argsort(dim=1, stable=True).argsort(1)
    by_logit = torch.arange(classes.shape[1], device=classes.device)
    return classes.gather(1, by_distance.minimum(by_logit).argsort(dim=1, stable=True))


def _bar(arena: Arena, kept: Pairs, count: int, limits: Tensor) -> Tensor:
    """By sample, the margin ratio that a further pair must be under: its limit, or that of its `count`-th pair.

    That pair's ratio counts as at least `_NEAR`, unless all the kept pairs are forecast to fall already.
    """
    is_full = kept.rows.bincount(minlength=len(arena.rows)) >= count
    last = torch.full_like(limits, -torch.inf).scatter_reduce_(0, kept.rows, kept.margin_ratio, "amax")
    all_look_broken = last < 0
    return limits.minimum(last.where(all_look_broken, last.clamp_min(_NEAR))).where(is_full, limits)


def _screen(arena: Arena, rows: Tensor, kept: Pairs, count: int, limits: Tensor) -> Pairs:
    classes = _other_classes(arena, rows)
    for start in range(0, classes.shape[1], WAVE):
        bar = _bar(arena, kept, count, limits)
        found = []
        for pairs in forecasts(arena, rows, classes[:, start : start + WAVE]):
            in_reach = ~(pairs.margin_ratio > bar[pairs.rows]) & arena.is_target(pairs.rows, pairs.targets)
            found.append(select(pairs, in_reach.nonzero()[:, 0]))
        wave = joined(found)
        kept = closest(arena, joined([kept, wave]), count)
        if classes.shape[1] > WAVE + _DIRECTIONS:
            goes_on = torch.isin(rows, wave.rows)
            rows, classes = rows[goes_on], classes[goes_on]
        if not len(rows):
            break
    return kept


def other_pairs_in_reach(arena: Arena, likeliest: Pairs, count: int, limits: Tensor) -> Iterator[Pairs]:
    """For each sample of `likeliest` that stands, at most `count` further pairs at their linear optima.

    A pair is taken while the linear model's margin ratio is under its sample's entry in `limits`.
    """
    standing = likeliest.rows[~arena.fooled[likeliest.rows]]
    none = select(likeliest, standing[:0])
    if count and len(standing) and arena.likely_targets(2).shape[1] > 1:
        for rows in standing.split(arena.model.batch_size):
            yield _screen(arena, rows, none, count, limits)
