"""Why a model gets so few images right. Plain causes are tried on a few images; one that fits is named, not applied."""

import shlex
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from muonbench.data.catalog import DATASETS, usual_class_names
from muonbench.data.class_names import numbers_in
from muonbench.data.images import Split
from muonbench.data.label_checks import advice_to_count_from, doubt_about_labels
from muonbench.errors import some
from muonbench.findings import Findings, gives_one_answer
from muonbench.formats.columns import FIRST
from muonbench.formats.manifest import Manifest
from muonbench.importing.other_inputs import other_inputs
from muonbench.importing.pixel_range import require_fitting_range
from muonbench.importing.trial import Trial, open_trial
from muonbench.models.black_box import black_box_in
from muonbench.models.classifier import Classifier
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.randomness import all_forked

_LOW_ACCURACY = 0.85
_LEAST_GAIN = 0.1
_LEAST_SKILL = 0.45
"""An explanation must take the accuracy this share of the way from chance to 100%."""
_SIGNIFICANCE = 0.02
_MOST_UNNAMED = 3
"""A list of class names is spelt out if it needs no more than so many names for outputs that the data lacks."""


class _Explanation(NamedTuple):
    cause: str
    remedy: str
    flag: str
    right: Tensor
    """For each image of the sample, whether the model gets it right once the cause is mended."""


def _is_convincing(trial: Trial, right: Tensor) -> bool:
    """Whether these answers are good, and better than the present ones by more than luck."""
    labels = trial.images.labels.tolist()
    chance = max(Counter(labels).values()) / len(labels)
    return (
        trial.luck(right) <= _SIGNIFICANCE
        and int(right.sum() - trial.right.sum()) >= _LEAST_GAIN * len(labels)
        and float(right.float().mean()) >= chance + _LEAST_SKILL * (1 - chance)
        and not gives_one_answer(right.tolist(), labels)
    )


def _other_numberings(trial: Trial, data: Split, classes: int) -> Iterator[_Explanation]:
    """The numbers that the data gives its classes may be the model's outputs, counted from 0, 1 or −1."""
    numbers = data.class_numbers()
    for first in (0, 1, -1):
        outputs = {label: number - first for label, number in numbers.items()}
        present = [outputs.get(label, -1) for label in data.images.labels.unique().tolist()]
        if min(present) < 0 or max(present) >= classes:
            continue
        if len({output - label for label, output in outputs.items()}) > 1:
            cause = f"The model's outputs seem to be in the numeric order of the classes, counted from {first}"
            cause += ", and not in their text order" if data.sorted_classes else ""
        elif first < 0:
            cause = "The labels seem to be shifted by one, as if the model's first output were for a background"
        else:
            cause = f"The labels seem to be shifted by one, as they count from {first}"
        remedy = advice_to_count_from(data, first)
        if data.sorted_classes and data.source:
            remedy += " or, for any data, import the model with --class-names in that order"
        yield _Explanation(cause, remedy, "labels", trial.right_under(outputs))


def _usual_outputs(trial: Trial, present: list[int]) -> dict[int, int] | None:
    """For each label, the output that most of its images get, if the sample shows another one for each."""
    outputs = {}
    for label in present:
        votes = Counter(trial.predicted[trial.images.labels == label].tolist()).most_common(1)
        if not votes or votes[0][1] < 2:
            return None
        outputs[label] = votes[0][0]
    return outputs if len(set(outputs.values())) == len(outputs) else None


def _names_in_the_data(data: Split) -> list[str]:
    """By label, what the data itself calls each class. Where that is a bare number, `class_names` are the model's."""
    if data.source in DATASETS or not data.source:
        return data.class_names or usual_class_names(data.source) or []
    numbers = data.class_numbers()
    has_names = data.sorted_classes or (
        data.numbers is not None and (not numbers or numbers_in(data.class_names or []))
    )
    if data.class_names and has_names:
        return data.class_names
    return [str(numbers.get(label, label)) for label in range(1 + max(numbers))]


