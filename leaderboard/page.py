"""Write leaderboard/README.md and its figures from the committed records. The prose is in page.md.j2."""

from dataclasses import replace
from pathlib import Path
from statistics import fmean

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from leaderboard import published_models
from muonbench import Record
from muonbench.reporting import grids
from muonbench.reporting.figures import draw_all
from muonbench.reporting.formats.markdown import grid
from muonbench.reporting.leaderboard import Board, leaderboard_table
from muonbench.reporting.methods import optimizer_label
from muonbench.reporting.published import paper_tables
from muonbench.reporting.report import Report
from muonbench.reporting.seeds import Method, methods, seeds_table
from muonbench.reporting.sources import collect
from muonbench.reporting.stats import p_methods_differ
from muonbench.reporting.table import NONE, Table, percent, whole
from muonbench.specs.study import TuningResult
from muonbench.specs.threat import label

HOME = Path(__file__).parent
TRACK = HOME / "cpu-track"
SINGLE_MODELS = HOME / "single-models"
FIGURES = ("accuracy", "condition")
_CONSTANT = {"Architecture", "Training norms", "Extra data", "Best known"}


def _shown(table: Table) -> str:
    """The runs shared their cores with other work, so their times are left out."""
    kept = [index for index, name in enumerate(table.columns) if name not in {"Training", *_CONSTANT}]
    return grid(Table("", [table.columns[i] for i in kept], [[row[i] for i in kept] for row in table.rows]))


def _curve(method: Method, column: str) -> list[float]:
    """By epoch, the mean over seeds."""
    histories = [record.training.history[column] for record in method.records["last"]]
    return [fmean(values) for values in zip(*histories, strict=True)]


def _tuning_table(results: list[TuningResult]) -> Table:
    def cell(result: TuningResult, index: int) -> str:
        trial = result.trials[index]
        score = "diverged" if trial.score is None else f"{100 * trial.score:.1f}"
        return f"{trial.options['lr']:g}: {score}" + " (chosen)" * (trial.options == result.chosen)

    trials = range(len(results[0].trials))
    rows = [[optimizer_label(result.recipe), *(cell(result, index) for index in trials)] for result in results]
    return Table("", ["Optimizer", *(f"Trial {index + 1}" for index in trials)], rows)


def _by_epoch(rivals: dict[str, Method]) -> Table:
    curves = {name: _curve(method, "val_union") for name, method in rivals.items()}
    rows = [[whole(epoch), *map(percent, row)] for epoch, row in enumerate(zip(*curves.values(), strict=True), 1)]
    return Table("", ["Epoch", *curves], rows)


def _fast_against_autoattack(fast: Board, full: Board) -> Table:
    """Both suites take the first test images, so the longer record's masks cover the shorter one's."""
    longer, rows = {record.model.weights_sha256: record for record in fast.ranked}, []
    for record in sorted(full.ranked, key=lambda record: record.model.name):
        for norm, outcomes in record.headline.items():
            ours = longer[record.model.weights_sha256].masks[norm] & (1 << record.samples) - 1
            theirs = outcomes.attacks["autoattack"]
            counts = (whole(mask.bit_count()) for mask in (ours, theirs, ours & ~theirs))
            rows.append([record.model.name, label(norm), *counts])
    return Table("", ["Run", "Norm", "Fast", "AutoAttack", "Broken only by AutoAttack"], rows)


def _single_models(ours: Record, paper: Table) -> Table:
    metrics = ("clean", "linf", "l2", "l1", "union")
    measured = [percent(ours.masks[metric].bit_count() / ours.samples) for metric in metrics]
    cost = f"{ours.model.parameters / 1e6:.1f} M parameters, {ours.training.recipe['epochs']} epochs of single steps"
    rows = [[ours.model.name, "measured", *measured, cost]]
    rows += [
        [f"The paper's {row[1]}", "reported", *row[2:7], "11 M parameters, 100 epochs of APGD"]
        for row in paper.rows
        if row[0] == "L∞+L1" and row[1] in ("SGD", "Muon")
    ]
    rows += [["RAMP", "reported", "81.2", *[NONE] * 3, "44.6", "11 M parameters, 80 epochs of APGD in two norms"]]
    return Table("", ["Model", "Figures", *map(label, metrics), "Training"], rows)


