"""`muonbench show`: a page of the samples that broke, with their counterexamples."""

import base64
import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import reduce
from operator import and_, or_
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from muonbench.audit.options import ShowOptions
from muonbench.audit.reopened import Reopened
from muonbench.data.catalog import usual_class_names
from muonbench.errors import MuonbenchError
from muonbench.formats.masks import members
from muonbench.formats.record import Record
from muonbench.formats.threat import Threat
from muonbench.gate.check import require_comparable
from muonbench.reporting.formats.html import templates
from muonbench.runtime.device import Runtime
from muonbench.store import atomic_folder, slug, write_atomic
from muonbench.threats.lookup import threat_model

PAGE, IMAGES = "index.html", "counterexamples"
_MARK = ".muonbench-show"
"""An empty file by which `show` knows a folder of images as its own."""


@dataclass
class Break:
    threat: Threat
    predicted: str = ""
    """Empty if no counterexample was found again."""
    what: str = ""
    """What was done to the image."""
    image: str = ""
    change: str = ""
    caption: str = ""
    file: str = ""
    fools_at_8_bits: bool = False
    admissible_at_8_bits: bool = False


@dataclass
class Card:
    sample: int
    name: str
    truth: str
    predicted: str
    is_new: bool
    misclassified: bool
    clean: str
    breaks: list[Break] = field(default_factory=list)
    corrupted: list["Corrupted"] = field(default_factory=list)


@dataclass
class Corrupted:
    title: str
    wrong: int
    versions: int
    examples: list[tuple[str, str]]
    """The mildest versions that the model gets wrong, each as a caption and an image."""


def _to_8_bits(image: Tensor) -> Tensor:
    return (255 * image).round().clamp(0, 255)


def _png(image: Tensor) -> bytes:
    """Channels that are no picture's are stacked as rows of grey."""
    pixels = _to_8_bits(image).byte()
    content = io.BytesIO()
    Image.fromarray((pixels.permute(1, 2, 0) if len(pixels) in (3, 4) else pixels.flatten(0, 1)).numpy()).save(
        content, "png"
    )
    return content.getvalue()


def _inline(image: Tensor) -> str:
    return base64.b64encode(_png(image)).decode()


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


def _counterexamples(reopened: Reopened, threat: Threat, samples: set[int]) -> dict[int, Tensor]:
    """The saved ones, and for the other samples those that `fast` or else the record's own attacks find again."""
    found = {
        sample: point
        for own, ids, points in reopened.saved_counterexamples()
        for sample, point in zip(ids.tolist(), points, strict=True)
        if own == threat and sample in samples
    }
    seed = reopened.record.protocol.seed
    for attempt in range(2):
        if missing := sorted(samples - set(found)):
            own = list(reopened.own_attacks(threat).values()) if attempt else []
            search = {"suite": "fast", "attacks": own, "seed": (seed + attempt) % 2**63, "save_adversarial": True}
            for _, places, points in reopened.attack(threat, torch.tensor(missing), **search)[1].counterexamples():
                found |= {missing[place]: point for place, point in zip(places.tolist(), points, strict=True)}
    return found


def _describe(reopened: Reopened, card: Card, threat: Threat, point: Tensor, folder: Path) -> Break:
    record, model, ids = reopened.record, threat_model(threat), torch.tensor([card.sample])
    clean, label = reopened.data.images.take(ids)[0], int(reopened.data.images.labels[card.sample])
    versions = torch.stack([point, _to_8_bits(point) / 255])
    logits, admissible = reopened.logits(versions), bool(model.contains(clean[None], versions[1:]))
    harmless = (label, record.protocol.reject_class)
    # The best wrong class: a counterexample right at the boundary may round either way in this pass.
    predicted = next(each for each in logits[0].argsort(descending=True).tolist() if each not in harmless)
    change, caption = model.change(clean, point)
    file = f"{IMAGES}/{card.sample}-{slug(Path(card.name).stem)}-{slug(threat.norm)}.png"
    write_atomic(folder / Path(file).name, _png(point))
    pictures = _inline(point), _inline(change), caption
    still = int(logits[1].argmax()) not in harmless
    return Break(
        threat, record.data.class_name(predicted), model.describe(clean, point), *pictures, file, still, admissible
    )


def _corrupted(reopened: Reopened, sample: int) -> Iterator[Corrupted]:
    for average in reopened.record.averages:
        parts, examples = reopened.evaluation.versions[average.threat].parts, []
        wrong = sorted(
            (name for name, mask in average.parts.items() if not mask >> sample & 1), key=lambda name: name[-1]
        )
        for name in wrong[:2]:
            image = parts[name].take(torch.tensor([sample]))
            taken = reopened.record.data.class_name(int(reopened.logits(image).argmax()))
            examples.append((f"{name.replace('/', ', severity ')}: {taken}", _inline(image[0])))
        if wrong:
            yield Corrupted(average.title, len(wrong), len(parts), examples)


def _card(reopened: Reopened, sample: int, is_new: bool) -> Card:
    data, images = reopened.record.data, reopened.data.images
    clean, name = images.take(torch.tensor([sample])), images.names[sample] if images.names else f"sample {sample}"
    truth, predicted = (data.class_name(int(each)) for each in (images.labels[sample], reopened.logits(clean).argmax()))
    return Card(sample, name, truth, predicted, is_new, not reopened.record.correct >> sample & 1, _inline(clean[0]))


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
    cards = [_card(reopened, sample, bool(new >> sample & 1)) for sample in samples[: options.limit]]
    for card in cards:
        card.corrupted = list(_corrupted(reopened, card.sample))
    with atomic_folder(out / IMAGES) as folder:
        write_atomic(folder / _MARK, "")
        for entry in record.headline.values():
            fooled = [card for card in cards if entry.fooled >> card.sample & 1]
            found = _counterexamples(reopened, entry.threat, {card.sample for card in fooled})
            for card in fooled:
                point = found.get(card.sample)
                own = Break(entry.threat) if point is None else _describe(reopened, card, entry.threat, point, folder)
                card.breaks.append(own)
    facts = {"record": record, "cards": cards, "total": len(samples), "new": new.bit_count() if baseline else None}
    page = templates().get_template("show.html").render(title=f"What broke {record.model.name}", **facts)
    write_atomic(out / PAGE, page)
    return out / PAGE, cards, len(samples)
