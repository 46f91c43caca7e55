"""Accuracy on the held-out split under a short form of the race. It picks checkpoints and learning rates."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.losses import misclassified
from muonbench.attacks.fast.race import Race
from muonbench.certifiers.base import NotAvailable
from muonbench.certifiers.lipschitz import Lipschitz
from muonbench.errors import MuonbenchError
from muonbench.findings import gives_one_answer
from muonbench.formats.recipe import Recipe
from muonbench.formats.threat import Threat
from muonbench.runtime import ranks
from muonbench.runtime.backends import cudnn_tuning, true_fp32
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import frozen_copy
from muonbench.threats.norm import get_norm
from muonbench.training.plan import Plan

_BATCHES_IN_A_BLOCK = 4


def validation_attack(recipe: Recipe) -> Race:
    """The same for every model. The later rounds are narrow, and find what a model hides from the first."""
    rounds = min(recipe.val_steps + 2, Race().rounds)
    return Race(caution=recipe.val_steps / 16, rounds=rounds, rough_rounds=rounds)


def validation_name(recipe: Recipe) -> str:
    return "lipschitz" if recipe.select == "certified" else f"short race:caution={validation_attack(recipe).caution:g}"


@contextmanager
def _needing_a_bound() -> Iterator[None]:
    try:
        yield
    except NotAvailable as reason:
        raise MuonbenchError(f"--select certified needs a Lipschitz bound, but {reason}") from None


def _survivors(plan: Plan, model: AttackedModel, threat: Threat, ids: Tensor, x: Tensor, labels: Tensor) -> Tensor:
    mask = plan.validation_masks.take(ids).to(x.device) if plan.validation_masks else None
    arena = Arena(model, threat, ids, x, labels, 0, mask=mask)
    validation_attack(plan.recipe).run(arena)
    return ~(arena.fooled | arena.errored)


@_needing_a_bound()
def _outcomes(model: nn.Module, plan: Plan, runtime: Runtime) -> dict[str, Tensor]:
    """By metric, the images that count among those that this rank took."""
    images, threats, device = plan.validation, plan.validation_threats, runtime.device
    size = max(plan.recipe.batch_size // plan.recipe.accumulate // ranks.count(), 1)
    first = images.take(torch.arange(1)).to(device)
    frozen = frozen_copy(model, first, channels_last=runtime.channels_last) if threats else None
    eager = replace(runtime, compile=False)
    attacked = AttackedModel(model, images.shape, eager, size, stand_in=frozen, pads_batches=device.type != "cpu")
    certifier = Lipschitz(model, first) if plan.recipe.select == "certified" else None
    names = ["clean", *(threat.norm for threat in threats), *(["certified"] if certifier else [])]
    found = {name: torch.zeros(len(images), device=device) for name in names}
    for ids in torch.arange(len(images))[ranks.rank() :: ranks.count()].split(_BATCHES_IN_A_BLOCK * size):
        if not len(ids):
            continue
        x, labels = images.take(ids).to(device), images.labels[ids].to(device)
        right = ~misclassified(attacked.with_enough_memory(partial(attacked.true_logits, x)), labels)
        if not right.any():
            continue
        ids, x, labels = ids[right.cpu()], x[right], labels[right]
        found["clean"][ids] = 1
        for threat in threats:
            race = partial(_survivors, plan, attacked, threat, ids, x, labels)
            found[threat.norm][ids] = attacked.with_enough_memory(race).float()
        if certifier:
            with true_fp32(device):
                proofs = [certifier.certify(x, labels, get_norm(t.norm), float(t.radius)) for t in plan.threats]
            found["certified"][ids] = torch.stack(proofs).all(0).float()
    return found


@torch.no_grad()
@cudnn_tuning(False)  # The batches shrink as images fall, and each new size would be tuned.
def validate(model: nn.Module, plan: Plan, runtime: Runtime) -> dict[str, float]:
    """Columns for the metrics log."""
    found = {name: ranks.total(own).cpu().double() for name, own in _outcomes(model.eval(), plan, runtime).items()}
    if plan.validation_threats:
        found["union"] = torch.stack([found[threat.norm] for threat in plan.validation_threats]).amin(0)
    row, labels = {f"val_{name}": float(own.mean()) for name, own in found.items()}, plan.validation.labels.cpu()
    if plan.recipe.balance:
        by_class = labels.bincount(found[str(plan.recipe.select)]) / labels.bincount()
        row["val_balanced"] = float(by_class.nanmean())
    return row | ({"one_answer": 1} if gives_one_answer(found["clean"].bool().tolist(), labels.tolist()) else {})
