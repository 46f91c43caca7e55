"""What fine-tuning changed: the accuracy of the initial and of the best model, under the suite `fast`."""

import logging

import torch
from tabulate import tabulate

from muonbench.errors import MuonbenchError, printable
from muonbench.evaluation.api import evaluate
from muonbench.formats.record import Record
from muonbench.models.classifier import Classifier
from muonbench.reporting.classes import balanced, by_class
from muonbench.reporting.summary import shown_metrics
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of
from muonbench.training.fitting import fit_head, refresh_statistics
from muonbench.training.plan import Plan

log = logging.getLogger(__name__)

MOST_IMAGES = 500


def _record(model: Classifier, plan: Plan, runtime: Runtime) -> Record:
    ids = torch.arange(min(MOST_IMAGES, len(plan.validation)))
    return evaluate(
        model,
        plan.validation.take(ids),
        plan.validation.labels[ids],
        {threat.norm: threat.radius for threat in plan.threats},
        mask=plan.validation_masks.take(ids)[:, 0] if plan.validation_masks else None,
        device=runtime.device,
        precision=runtime.precision,
    ).record


def _figures(record: Record, plan: Plan) -> dict[str, float]:
    """By the title of each column."""
    figures = {metric.title: metric.share for metric, _ in shown_metrics(record)}
    if plan.recipe.balance:
        figures["Robust, balanced"] = balanced(record, record.score)
    figures["Least robust class"] = min(each.share for each in by_class(record, record.score).values())
    return figures


def log_comparison(initial: Classifier, best_weights: dict[str, torch.Tensor], plan: Plan, runtime: Runtime) -> None:
    """`initial` is the plan's model as it was before the run, and may be changed."""
    best = copy_of(initial.to(runtime.device).eval())
    best.network.load_state_dict(best_weights)
    models = {"Before": initial, "After": best}
    notes = []
    if plan.has_random_head:
        refresh_statistics(initial, plan, runtime)
        if fit_head(initial, plan, runtime):
            notes.append("Before is the initial model with a last layer that was fitted to clean training images.")
        else:
            del models["Before"]
            notes.append("The initial model had no last layer for these classes, so it has no figures.")
    log.info("Measuring the model before and after. To skip that in a run, give --no-compare.")
    try:
        records = {name: _record(model, plan, runtime) for name, model in models.items()}
    except MuonbenchError as error:  # The run is whole without it.
        log.warning("The model could not be measured: %s", error)
        return
    rows = [{"": name} | {k: 100 * v for k, v in _figures(record, plan).items()} for name, record in records.items()]
    lines = [
        f"Accuracy in percent on {records['After'].samples:,} validation images, under the suite fast:",
        *tabulate(rows, "keys", "plain", floatfmt=".1f").splitlines(),
        *notes,
        "After is best/, which these images also chose. Report what `muonbench attack` measures on test images.",
    ]
    for line in lines:
        log.info("%s", line)
    for name, record in records.items():
        for warning in record.warnings:
            log.warning("%s: %s", name, printable(warning))
