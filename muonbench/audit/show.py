"""`muonbench show`: the page about one model, or about its change from a baseline."""

from collections.abc import Iterator
from functools import reduce
from operator import and_, or_
from pathlib import Path

from muonbench.audit.cards import IMAGES, Break, Card, add_breaks, card_of, example_at
from muonbench.audit.options import ShowOptions
from muonbench.audit.reopened import Reopened
from muonbench.data.catalog import usual_class_names
from muonbench.errors import MuonbenchError
from muonbench.formats.masks import members
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat
from muonbench.gate.check import require_comparable
from muonbench.reporting.formats.html import templates
from muonbench.reporting.model_page import ModelPage, fooled_by_radius
from muonbench.reporting.summary import model_name
from muonbench.runtime.device import Runtime
from muonbench.store import atomic_folder, write_atomic

PAGE = "index.html"
_MARK = ".muonbench-show"
"""An empty file by which `show` knows a folder of images as its own."""


def _newly_broken(record: Record, baseline: Record | None) -> int:
    """Under any threat that both have, or without one."""
    if baseline is None:
        return 0
    require_comparable(record, baseline)
    before, new = {entry.threat: entry.survived for entry in baseline.outcomes}, baseline.correct & ~record.correct
    for entry in record.outcomes:
        new |= before.get(entry.threat, 0) & ~entry.survived
    for ours, theirs in zip(record.averages, baseline.averages, strict=True):
        new |= reduce(or_, (mask & ~ours.parts.get(name, 0) for name, mask in theirs.parts.items()))
    return new


def _examples_by_radius(reopened: Reopened) -> Iterator[tuple[Threat, Break | None]]:
    """At each radius of a curve, one of the images that last fell before it."""
    record = reopened.record
    for norm in record.headline:
        before = 0
        for threat, fooled in fooled_by_radius(record, norm).items():
            fallen, before = members(fooled & ~before), fooled
            if distances := record.distance.get(norm):
                fallen.sort(key=lambda sample: abs(distances[sample] - 0.8 * float(threat.radius)))
            yield threat, example_at(reopened, threat, fallen[:4]) if fallen else None


def show(path: Path, out: Path, options: ShowOptions, runtime: Runtime) -> tuple[Path, list[Card], int]:
    """The page, its cards, and the number of broken samples, of which it shows at most `options.limit`."""
    record, baseline = Record.load(path), Record.load(options.baseline) if options.baseline else None
    new, broken = (
        _newly_broken(record, baseline),
        record.correct & ~reduce(and_, (record.metrics[name].mask for name in record.robust_accuracy)),
    )
    if any((out / name).exists() for name in (PAGE, IMAGES)) and not (out / IMAGES / _MARK).exists():
        raise MuonbenchError(f"{out} has an {PAGE} or a folder {IMAGES} that `show` did not write: use another --out")
    reopened = Reopened(path, record, options, runtime)
    if not record.data.class_names and reopened.subject.manifest:  # Version 1 has no names.
        record.data.class_names = reopened.subject.manifest.class_names or usual_class_names(reopened.data.source)
    samples = [*members(new), *members(broken & ~new)]
    cards = [card_of(reopened, sample, bool(new >> sample & 1)) for sample in samples[: options.limit]]
    with atomic_folder(out / IMAGES) as folder:
        write_atomic(folder / _MARK, "")
        add_breaks(reopened, cards, folder)
    facts = {"record": record, "cards": cards, "total": len(samples), "new": new.bit_count() if baseline else None}
    facts |= {"page": ModelPage(record, baseline), "examples": dict(_examples_by_radius(reopened))}
    title = f"Robustness of {model_name(record)}"
    write_atomic(out / PAGE, templates().get_template("show.html").render(title=title, **facts))
    return out / PAGE, cards, len(samples)
