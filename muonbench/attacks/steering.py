"""An ascent of the model's own loss that brings about one outcome of an inner choice, and holds it."""

from typing import NamedTuple

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.criterion import judged_logits
from muonbench.arena.interior import Choice
from muonbench.arena.losses import carlini_wagner, margin, rivals, targeted_margin
from muonbench.attacks.momentum_steps import momentum_step, unit

ANY_CLASS = -1
PASSES_A_STEP = 3
"""One forward pass, and a backward pass each for the loss and for the choice."""


class Aims(NamedTuple):
    """What each run of the ascent is after. A sample may have several runs."""

    rows: Tensor
    choices: Tensor
    """Positions in the interior's choices."""
    options: Tensor
    targets: Tensor
    """The class that the loss aims at, or `ANY_CLASS`."""


class Reached(NamedTuple):
    """The best point of each run among those at which its option was taken."""

    loss: Tensor
    """−∞ where the option was never taken."""
    rivals: Tensor
    """The logits there, with the true class at −∞."""


def _pass(arena: Arena, points: Tensor) -> tuple[Tensor, list[Tensor | None]]:
    """The logits and the values of each choice. A choice that the model did not make for the whole batch is None."""
    logits, values = arena.interior.read(arena.model, points.view(-1, *arena.shape))
    arena.model.forwards += len(points)
    choices = arena.interior.choices
    return logits, [values[each.place][:, each.group] if each.place in values else None for each in choices]


def _batch_size(arena: Arena) -> int:
    return arena.interior.largest_batch or arena.model.batch_size


def ranked_options(arena: Arena, rows: Tensor, most: int) -> list[Tensor]:
    """For each choice, the `most` options (rows, options) that lie highest at the images, the one taken first."""

    def ranked(choice: Choice, values: Tensor | None, count: int) -> Tensor:
        values = arena.x.new_zeros(count, choice.options) if values is None else values
        return values.topk(min(most, choice.options)).indices

    parts = []
    for batch in rows.split(_batch_size(arena)):
        _, values = _pass(arena, arena.x[batch].requires_grad_())
        parts.append([ranked(*each, len(batch)) for each in zip(arena.interior.choices, values, strict=True)])
    return [torch.cat(each) for each in zip(*parts, strict=True)]


def _leads(values: list[Tensor | None], aims: Aims) -> Tensor:
    """How far each run's option is ahead of the best other option of its choice."""
    leads = torch.zeros_like(aims.rows, dtype=torch.float32)
    for number, options in enumerate(values):
        if options is not None:
            chosen = aims.choices == number
            leads = margin(options, aims.options * chosen).where(chosen, leads)
    return leads


def _uphill(arena: Arena, rows: Tensor, values: Tensor, points: Tensor) -> Tensor:
    if not values.requires_grad:
        return torch.zeros_like(points)
    arena.model.backwards += len(points)
    (gradient,) = torch.autograd.grad(values.sum(), points, retain_graph=True, materialize_grads=True)
    return unit(arena.masked(rows, gradient))


@torch.enable_grad()
def _examine(arena: Arena, aims: Aims, points: Tensor) -> tuple[Reached, Tensor, Tensor, Tensor]:
    """What each point has reached; whether it looks misclassified; and the gradients of the loss and of the choice."""
    points = points.detach().requires_grad_()
    labels = arena.labels[aims.rows]
    logits, values = _pass(arena, points)
    logits = judged_logits(arena.model.criterion, logits, labels)
    nearest = -margin(logits, labels)
    loss = nearest.where(aims.targets == ANY_CLASS, targeted_margin(logits, labels, aims.targets.clamp_min(0)))
    leads = _leads(values, aims)
    reached = Reached(loss.detach().where(leads >= 0, -torch.inf), rivals(logits.detach(), labels))
    return reached, nearest >= 0, _uphill(arena, aims.rows, loss, points), _uphill(arena, aims.rows, leads, points)


def _steer_batch(arena: Arena, aims: Aims, steps: int) -> Reached:
    point = arena.x[aims.rows]
    direction = torch.zeros_like(point)
    log_odds = torch.zeros_like(point[:, :1])  # Of the choice's share in the direction: a Lagrange multiplier.
    best = None
    for step in range(steps):
        reached, looks_wrong, for_loss, for_choice = _examine(arena, aims, point)
        best = best or reached
        better = reached.loss > best.loss
        best = Reached(reached.loss.where(better, best.loss), reached.rivals.where(better[:, None], best.rivals))
        if looks_wrong.any():
            arena.look(aims.rows[looks_wrong], point[looks_wrong], carlini_wagner, gradient=False)
        if arena.fooled[aims.rows].all():
            break
        log_odds += torch.where(reached.loss > -torch.inf, -1.0, 1.0)[:, None] * bool(step) / (1 + step) ** 0.5
        uphill = for_loss.lerp(for_choice, log_odds.clamp_(-4, 4).sigmoid())
        point, direction = momentum_step(arena, aims.rows, point, direction, uphill, step)
    assert best
    return best


def steer(arena: Arena, aims: Aims, steps: int) -> Reached:
    """Run each of `aims` for so many steps from its image. Runs of samples that fall meanwhile are left out."""
    loss = torch.full_like(aims.rows, -torch.inf, dtype=torch.float32)
    rival_logits = loss.new_full((len(loss), arena.interior.class_counts[0]), -torch.inf)
    for full_batch in arena.batches(aims.rows):
        for batch in full_batch.split(_batch_size(arena)):
            reached = _steer_batch(arena, Aims(*(column[batch] for column in aims)), steps)
            loss[batch] = reached.loss
            rival_logits[batch, : reached.rivals.shape[1]] = reached.rivals
    return Reached(loss, rival_logits)