def _second_opinions(fast: Record, others: list[Record]) -> Table:
    rows = []
    for other in others:
        for norm in other.headline:
            ours, theirs = fast.masks[norm] & (1 << other.samples) - 1, other.masks[norm]
            counts = (whole(mask.bit_count()) for mask in (ours, theirs, ours & ~theirs))
            rows.append([other.protocol.suite, label(norm), *counts])
    return Table("", ["Suite", "Norm", "Fast", "That suite", "Broken only by that suite"], rows)


def headline(report: Report) -> str:
    return _shown(seeds_table(report.boards[0], "best"))


def render(report: Report) -> str:
    fast, full = report.boards
    rivals = {method.label: method for method in sorted(methods(fast), key=lambda method: method.label)}
    tuning = [TuningResult.load(path) for path in sorted(TRACK.glob("tuning/*.json"))]
    paper = paper_tables()["1"]

    suites = ("fast-2000", "apgd-100", "autoattack-100")
    quick, *checks = (Record.load(SINGLE_MODELS / f"cifar10-quick-{suite}.json") for suite in suites)

    def gap(other: str, metric: str) -> str:
        pair = rivals["Muon"], rivals[other]
        ours, theirs = (fmean(method.shares("best", metric)) for method in pair)
        p_value = p_methods_differ(*(method.masks("best", metric) for method in pair))
        return f"{100 * (ours - theirs):+.1f} points ({'p < 0.001' if p_value < 0.001 else f'p = {p_value:.2g}'})"

    def passes(other: str) -> int:
        """The first epoch at which Muon's validation union is at least the other's highest."""
        bar = max(_curve(rivals[other], "val_union"))
        return next(epoch for epoch, value in enumerate(_curve(rivals["Muon"], "val_union"), 1) if value >= bar)

    def conditions(name: str) -> str:
        values = [record.training.history["condition_mean"][-1] for record in rivals[name].records["last"]]
        return f"{fmean(values):.0f} ({min(values):.0f} to {max(values):.0f})"

    shapes = (grids.autoattack_tables, grids.white_box_tables, grids.transfer_tables)
    environment = Environment(loader=FileSystemLoader(HOME), undefined=StrictUndefined, keep_trailing_newline=True)
    return environment.get_template("page.md.j2").render(
        best=headline(report),
        last=_shown(seeds_table(fast, "last")),
        runs=_shown(leaderboard_table(fast)),
        full=[_shown(table) for table in (leaderboard_table(full), *(t for shape in shapes for t in shape(full)))],
        fast_against_autoattack=grid(_fast_against_autoattack(fast, full)),
        tuning=grid(_tuning_table(tuning)),
        tuning_warnings=[warning for result in tuning for warning in result.warnings],
        by_epoch=grid(_by_epoch(rivals)),
        paper=grid(replace(paper, rows=[row for row in paper.rows if row[0] == "L∞+L1"])),
        paper_note=paper.notes[0],
        single_models=grid(_single_models(quick, paper)),
        second_opinions=grid(_second_opinions(quick, checks)),
        published_models=grid(published_models.table()),
        gap=gap,
        passes=passes,
        conditions=conditions,
    )


def load() -> Report:
    return Report(collect([TRACK]))


if __name__ == "__main__":
    report = load()
    (HOME / "README.md").write_text(render(report), "utf-8")
    for name, _, png, _ in draw_all(report):
        if name in FIGURES:
            (HOME / f"{name}.png").write_bytes(png)
