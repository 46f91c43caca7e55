"""Sheets of the counterexamples that `attack --save-adversarial` kept."""

import logging
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from safetensors import SafetensorError, safe_open

from muonbench.errors import MuonbenchError, brief
from muonbench.formats.counterexamples import saved_folder
from muonbench.formats.threat import Threat
from muonbench.reporting.figures.style import Figures
from muonbench.reporting.report import Report

log = logging.getLogger(__name__)

_SHEETS, _EXAMPLES = 4, 8


def _examples(folder: Path, threat: Threat) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    for path in sorted(folder.glob("*.safetensors")):
        try:
            with safe_open(path, "np") as file:
                if Threat.from_header(file.metadata()) == threat:
                    ids, clean, moved = (file.get_tensor(name) for name in ("ids", "clean", "adversarial"))
                    yield from zip(ids.tolist(), clean, moved, strict=True)
        except (SafetensorError, OSError, KeyError, TypeError, ValueError, MuonbenchError) as error:
            log.warning("%s is damaged and is not shown (%s).", path, brief(error))


def draw(report: Report) -> Figures:
    folders = ((saved_folder(path, record), record) for path, record in report.sources.records.items())
    kept = [(folder, record) for folder, record in folders if folder]
    for number, (folder, record) in enumerate(kept[:_SHEETS], 1):
        found = {t: own for t in record.threats if (own := list(islice(_examples(folder, t), _EXAMPLES)))}
        if not found:
            continue
        figure = Figure((6.75, 2.7 * len(found)), layout="constrained")
        for part, (threat, own) in zip(figure.subfigures(len(found), squeeze=False).flat, found.items(), strict=True):
            part.suptitle(str(threat))
            for column, (sample, clean, moved) in enumerate(own):
                change = 0.5 + (moved - clean) / (2 * np.abs(moved - clean).max() + 1e-12)
                for row, (name, image) in enumerate({"Clean": clean, "Attacked": moved, "Change": change}.items()):
                    axes = part.add_subplot(3, _EXAMPLES, row * _EXAMPLES + column + 1)
                    axes.imshow(image.transpose(1, 2, 0) if len(image) == 3 else image[0], cmap="gray", vmin=0, vmax=1)
                    axes.set(xticks=[], yticks=[], title="" if row else f"#{sample}", ylabel="" if column else name)
        caption = f"Counterexamples of {record.model.name}. Each change is scaled to full contrast."
        yield f"counterexamples-{number}", caption, figure
