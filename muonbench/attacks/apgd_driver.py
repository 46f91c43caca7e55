"""APGD's evaluation driver: the state is sliced down to the survivors between steps."""

import torch
from torch import Tensor

from muonbench.attacks.apgd_step import Stepper, checkpoints
from muonbench.attacks.arena import Arena
from muonbench.attacks.losses import Loss

FIRST_SPARSITY = 0.2


def run_apgd(
    arena: Arena,
    rows: Tensor,
    start: Tensor,
    loss: Loss,
    targets: Tensor,
    steps: int,
    stepper: Stepper,
    share: float | None = FIRST_SPARSITY,
) -> tuple[Tensor, Tensor]:
    """The highest-loss point, and its loss, for each of `rows`. A sample leaves the batch as soon as it is fooled.

    `targets` has the class that the loss aims at for each row; an untargeted loss ignores it. In a sparse norm, the
    first step moves a `share` of the pixels or, if that is None, about as many as `start` has changed.
    """
    inside, windows = stepper.radius <= arena.radius, checkpoints(steps, arena.norm.sparse)
    best, best_loss = start.clone(), torch.full_like(start[:, 0], torch.inf)
    live = torch.arange(len(rows), device=rows.device)
    state = stepper.start(arena.x[rows], start, *arena.look(rows, start, loss, targets, inside=inside), share)
    falls = -1
    for step in range(1, steps + 1):
        if falls != (falls := arena.falls) and not (standing := ~arena.fooled[rows]).all():
            state, live, rows, targets = state.select(standing), live[standing], rows[standing], targets[standing]
            if not len(live):
                break
        point, last = stepper.propose(state, step == 1), step == steps
        value, gradient = arena.look(rows, point, loss, targets, gradient=not last, inside=inside)
        state = stepper.accept(state, point, value, state.gradient if last else gradient, windows.get(step, 0))
    best[live], best_loss[live] = state.best, state.best_loss[:, 0]
    return best, best_loss


def restart_apgd(
    arena: Arena, rows: Tensor, loss: Loss, targets: Tensor, steps: int, *key: int | str
) -> tuple[Tensor, Tensor]:
    """APGD from a random start. In a sparse norm the radius goes 3ε, 2ε, ε, which lets other pixels be chosen."""
    early = 3 * steps // 10
    phases = [(3, early), (2, early), (1, steps - 2 * early)] if arena.norm.sparse and early else [(1, steps)]
    point = arena.random_start(rows, *key, salt=targets, reach=phases[0][0])
    share: float | None = FIRST_SPARSITY
    for reach, count in phases:
        stepper = Stepper(arena.norm, reach * arena.radius)
        start = arena.norm.project(arena.x[rows], point, stepper.radius)
        (point, value), share = run_apgd(arena, rows, start, loss, targets, count, stepper, share), None
    return point, value
