"""A model and a sample of images, on which other ways to prepare the images or to read the labels are tried."""

import math
from collections import Counter
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from muonbench.data.images import Images, Split
from muonbench.formats.manifest import Preprocessing
from muonbench.models.adapter import Adapter, adapt
from muonbench.models.classifier import Classifier, Normalize
from muonbench.models.state import state_kept
from muonbench.runtime.memory import default_batch_size
from muonbench.runtime.randomness import generator

_SAMPLES = 128
_OF_EACH_CLASS = 4
MOST_SAMPLES = 512
"""The sample grows to have `_OF_EACH_CLASS` images of every class, if that takes no more than these."""
_SCREENED = 16
_LEAST_MENDED = 1 / 4
"""Another input is first tried on so many misclassified images, and goes on only if it mends this share of them."""


def _sample(labels: Tensor, least: int) -> Tensor:
    """The ids of a few images, with the classes in turn, so that always giving the commonest class gains nothing."""
    shuffled = torch.randperm(len(labels), generator=generator("diagnosis"))[: 40 * MOST_SAMPLES]
    seen = Counter[int]()
    turns = []
    for label in labels[shuffled].tolist():
        turns.append(seen[label])
        seen[label] += 1
    for_every_class = _OF_EACH_CLASS * len(seen)
    count = for_every_class if least < for_every_class <= MOST_SAMPLES else least
    return shuffled[torch.tensor(turns).argsort(stable=True)[:count]]


@dataclass
class Trial:
    """A model, and the sample of images on which explanations are tried."""

    network: Adapter
    preprocessing: Preprocessing
    images: Images
    device: torch.device

    def predictions(self, images: Images, preprocessing: Preprocessing) -> Tensor:
        prepare = Normalize(preprocessing).to(self.device)
        batches = torch.arange(len(images)).split(default_batch_size(preprocessing.network_shape, self.device))
        with state_kept(self.network):  # A model may adapt itself to the size of its input.
            logits = [self.network(prepare(images.take(ids).to(self.device))) for ids in batches]
        return torch.cat(logits).argmax(1).cpu()

    @cached_property
    def predicted(self) -> Tensor:
        return self.predictions(self.images, self.preprocessing)

    @cached_property
    def right(self) -> Tensor:
        return self.predicted == self.images.labels

    def right_with(self, preprocessing: Preprocessing) -> Tensor | None:
        """None if the model can't take such images, or if they mend too few of its mistakes."""
        images = self.images.prepared_as(preprocessing)
        mistakes = images.subset((~self.right).nonzero()[:_SCREENED, 0])
        try:
            if (self.predictions(mistakes, preprocessing) == mistakes.labels).float().mean() < _LEAST_MENDED:
                return None
            return self.predictions(images, preprocessing) == images.labels
        except Exception:  # A model may raise anything on an input that it was not made for.
            return None

    def right_under(self, outputs: dict[int, int]) -> Tensor:
        """`outputs` has the model's output for each label."""
        return self.predicted == torch.tensor([outputs.get(label, -1) for label in self.images.labels.tolist()])

    def luck(self, right: Tensor) -> float:
        """By a sign test, the chance that a change which is no help gives answers so much better than these."""
        mended = int((right & ~self.right).sum())
        broken = int((~right & self.right).sum())
        return sum(math.comb(mended + broken, count) for count in range(broken + 1)) / 2 ** (mended + broken)


def open_trial(model: nn.Module, data: Split, device: torch.device, samples: int = _SAMPLES) -> Trial:
    images = data.images.subset(_sample(data.images.labels, samples))
    if isinstance(model, Classifier):
        network = Adapter(model.network, model.convention)
        network.training = False
        return Trial(network, model.preprocessing, images, device)
    network = adapt(model, images.take(torch.arange(1)).to(device)).model
    return Trial(network, Preprocessing(shape=images.shape), images, device)
