"""Whether a model's outputs jump, as they do at a router, a vote or a threshold. No gradient shows what lies beyond.

Segments that start at the images are cut into pieces, and the piece whose change is least like the others' is cut
again. On a continuous model that piece soon looks like its neighbours, whereas a jump keeps its size.
"""

from dataclasses import replace

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.losses import carlini_wagner
from muonbench.findings import Findings
from muonbench.formats.criterion import EVERY_MISTAKE
from muonbench.runtime.randomness import all_forked, generator

SMALLEST_JUMP = 0.08
"""As a share of the median margin. Rounding the input or the weights to eight bits stays under it."""
_PIECES = (8, 4, 4, 4, 4, 4)
"""The number of pieces in each round. The last piece is about a ten-thousandth of its segment."""
_REACH = 0.3
"""How far a segment that does not end at another image moves each pixel."""
_LEAST_MARGIN = 1e-3
"""As a share of the logits' size. Beside a smaller margin, float32's own steps would be jumps."""
_DEEPEST_MARGINS = 2.0
"""Logits are followed down to so many median margins under the highest, as lower ones decide nothing."""
_DEEPEST_LOG_PROBABILITY = 12.0
"""Rounding makes steps of its own in the logarithm of a smaller probability."""


def segments_from(model: AttackedModel, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Half lead to other images. The rest lead along a gradient's sign or along noise, which a detector looks for."""
    random = generator("jumps")
    numbers = torch.arange(count, device=x.device)
    start = x[numbers % len(x)]
    end = x[(numbers + 1 + 4 * (numbers // len(x))) % len(x)]
    signs = (torch.rand(start.shape, generator=random).to(x) - 0.5).sign()
    uphill = numbers[numbers % 4 == 1]
    classes = model.true_logits(start[uphill]).argmax(1)
    gradient = model.look(start[uphill], classes, carlini_wagner, classes).gradient.nan_to_num().sign()
    signs[uphill] = gradient.where(gradient != 0, signs[uphill])
    to_an_image = (numbers % 2 == 0) & (end != start).any(1)
    end = end.where(to_an_image[:, None], (start + _REACH * signs).clamp(0, 1))
    # Without this, a model that rounds its input would round many pixels of two 8-bit images at the same point.
    start, end = (each.lerp(torch.rand(each.shape, generator=random).to(x), 0.01) for each in (start, end))
    return start, end


def _logits(model: AttackedModel, points: Tensor) -> Tensor:
    """A randomised model gets the same random numbers for a row in every call."""
    if not model.eot:
        outputs = model.true_logits(points).float()
    else:
        with all_forked(points.device, "jumps"):
            outputs = model.true_logits(points).float()
    return outputs.clamp_min(1e-37).log() if model.probabilities else outputs


def _along(model: AttackedModel, start: Tensor, end: Tensor, places: Tensor) -> Tensor:
    """The logits (segments, places, classes) at these places between 0 and 1."""
    return torch.stack([_logits(model, start.lerp(end, column[:, None])) for column in places.T], 1)


def jump_sizes(model: AttackedModel, x: Tensor, segments: int) -> Tensor:
    """The jump that was found on each segment, as a share of the median margin on the flat images `x`, or 0."""
    start, end = segments_from(model, x, segments)
    clean = _logits(model, x)
    if model.eot and not torch.equal(clean, _logits(model, x)):  # Its randomness is of a kind that can't be held.
        return x.new_zeros(segments)
    highest = clean.topk(2).values
    size = 1.0 if model.probabilities else float(highest[:, 0].abs().max())
    margin = max(float((highest[:, 0] - highest[:, 1]).median()), _LEAST_MARGIN * size, 1e-30)
    depth = _DEEPEST_MARGINS * margin
    if model.probabilities:
        depth = min(depth, _DEEPEST_LOG_PROBABILITY)

    def leads(rows: Tensor, places: Tensor) -> Tensor:
        logits = _along(model, start[rows], end[rows], places)
        return (logits - logits.amax(2, keepdim=True)).clamp_min(-depth) / margin

    rows = torch.arange(segments, device=x.device)
    low = x.new_zeros(segments)
    length = 1.0
    at_the_ends = leads(rows, torch.stack([low, low + 1], 1))
    sizes = x.new_zeros(len(_PIECES), segments)
    for number, pieces in enumerate(_PIECES):
        length /= pieces
        inside = leads(rows, low[:, None] + length * torch.arange(1, pieces, device=x.device))
        values = torch.cat([at_the_ends[:, :1], inside, at_the_ends[:, 1:]], 1)
        changes = values.diff(dim=1)
        oddness = (changes - changes.median(1, keepdim=True).values).abs().amax(2).nan_to_num(0.0)
        sizes[number, rows], oddest = oddness.max(1)
        each = torch.arange(len(rows), device=x.device)
        at_the_ends = torch.stack([values[each, oddest], values[each, oddest + 1]], 1)
        low = low + length * oddest
        followed = sizes[number, rows] >= SMALLEST_JUMP / 2
        if not followed.any():
            break
        if not model.eot:  # A randomised model's rows must keep their places.
            rows, low, at_the_ends = (column[followed] for column in (rows, low, at_the_ends))
    kept_its_size = sizes[-1] >= sizes[-3] / 2
    return sizes[-1] * (kept_its_size & (sizes[-1] >= SMALLEST_JUMP))


def check_for_jumps(model: AttackedModel, x: Tensor, segments: int, findings: Findings) -> None:
    """With a twin, it is the twin that must be continuous: the model itself has been declared not to be."""
    source = replace(model.twin or model, criterion=EVERY_MISTAKE)
    sizes = source.with_enough_memory(lambda: jump_sizes(source, x, segments))
    if sizes.any():
        subject = "The outputs of the model that gives the gradients" if model.twin else "The model's outputs"
        findings.warn(
            "jumps",
            f"{subject} jump between nearly equal images, as at a router, a vote, an early exit or a threshold: on"
            f" {int(sizes.count_nonzero())} of {segments} paths, by up to {float(sizes.max()):.2g} times the usual lead"
            " of the top class. Gradients can't see past a jump. More attacks were added, but the true robustness may"
            " be lower. Attack each branch as a model of its own, or give a version without the jumps to"
            " --gradients-from.",
        )
