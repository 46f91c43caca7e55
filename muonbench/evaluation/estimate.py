"""`attack --dry-run`: the cost of an evaluation, from a timed pass and the passes that its attacks usually take."""

import time
from collections.abc import Iterator
from pathlib import Path

import torch

from muonbench.arena.losses import cross_entropy
from muonbench.evaluation.meter import expected_passes
from muonbench.evaluation.request import Request
from muonbench.reporting.table import duration


def estimate(request: Request, folders: list[Path]) -> Iterator[str]:
    """Lines for the user. Nothing is attacked or written."""
    for folder in folders:
        evaluation = request.of_folder(folder)
        images = evaluation.data.images
        queries = evaluation.protocol.queries
        with evaluation.prepared() as (runner, _, findings):
            model, ids = runner.model, torch.arange(min(len(images), runner.block))
            x, labels = (
                images.take(ids).flatten(1).to(request.runtime.device),
                images.labels[ids].to(request.runtime.device),
            )
            correct = len(images) * float((model.true_logits(x).argmax(1) == labels).float().mean())
            for _ in range(2):  # The first warms up.
                start = time.monotonic()
                float(model.look(x, labels, cross_entropy, labels, gradient=not queries).gradient.sum())
                seconds = (time.monotonic() - start) / (len(x) if queries else 2 * len(x))
        yield f"Model {folder}: {evaluation.suite.name} on {len(images):,} images, about {correct:,.0f} correct."
        total = 0.0
        for threat in evaluation.threats:
            each, unknown = expected_passes(evaluation.suite.attacks_under(threat), threat, request.options.curve)
            passes = correct * (min(each, queries / len(evaluation.threats)) if queries else each)
            passes += len(images) * len(evaluation.versions[threat].parts) if threat in evaluation.versions else 0
            total += passes * seconds
            left_out = f", without {', '.join(unknown)}" * bool(unknown)
            count = passes * (request.options.eot or 1)
            yield f"  {threat}: about {count:,.0f} passes, {duration(passes * seconds)}{left_out}"
        yield f"Estimated time: {duration(total)} on {request.runtime.device}, if every correct image survives."
        yield from (f"Warning: {warning}" for warning in findings.warnings)