def _advice_to_reorder(outputs: dict[int, int], data: Split, classes: int, manifest: Manifest | None) -> str:
    names = _names_in_the_data(data)
    if not (manifest and manifest.is_imported and len(names) > max(outputs)) or FIRST in data.columns:
        return f"Renumber the labels: {', '.join(f'{label} to {output}' for label, output in outputs.items())}"
    by_output = {output: names[label] for label, output in outputs.items()}
    spare = [name for name in names if name not in by_output.values()]
    if classes - len(by_output) - len(spare) > _MOST_UNNAMED or any("," in name for name in names):
        places = some([f"{name!r} is output {output}" for output, name in sorted(by_output.items())])
        return f"Import the model with --class-names FILE, with a line for each of its {classes} outputs: {places}"
    ordered = [by_output.get(output) or (spare.pop(0) if spare else f"unused-{output}") for output in range(classes)]
    return f"Import the model with --class-names {shlex.quote(','.join(ordered))}"


def _other_orders(trial: Trial, data: Split, classes: int, manifest: Manifest | None) -> Iterator[_Explanation]:
    """Orders that no number explains: sorted as text, sorted as numbers, and whichever the answers themselves show."""
    present = data.images.labels.unique().tolist()
    numbers = data.class_numbers()
    orders = {
        "the text order of the classes' numbers": sorted(numbers, key=lambda label: str(numbers[label])),
        "the numeric order of the classes, and not their text order": sorted(numbers, key=numbers.__getitem__),
    }
    candidates = {
        order: {label: output for output, label in enumerate(labels)}
        for order, labels in orders.items()
        if len(labels) == classes
    }
    outputs = _usual_outputs(trial, present)
    if outputs and max(outputs.values()) < classes:
        candidates["another order than the labels"] = outputs
    for order, outputs in candidates.items():
        remedy = _advice_to_reorder(outputs, data, classes, manifest)
        yield _Explanation(f"The model's outputs seem to be in {order}", remedy, "labels", trial.right_under(outputs))


def _explanations(trial: Trial, data: Split, classes: int, manifest: Manifest | None) -> Iterator[_Explanation]:
    """The plainest come first."""
    yield from _other_numberings(trial, data, classes)
    # A predict function has been promised the images as they are, and each query may cost its owner.
    for other in () if black_box_in(trial.network) else other_inputs(trial.preprocessing, data, manifest):
        right = trial.right_with(other.preprocessing)
        if right is not None:
            yield _Explanation(f"The model seems to take {other.description}", other.remedy, "clean", right)
    yield from _other_orders(trial, data, classes, manifest)


@torch.no_grad()
def explain_low_accuracy(model: nn.Module, data: Split, classes: int, device: torch.device) -> Findings:
    """A warning that names the cause and its remedy, if one fits. `model` is in eval mode, and on `device`."""
    findings = Findings()
    manifest = model.manifest if isinstance(model, Classifier) else None
    with all_forked(device, "diagnosis"), true_fp32(device):
        trial = open_trial(model, data, device)
        if trial.right.float().mean() > 1 - _LEAST_GAIN:
            return findings
        fitting = [each for each in _explanations(trial, data, classes, manifest) if _is_convincing(trial, each.right)]
    if fitting:
        count = len(trial.images)
        nearly_best = max(int(each.right.sum()) for each in fitting) - count // 40
        found = next(each for each in fitting if int(each.right.sum()) >= nearly_best)
        evidence = f"that gets {int(found.right.sum())} of {count} images right, against {int(trial.right.sum())} now"
        findings.warn(found.flag, f"{found.cause}: {evidence}. {found.remedy}")
    return findings


def diagnose(
    model: nn.Module, data: Split, classes: int, device: torch.device, accuracy: float | None = None
) -> Findings:
    """Whether `model` and the labels of `data` belong together. `accuracy` is the model's there, if that is known."""
    require_fitting_range(model, data, device)
    is_low = accuracy is None or accuracy < _LOW_ACCURACY
    findings = explain_low_accuracy(model, data, classes, device) if is_low else Findings()
    doubt = doubt_about_labels(data, classes)
    if doubt and "labels" not in findings.flags:
        findings.warn("labels", doubt)
    return findings
