"""The figures of a report. Each is drawn only where the sources have its data."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from muonbench.reporting.figures import accuracy, counterexamples, curves, tuning
from muonbench.reporting.figures.counterexamples import Sheet
from muonbench.reporting.figures.plots import Plot
from muonbench.reporting.figures.style import SIGNATURE as SIGNATURE
from muonbench.reporting.report import Report


class Drawn(NamedTuple):
    name: str
    caption: str
    content: bytes


def plots(report: Report) -> Iterator[Plot]:
    """The name of an unreliable model carries its flags, so its legend stays even if it has only that entry."""
    has_flags = any(record.unreliable for record in report.sources.records.values())
    for module in (accuracy, curves, tuning):
        for plot in module.plots(report):
            if plot.panels:
                yield replace(plot, names=report.names, always_legend=has_flags)


def draw_all(report: Report, form: str = "png") -> list[Drawn]:
    figures: list[Plot | Sheet] = [*plots(report), *counterexamples.sheets(report)]
    return [Drawn(each.name, each.caption, each.figure().content(form)) for each in figures]
