"""The samples that broke, each with its counterexamples as pictures and as files."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from muonbench.attacks.eight_bits import rounded, search_grid
from muonbench.audit.pictures import data_url, dimmed, png
from muonbench.audit.reopened import Reopened
from muonbench.evaluation.blocks import BlockRunner
from muonbench.formats.threat import Threat
from muonbench.store import slug
from muonbench.threats.lookup import threat_model
from muonbench.threats.spatial import Spatial

IMAGES = "counterexamples"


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
    """Empty if no 8-bit image was found that fools the model."""
    truth: str = ""


@dataclass
class Card:
    sample: int
    name: str
    truth: str
    predicted: str
    is_new: bool
    misclassified: bool
    clean: str
    mask: str
    """The image, dimmed where it may not change. Empty without a mask."""
    breaks: list[Break] = field(default_factory=list)
    corrupted: list["Corrupted"] = field(default_factory=list)


@dataclass
class Corrupted:
    title: str
    wrong: int
    versions: int
    examples: list[tuple[str, str]]
    """The mildest versions that the model gets wrong, each as a caption and an image."""


def _counterexamples(reopened: Reopened, threat: Threat, samples: set[int]) -> dict[int, Tensor]:
    """The saved counterexamples. The other samples are attacked again: by `fast`, then by the record's attacks."""
    found = {
        sample: point
        for saved, ids, points in reopened.saved_counterexamples()
        for sample, point in zip(ids.tolist(), points, strict=True)
        if saved == threat and sample in samples
    }
    seed = reopened.record.protocol.seed
    for attempt in range(2):
        if missing := sorted(samples - set(found)):
            attacks = list(reopened.recorded_attacks(threat).values()) if attempt else []
            search = {"suite": "fast", "attacks": attacks, "seed": (seed + attempt) % 2**63, "save_adversarial": True}
            for _, places, points in reopened.attack(threat, torch.tensor(missing), **search)[1].counterexamples():
                found |= {missing[place]: point for place, point in zip(places.tolist(), points, strict=True)}
    return found


def _at_8_bits(reopened: Reopened, runner: BlockRunner, threat: Threat, found: dict[int, Tensor]) -> dict[int, Tensor]:
    """For those samples that have one: a counterexample that an image file holds exactly."""
    files: dict[int, Tensor] = {}
    for ids in torch.tensor(list(found)).split(runner.block) if found else ():
        arena = runner.arena(threat, ids)
        points = torch.stack([found[each] for each in ids.tolist()])
        valid = search_grid(arena, points.flatten(1).to(arena.x)).cpu()
        images = arena.counterexamples.cpu().view_as(points)
        if isinstance(arena.threat_model, Spatial):  # No turned image lies on the grid, so its file is the nearest.
            images = rounded(points)
            pairs = zip(reopened.logits(images).argmax(1).tolist(), arena.labels.tolist(), strict=True)
            valid = torch.tensor([runner.model.criterion.counts(label, taken) for taken, label in pairs])
        files |= dict(zip(ids[valid].tolist(), images[valid], strict=True))
    return files


def _describe(reopened: Reopened, sample: int, threat: Threat, point: Tensor) -> Break:
    record = reopened.record
    images = reopened.data.images
    model = threat_model(threat)
    clean = images.take(torch.tensor([sample]))[0]
    label = int(images.labels[sample])
    # The best wrong class: a counterexample right at the boundary may round either way in this pass.
    order = reopened.logits(point[None])[0].argsort(descending=True).tolist()
    predicted = next(each for each in order if record.protocol.criterion.counts(label, each))
    change, caption = model.change(clean, point)
    return Break(
        threat,
        predicted=record.data.class_name(predicted),
        what=model.describe(clean, point),
        image=data_url(point),
        change=data_url(change),
        caption=caption,
        truth=record.data.class_name(label),
    )


def add_breaks(reopened: Reopened, cards: list[Card]) -> dict[str, bytes]:
    """Give each card a break for each threat that fooled it. Returns the image files that they link to, by name."""
    files = {}
    for entry in reopened.record.headline.values():
        fooled = [card for card in cards if entry.fooled >> card.sample & 1]
        if not fooled:
            continue
        found = _counterexamples(reopened, entry.threat, {card.sample for card in fooled})
        with reopened.evaluation.prepared() as (runner, *_):
            exact = _at_8_bits(reopened, runner, entry.threat, found)
        for card in fooled:
            point = exact.get(card.sample, found.get(card.sample))
            shown = Break(entry.threat) if point is None else _describe(reopened, card.sample, entry.threat, point)
            if card.sample in exact:
                name = f"{card.sample}-{slug(Path(card.name).stem[:40])}-{slug(entry.norm[:20])}.png"
                shown.file = f"{IMAGES}/{name}"
                files[name] = png(exact[card.sample])
            card.breaks.append(shown)
    return files


def example_at(reopened: Reopened, threat: Threat, fallen: list[int]) -> Break | None:
    """A counterexample of the first of these samples for which one is found within the threat."""
    _, evaluation = reopened.attack(threat, torch.tensor(fallen), attacks=["race"], save_adversarial=True)
    first_block = next(evaluation.counterexamples(), None)
    if first_block is None:
        return None
    _, places, points = first_block
    return _describe(reopened, fallen[int(places[0])], threat, points[0])


def _corrupted(reopened: Reopened, sample: int) -> Iterator[Corrupted]:
    for average in reopened.record.averages:
        parts = reopened.evaluation.versions[average.threat].parts
        examples = []
        wrong = sorted(
            (name for name, mask in average.parts.items() if not mask >> sample & 1), key=lambda name: name[-1]
        )
        for name in wrong[:2]:
            image = parts[name].take(torch.tensor([sample]))
            taken = reopened.record.data.class_name(int(reopened.logits(image).argmax()))
            examples.append((f"{name.replace('/', ', severity ')}: {taken}", data_url(image[0])))
        if wrong:
            yield Corrupted(average.title, len(wrong), len(parts), examples)


def card_of(reopened: Reopened, sample: int, is_new: bool) -> Card:
    data = reopened.record.data
    images = reopened.data.images
    masks = reopened.data.masks
    ids = torch.tensor([sample])
    clean = images.take(ids)
    return Card(
        sample,
        name=images.names[sample] if images.names else f"sample {data.position(sample)}",
        truth=data.class_name(int(images.labels[sample])),
        predicted=data.class_name(int(reopened.logits(clean).argmax())),
        is_new=is_new,
        misclassified=not reopened.record.correct >> sample & 1,
        clean=data_url(clean[0]),
        mask=data_url(dimmed(clean[0], masks.take(ids)[0])) if masks else "",
        corrupted=list(_corrupted(reopened, sample)),
    )
