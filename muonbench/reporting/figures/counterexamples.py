"""Sheets of counterexamples: each image above its attacked version and the change between them."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.figure import SubFigure
from safetensors import SafetensorError, safe_open

from muonbench.errors import MuonbenchError, brief
from muonbench.formats.counterexamples import saved_folder
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat
from muonbench.reporting.figures.style import PAGE_INCHES, STYLE, StyledFigure
from muonbench.reporting.report import Report
from muonbench.reporting.table import renamed

log = logging.getLogger(__name__)

EXAMPLES = 8
"""So many fit across a page."""
_MOST_SHEETS = 4
_TITLE_LENGTH = 15


class Example(NamedTuple):
    sample: int
    clean: np.ndarray
    attacked: np.ndarray
    """Both images are (channels, height, width), in [0,1]."""


@dataclass
class Sheet:
    record: Record
    examples: Mapping[Threat, Sequence[Example]]
    name: str = "counterexamples"
    caption: str = ""

    @matplotlib.rc_context(STYLE)
    def figure(self) -> StyledFigure:
        columns = max(EXAMPLES, *map(len, self.examples.values()))
        size = (PAGE_INCHES * columns / EXAMPLES, 2.85 * len(self.examples))
        figure = StyledFigure(size, layout="constrained")
        parts = figure.subfigures(len(self.examples), squeeze=False).flat
        for part, threat in zip(parts, self.examples, strict=True):
            self._draw(part, threat, columns)
        return figure

    def _draw(self, part: SubFigure, threat: Threat, columns: int) -> None:
        data = self.record.data
        predicted = next(entry for entry in self.record.outcomes if entry.threat == threat).predicted_by_sample
        part.suptitle(str(threat), x=0.01, horizontalalignment="left", fontweight="bold")
        for column, (sample, clean, attacked) in enumerate(self.examples[threat]):
            change = attacked - clean
            truth = data.class_name(data.labels[sample]) if data.labels else ""
            rows = (
                ("Clean", f"#{data.position(sample)} {truth}", clean),
                ("Attacked", f"→ {data.class_name(predicted[sample])}" if sample in predicted else "", attacked),
                ("Change", "", 0.5 + change / (2 * np.abs(change).max() + 1e-12)),
            )
            for row, (name, title, image) in enumerate(rows):
                axes = part.add_subplot(len(rows), columns, row * columns + column + 1)
                axes.imshow(image.transpose(1, 2, 0) if len(image) == 3 else image[0], cmap="gray", vmin=0, vmax=1)
                axes.set(xticks=[], yticks=[], ylabel="" if column else name, frame_on=False)
                axes.set_title(title if len(title) <= _TITLE_LENGTH else f"{title[: _TITLE_LENGTH - 1]}…", pad=2)


def _saved_examples(folder: Path, threat: Threat, samples: int) -> Iterator[Example]:
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "np") as file:
                if Threat.from_header(file.metadata()) == threat:
                    ids, clean, attacked = (file.get_tensor(name) for name in ("ids", "clean", "adversarial"))
                    found = (Example(*each) for each in zip(ids.tolist(), clean, attacked, strict=True))
                    yield from (example for example in found if 0 <= example.sample < samples)
        except (SafetensorError, OSError, KeyError, TypeError, ValueError, MuonbenchError) as error:
            log.warning("%s is damaged and is not shown (%s).", path, brief(error))


def sheets(report: Report) -> Iterator[Sheet]:
    """The sheets of the counterexamples that `attack --save-adversarial` kept."""
    folders = ((saved_folder(path, record), record) for path, record in report.sources.records.items())
    kept = [(folder, record) for folder, record in folders if folder]
    for number, (folder, record) in enumerate(kept[:_MOST_SHEETS], 1):
        found = {
            threat: examples
            for threat in record.threats
            if (examples := list(islice(_saved_examples(folder, threat, record.samples), EXAMPLES)))
        }
        if found:
            name = renamed(record.model.name, report.names)
            caption = f"Counterexamples of {name}. Each change is scaled to full contrast."
            yield Sheet(record, found, f"counterexamples-{number}", caption)
