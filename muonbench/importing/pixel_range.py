"""A float ONNX file does not say what pixels it takes. It gets [0,1] only while the labelled images bear that out.

A network that was trained on a wider range is moved less by the same change in [0,1], and so would look more robust.
"""

import torch
from torch import nn

from muonbench.data.images import Split
from muonbench.errors import MuonbenchError
from muonbench.importing.other_inputs import other_normalisations
from muonbench.importing.trial import MOST_SAMPLES, open_trial
from muonbench.models.classifier import Classifier
from muonbench.runtime.backends import true_fp32

_MOST_LUCK = 0.13
"""Three images that are mended against none that is broken are enough, since a needless refusal costs only a flag."""


@torch.no_grad()
def require_fitting_range(model: nn.Module, data: Split, device: torch.device) -> None:
    """Refuses such a file if another usual range gets more of the images right, however good [0,1] is."""
    manifest = model.manifest if isinstance(model, Classifier) else None
    if not (manifest and manifest.unstated_pixels):
        return
    trial = open_trial(model, data, device, MOST_SAMPLES)
    with true_fp32(device):
        others = [] if trial.right.all() else other_normalisations(trial.preprocessing, data, manifest)
        tried = [(other, trial.right_with(other.preprocessing)) for other in others]
    better = [
        (other, int(right.sum())) for other, right in tried if right is not None and trial.luck(right) <= _MOST_LUCK
    ]
    if better:
        best, count = max(better, key=lambda each: each[1])
        raise MuonbenchError(
            f"the ONNX file does not say what pixels it takes, and seems to take {best.description}: that gets {count}"
            f" of {len(trial.images)} images right, against {int(trial.right.sum())} in [0,1]. {best.remedy}, or with"
            " the --mean and --std that it was trained on. For [0,1], that is --std 1"
        )
