"""`muonbench show`: the page about one model, or about its change from a baseline."""

import re
from collections.abc import Iterator
from functools import reduce
from operator import and_, or_
from pathlib import Path

import torch

from muonbench.audit.cards import IMAGES, Break, Card, add_breaks, card_of, example_at
from muonbench.audit.model_page import ModelPage, fooled_by_radius
from muonbench.audit.options import ShowOptions
from muonbench.audit.pictures import data_url
from muonbench.audit.reopened import Reopened
from muonbench.data.catalog import usual_class_names
from muonbench.errors import MuonbenchError
from muonbench.formats.masks import members
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat
from muonbench.gate.baselines import require_comparable
from muonbench.gate.thresholds import project_thresholds
from muonbench.outputs import FileKind, FolderKind, writing
from muonbench.reporting.formats.html import MODEL_PAGE_SIGNATURE, templates
from muonbench.reporting.leaderboard import checkpoint_name
from muonbench.runtime.device import Runtime
from muonbench.runtime.randomness import generator
from muonbench.store import write_atomic

PAGE = "index.html"
_MOST_CARDS = 300
_PICTURE_BYTES = 8_500_000
"""What the cards' pictures may take by default, so that the whole page can be mailed."""


def _unlisted_images(folder: Path) -> list[Path]:
    """A folder from before the listings has an empty mark instead."""
    mark = folder / ".muonbench-show"
    images = [path for path in folder.glob("*.png") if re.fullmatch(r"\d+-.+-[\w.+-]+\.png", path.name)]
    return [mark, *images] if mark.is_file() else []


_PAGE_FILE = FileKind("an earlier page: `show` did not write it", MODEL_PAGE_SIGNATURE)
_IMAGE_FOLDER = FolderKind("an image of an earlier page", _unlisted_images)


def _examples_by_radius(reopened: Reopened) -> Iterator[tuple[Threat, Break | None]]:
    """At each radius of a curve, one of the images that last fell before it."""
    record = reopened.record
    for norm in record.headline:
        before = 0
        for threat, fooled in fooled_by_radius(record, norm).items():
            fallen = members(fooled & ~before)
            before = fooled
            if distances := record.distance.get(norm):
                fallen.sort(key=lambda sample: abs(distances[sample] - 0.8 * float(threat.radius)))
            yield threat, example_at(reopened, threat, fallen[:4]) if fallen else None


def _default_limit(record: Record, shape: tuple[int, int, int]) -> int:
    """So many cards fit even if every picture is noise, which compresses worst."""
    noise = torch.rand(shape, generator=generator("page"))
    largest = max(len(data_url(noise)), len(data_url(noise.round())))
    pictures = 1 + bool(record.protocol.mask) + 2 * len(record.threats)
    return max(1, min(_MOST_CARDS, _PICTURE_BYTES // (pictures * largest)))


def _model_page(path: Path, options: ShowOptions) -> ModelPage:
    record = Record.load(path)
    baseline = Record.load(options.baseline) if options.baseline else None
    if baseline:
        require_comparable(record, baseline)
    return ModelPage(record, baseline, options.over(project_thresholds(path)), path)


def show(path: Path, out: Path, options: ShowOptions, runtime: Runtime) -> tuple[Path, list[Card], int]:
    """The page, its cards, and the number of broken samples, of which it shows at most `options.limit`."""
    page = _model_page(path, options)
    record = page.record
    if out.exists() and not out.is_dir():
        raise MuonbenchError(f"{out} is a file: give a folder as --out")
    _PAGE_FILE.require_replaceable(out / PAGE)
    _IMAGE_FOLDER.require_replaceable(out / IMAGES)
    reopened = Reopened(path, record, options, runtime)
    if not record.data.class_names and reopened.subject.manifest:  # Version 1 has no names.
        record.data.class_names = reopened.subject.manifest.class_names or usual_class_names(reopened.data.source)

    new = reduce(or_, (difference.lost for difference in page.differences), 0)
    broken = record.correct & ~reduce(and_, (record.metrics[name].mask for name in record.robust_accuracy))
    # An image that has lost only its certificate, or some of its distance, has no counterexample to show.
    new &= broken | ~record.correct
    samples = [*members(new), *members(broken & ~new)]
    limit = options.limit or _default_limit(record, reopened.data.images.shape)
    cards = [card_of(reopened, sample, bool(new >> sample & 1)) for sample in samples[:limit]]
    files = add_breaks(reopened, cards)
    template = templates().get_template("show.html")
    html = template.render(
        title=f"Robustness of {checkpoint_name(record)}",
        record=record,
        page=page,
        cards=cards,
        total=len(samples),
        new=new.bit_count() if page.baseline else None,
        examples=dict(_examples_by_radius(reopened)),
    )
    with writing() as output:
        folder = output.folder(out / IMAGES, _IMAGE_FOLDER)
        for name, content in files.items():
            write_atomic(folder / name, content)
        output.file(out / PAGE, html, _PAGE_FILE)
    return out / PAGE, cards, len(samples)
