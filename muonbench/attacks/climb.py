"""APGD's evaluation driver: the state is sliced down to the survivors between steps."""

import torch
from torch import Tensor

from muonbench.attacks.apgd_step import Stepper, checkpoints
from muonbench.attacks.arena import Arena
from muonbench.attacks.losses import Loss

FIRST_SPARSITY = 0.2


def climb(
    arena: Arena,
    rows: Tensor,
    start: Tensor,
    loss: Loss,
    extra: Tensor,
    steps: int,
    stepper: Stepper,
    share: float | None = FIRST_SPARSITY,
) -> tuple[Tensor, Tensor]:
    """The best point and its loss for each of `rows`; a sample that falls leaves at once."""
    inside, windows = stepper.radius <= arena.radius, checkpoints(steps, arena.norm.sparse)
    best, best_loss = start.clone(), torch.full_like(start[:, 0], torch.inf)
    live = torch.arange(len(rows), device=rows.device)
    state = stepper.start(arena.x[rows], start, *arena.look(rows, start, loss, extra, inside=inside), share)
    for step in range(1, steps + 1):
        standing = ~arena.fooled[rows]
        if not standing.all():
            state, live, rows, extra = state.select(standing), live[standing], rows[standing], extra[standing]
            if not len(live):
                break
        point, last = stepper.propose(state, step == 1), step == steps
        value, gradient = arena.look(rows, point, loss, extra, gradient=not last, inside=inside)
        state = stepper.accept(state, point, value, state.gradient if last else gradient, windows.get(step, 0))
    best[live], best_loss[live] = state.best, state.best_loss[:, 0]
    return best, best_loss


def climb_afresh(
    arena: Arena, rows: Tensor, loss: Loss, extra: Tensor, steps: int, *key: int | str
) -> tuple[Tensor, Tensor]:
    """APGD from a random start. A sparse norm's radius goes 3ε, 2ε, ε, which lets the support move."""
    early = 3 * steps // 10
    phases = [(3, early), (2, early), (1, steps - 2 * early)] if arena.norm.sparse and early else [(1, steps)]
    point = arena.random_start(rows, *key, salt=extra, reach=phases[0][0])
    share: float | None = FIRST_SPARSITY
    for reach, count in phases:
        stepper = Stepper(arena.norm, reach * arena.radius)
        start = arena.norm.project(arena.x[rows], point, stepper.radius)
        (point, value), share = climb(arena, rows, start, loss, extra, count, stepper, share), None
    return point, value
