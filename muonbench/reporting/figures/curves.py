"""The paper's Figures 2 to 11, from the histories of runs."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from muonbench.formats.identity import method_key
from muonbench.formats.manifest import Training
from muonbench.formats.threat import label
from muonbench.reporting.figures.plots import Panel, Plot, Series
from muonbench.reporting.figures.style import Look
from muonbench.reporting.methods import compares_methods, grouped, method_labels, setting_label
from muonbench.reporting.report import Report

_AXES = {
    "epoch": "Epoch",
    "val_clean": "Clean (validation, %)",
    "val_linf": "L∞ (validation, %)",
    "val_union": "Union (validation, %)",
    "val_certified": "Certified (validation, %)",
    "condition_mean": "Mean condition number",
    "spectral_norm_median": "Median spectral norm",
    "spectral_norm_max": "Largest spectral norm",
    "train_loss": "Training loss",
    "gradient_nuclear_norm": "Nuclear norm of the gradient",
    "momentum_nuclear_norm": "Nuclear norm of the momentum",
}
_SEEDS = " Lines are means over seeds and bands their range."
_FIGURES = {
    "accuracy": ("Validation accuracy by epoch.", "epoch", ("val_clean", "val_linf", "val_union", "val_certified")),
    "condition": ("Condition number of the weight matrices, by epoch.", "epoch", ("condition_mean",)),
    "condition-robustness": (
        "Robustness against condition number. A point is an epoch.",
        "condition_mean",
        ("val_union",),
    ),
    "spectral-norm": ("Spectral norms of the layers.", "epoch", ("spectral_norm_median", "spectral_norm_max")),
    "loss": ("Training loss.", "epoch", ("train_loss",)),
    "nuclear-norm": ("Nuclear norms, summed over layers.", "epoch", ("gradient_nuclear_norm", "momentum_nuclear_norm")),
}


def _column(runs: list[Training], name: str) -> np.ndarray:
    """(runs, epochs), with NaN where a run has no value."""
    values = np.full((len(runs), max(len(run.history.get("epoch", [])) for run in runs)), np.nan)
    for row, run in zip(values, runs, strict=True):
        logged = np.array(run.history.get(name, []), float)[: len(row)]
        row[: len(logged)] = logged
    if name.startswith("train_error_"):  # Drawn as an accuracy.
        return 100 * (1 - values)
    return values * (100 if name.startswith("val_") else 1)


def _with_both(runs: list[Training], one: str, other: str) -> list[Training]:
    """The runs that logged both columns in some epoch."""
    return [run for run in runs if np.isfinite(_column([run], one) * _column([run], other)).any()]


def _plot(across: str, up: str, runs: list[Training], axes: Axes, look: Look) -> Any:
    x = _column(runs, across)
    y = _column(runs, up)
    if across != "epoch":
        return axes.scatter(x, y, s=12, color=look.color, marker=look.marker, alpha=0.8)
    known = np.isfinite(y).any(0)
    epochs = np.nanmax(x[:, known], 0)
    y = y[:, known]
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.fill_between(epochs, np.nanmin(y, 0), np.nanmax(y, 0), color=look.color, alpha=0.15, linewidth=0)
    return axes.plot(epochs, np.nanmean(y, 0), markevery=1 + len(epochs) // 12, **look._asdict())[0]


def _plot_overfitting(norm: str, runs: list[Training], axes: Axes, look: Look) -> Any:
    _plot("epoch", f"train_error_{norm}", runs, axes, look._replace(linestyle=":", marker=""))
    return _plot("epoch", f"val_{norm}", runs, axes, look._replace(linestyle="-"))


def _by_method(runs: list[Training], labels: dict[str, str], plot: Callable[..., Any]) -> dict[str, Series]:
    methods = grouped(runs, lambda run: labels[method_key(run)])
    return {name: partial(plot, methods[name]) for name in sorted(methods)}


def _overfitting_panels(setting: str, runs: list[Training], labels: dict[str, str]) -> Iterator[Panel]:
    """Single-step training measures no accuracy of its own, and so gets none."""
    for norm in sorted({norm for run in runs for norm in run.norms}):
        if logged := _with_both(runs, f"train_error_{norm}", f"val_{norm}"):
            series = _by_method(logged, labels, partial(_plot_overfitting, norm))
            yield Panel(setting, "Epoch", f"{label(norm)} (accuracy, %)", series)


def plots(report: Report) -> Iterator[Plot]:
    records = report.sources.records.values()
    found = [*(record.training for record in records), *report.sources.runs.values()]
    longest_last = sorted(filter(None, found), key=lambda run: len(run.history.get("epoch", [])))
    runs = list({(method_key(run), run.seed): run for run in longest_last}.values())
    labels = method_labels(runs)
    if not compares_methods(runs):
        labels |= {method_key(record.training): record.model.name for record in records if record.training}
    settings = sorted(grouped(runs, lambda run: setting_label(run.recipe)).items())
    bands = _SEEDS if len(runs) > len(labels) else ""
    for name, (description, across, ups) in _FIGURES.items():
        panels = [
            Panel(setting, _AXES[across], _AXES[up], _by_method(logged, labels, partial(_plot, across, up)))
            for setting, alike in settings
            for up in ups
            if (logged := _with_both(alike, across, up))
        ]
        columns = len({panel.y_label for panel in panels}) if len(ups) > 1 else 3
        yield Plot(name, description + bands * (across == "epoch"), panels, columns, labels.values())
    panels = [panel for setting, alike in settings for panel in _overfitting_panels(setting, alike, labels)]
    description = "Robust accuracy in training (dotted, under the training attack) and in validation (solid)."
    yield Plot("overfitting", description + bands, panels, other_series=labels.values())
