"""The paper's Figures 2 to 11, from the histories of runs."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from muonbench.formats.identity import method_key
from muonbench.formats.manifest import Training
from muonbench.formats.threat import label
from muonbench.reporting.figures.style import MAX_PANELS, Figures, Look, legend, looks, panels, set_title
from muonbench.reporting.methods import compares_methods, grouped, method_labels, setting_label
from muonbench.reporting.report import Report

_AXES = {
    "epoch": "Epoch",
    "val_clean": "Clean, validation (%)",
    "val_linf": "L∞, validation (%)",
    "val_union": "Union, validation (%)",
    "val_certified": "Certified, validation (%)",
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
        "Robustness against condition number; a point is an epoch.",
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
        own = np.array(run.history.get(name, []), float)[: len(row)]
        row[: len(own)] = own
    if name.startswith("train_error_"):  # Drawn as an accuracy.
        return 100 * (1 - values)
    return values * (100 if name.startswith("val_") else 1)


def _plot(axes: Axes, runs: list[Training], across: str, up: str, look: Look) -> Any:
    x, y = _column(runs, across), _column(runs, up)
    if across != "epoch":
        return axes.scatter(x, y, s=12, color=look.color, marker=look.marker, alpha=0.8)
    known = np.isfinite(y).any(0)
    epochs, y = np.nanmax(x[:, known], 0), y[:, known]
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.fill_between(epochs, np.nanmin(y, 0), np.nanmax(y, 0), color=look.color, alpha=0.15, linewidth=0)
    return axes.plot(epochs, np.nanmean(y, 0), markevery=1 + len(epochs) // 12, **look._asdict())[0]


def _overfitting(runs: list[Training], labels: dict[str, str], report: Report) -> Figures:
    """Single-step training measures no accuracy of its own."""
    wanted: dict[tuple[str, str], list[Training]] = {}
    for run in runs:
        for norm in run.norms:
            if np.isfinite(_column([run], f"train_error_{norm}") * _column([run], f"val_{norm}")).any():
                wanted.setdefault((setting_label(run.recipe), norm), []).append(run)
    if not wanted:
        return
    palette, handles = looks(labels.values()), {}
    figure, boxes = panels(min(len(wanted), MAX_PANELS))
    for axes, ((setting, norm), own) in zip(boxes, sorted(wanted.items()), strict=False):
        for name, same in sorted(grouped(own, lambda run: labels[method_key(run)]).items()):
            _plot(axes, same, "epoch", f"train_error_{norm}", palette[name]._replace(linestyle=":", marker=""))
            handles[name] = _plot(axes, same, "epoch", f"val_{norm}", palette[name]._replace(linestyle="-"))
        axes.set(xlabel="Epoch", ylabel=f"{label(norm)} accuracy (%)")
        set_title(axes, setting)
    legend(figure, handles, report.names)
    caption = "Robust accuracy in training (dotted, under the training attack) and in validation (solid)."
    yield "overfitting", caption + _SEEDS, figure


def draw(report: Report) -> Figures:
    found = [*(record.training for record in report.sources.records.values()), *report.sources.runs.values()]
    longest_last = sorted(filter(None, found), key=lambda run: len(run.history.get("epoch", [])))
    runs = list({(method_key(run), run.seed): run for run in longest_last}.values())
    labels = method_labels(runs)
    if not compares_methods(runs):
        trained = ((record.training, record.model.name) for record in report.sources.records.values())
        labels |= {method_key(run): name for run, name in trained if run}
    palette, settings = looks(labels.values()), grouped(runs, lambda run: setting_label(run.recipe))
    for name, (caption, across, ups) in _FIGURES.items():
        wanted = [
            (setting, up, own)
            for setting in sorted(settings)
            for up in ups
            if (
                own := [
                    run for run in settings[setting] if np.isfinite(_column([run], across) * _column([run], up)).any()
                ]
            )
        ]
        if not wanted:
            continue
        figure, boxes = panels(min(len(wanted), MAX_PANELS), len({up for _, up, _ in wanted}) if len(ups) > 1 else 3)
        handles: dict[str, Any] = {}
        for axes, (setting, up, own) in zip(boxes, wanted, strict=False):
            lines = sorted(grouped(own, lambda run: labels[method_key(run)]).items())
            handles |= {label: _plot(axes, same, across, up, palette[label]) for label, same in lines}
            axes.set(xlabel=_AXES[across], ylabel=_AXES[up])
            set_title(axes, setting)
        legend(figure, handles, report.names)
        cut = f" The first {MAX_PANELS} of {len(wanted)} panels." * (len(wanted) > MAX_PANELS)
        yield name, caption + _SEEDS * (across == "epoch") + cut, figure
    yield from _overfitting(runs, labels, report)
