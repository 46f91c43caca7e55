"""`attack --dry-run`: the cost of an evaluation, from a timed pass and the passes that its attacks usually take."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from muonbench.arena.losses import cross_entropy
from muonbench.attacks.apgd import APGD
from muonbench.attacks.autoattack import AutoAttack, ReferenceSquare
from muonbench.attacks.base import Attack
from muonbench.attacks.fast.race import Race
from muonbench.evaluation.request import Request
from muonbench.reporting.table import duration
from muonbench.threats.norm import get_norm

_CURVE_PASSES = 400


def _passes(attack: Attack, sparse: bool) -> int | None:
    """Forward and backward, for one image that survives. None for an attack that does not say."""
    if isinstance(attack, Race):
        return round(attack.caution * (500 if sparse else 150))  # With the probe of `fast`, on a smooth model.
    if isinstance(attack, APGD):
        return 2 * attack.steps * ((attack.restarts or (5 if sparse else 1)) + (attack.targets or (5 if sparse else 9)))
    if isinstance(attack, AutoAttack | ReferenceSquare):
        return 9800 if isinstance(attack, AutoAttack) else 5000
    options = {name: value for name, value in attack.model_dump().items() if isinstance(value, int)}
    runs = options.get("restarts", 1) * options.get("searches", 1)
    return options.get("queries") or 2 * options.get("steps", 0) * runs or None


def estimate(request: Request, folders: list[Path]) -> Iterator[str]:
    """Lines for the user. Nothing is attacked or written."""
    for folder in folders:
        evaluation = request.of_folder(folder)
        images = evaluation.data.images
        with evaluation.prepared() as (runner, _, findings):
            model, ids = runner.model, torch.arange(min(len(images), runner.block))
            x, labels = (
                images.take(ids).flatten(1).to(request.runtime.device),
                images.labels[ids].to(request.runtime.device),
            )
            correct = len(images) * float((model.true_logits(x).argmax(1) == labels).float().mean())
            for _ in range(2):  # The first warms up.
                start = time.monotonic()
                float(model.look(x, labels, cross_entropy, labels).gradient.sum())
                seconds = (time.monotonic() - start) / (2 * len(x))
        yield f"Model {folder}: {evaluation.suite.name} on {len(images):,} images, about {correct:,.0f} correct."
        total = 0.0
        for threat in evaluation.threats:
            entries = [entry for entry in evaluation.suite.entries if entry.applies(threat)]
            costs = {
                entry.name: _passes(entry.attack, threat.is_ball and get_norm(threat.norm).sparse) for entry in entries
            }
            passes = correct * (
                sum(filter(None, costs.values())) + _CURVE_PASSES * request.options.curve * threat.is_ball
            )
            passes += len(images) * len(evaluation.versions[threat].parts) if threat in evaluation.versions else 0
            unknown = [name for name, cost in costs.items() if cost is None]
            total += passes * seconds
            left_out = f", without {', '.join(unknown)}" * bool(unknown)
            count = passes * (request.options.eot or 1)
            yield f"  {threat}: about {count:,.0f} passes, {duration(passes * seconds)}{left_out}"
        yield f"Estimated time: {duration(total)} on {request.runtime.device}, if every correct image survives."
        yield from (f"Warning: {warning}" for warning in findings.warnings)
