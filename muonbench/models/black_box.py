"""A model of which only the answers can be seen: any function from NumPy images to scores or to labels."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from muonbench.errors import MuonbenchError
from muonbench.formats.manifest import MAX_CLASSES

_WANTED = "scores of shape (images, classes), or a whole number for each image as its label"


class BlackBox(nn.Module):
    """`predict` takes a float32 NumPy array (images, channels, height, width) with pixels in [0,1].

    It returns scores of shape (images, classes), such as logits or probabilities, or only each image's label as an
    integer. `classes` is the number of labels that it can give, if that is not to be taken from the data.
    """

    def __init__(self, predict: Callable[[np.ndarray], Any], classes: int | None = None) -> None:
        super().__init__()
        if not callable(predict):
            raise MuonbenchError(f"a BlackBox takes a function of images, not a {type(predict).__name__}")
        if classes is not None and not 2 <= classes <= MAX_CLASSES:
            raise MuonbenchError(f"a BlackBox has from 2 to {MAX_CLASSES:,} classes, not {classes}")
        # A model of Keras on torch is a module too, which must not become a part of this one.
        object.__setattr__(self, "predict", predict)
        self.classes = classes
        self.last_is_any_other = False
        """Whether the last class stands for every label that the data lacks."""
        self.access: Literal["scores", "labels"] | None = None
        """What its first answer was."""

    def __deepcopy__(self, memo: Any) -> "BlackBox":
        """It holds no tensor to be moved or frozen, and a session or a connection behind it can't be copied."""
        return self

    def for_classes(self, classes: int | None, are_all: bool = True) -> "BlackBox":
        """This model for data with so many classes. Unless those `are_all` that it knows, it gets one for the rest."""
        if self.classes or not classes:
            return self
        box = BlackBox(vars(self)["predict"], max(2, classes + (not are_all)))
        box.last_is_any_other = not are_all
        return box

    def forward(self, images: Tensor) -> Tensor:
        returned = vars(self)["predict"](images.detach().to("cpu", torch.float32).numpy().copy())
        try:
            answer = np.asarray(returned.detach().cpu() if isinstance(returned, Tensor) else returned)
        except ValueError:  # Parts of unequal shapes.
            answer = np.array(None)
        if answer.dtype.kind not in "biuf" or answer.shape[:1] != images.shape[:1] or set(answer.shape[2:]) - {1}:
            found = f"{answer.dtype} of shape {answer.shape}" if answer.ndim else f"a {type(returned).__name__}"
            raise MuonbenchError(f"the predict function must return {_WANTED}, not {found} for {len(images)} images")
        answer = answer.reshape(len(images), -1)
        access = self._kind_of(answer)
        if (self.access or access) != access:
            raise MuonbenchError(f"the predict function first returned {self.access}, and then {access}")
        self.access = access
        values = self._one_hot(answer[:, 0]) if access == "labels" else torch.from_numpy(answer.astype(np.float64))
        return _in_float32(values).to(images.device)

    def _kind_of(self, answer: np.ndarray) -> Literal["scores", "labels"]:
        """One number for each image is a label, or the score of the second of two classes."""
        if answer.shape[1] > 1:
            return "scores"
        named_classes = (self.classes or 0) - self.last_is_any_other
        if answer.dtype.kind == "f":
            return "labels" if named_classes > 2 and (answer == answer.round()).all() else "scores"
        if answer.dtype.itemsize == 1 and named_classes <= 2 and ((answer < 0) | (answer > 1)).any():
            raise MuonbenchError(
                f"the predict function gives one {answer.dtype} for each image, which could be a label or a quantised"
                " score. Return a score as a float from 0 to 1, or a label as an int64"
            )
        return "labels"

    def _one_hot(self, answer: np.ndarray) -> Tensor:
        if not self.classes:
            raise MuonbenchError(
                "cannot tell how many classes the model has: give --dataset, or BlackBox(predict, classes=N)"
            )
        labels = torch.from_numpy(answer.astype(np.int64))
        is_other = (labels < 0) | (labels >= self.classes)
        if is_other.any() and not self.last_is_any_other:
            raise MuonbenchError(
                f"the predict function gave the label {int(labels[is_other][0])}, which is not among {self.classes}"
                " classes counted from 0. Count from 0, or give their number, as in BlackBox(predict, classes=N)"
            )
        return F.one_hot(labels.masked_fill(is_other, self.classes - 1), self.classes)


def black_box_in(model: nn.Module) -> BlackBox | None:
    """The model itself, or a part of it, as in a model that was imported."""
    return next((module for module in model.modules() if isinstance(module, BlackBox)), None)


def _in_float32(scores: Tensor) -> Tensor:
    """Where rounding would tie the top class with an earlier one, the top class keeps the least lead."""
    rounded = scores.float()
    top = scores.argmax(1)
    tied = (rounded.argmax(1) != top).nonzero()[:, 0]
    rounded[tied, top[tied]] = rounded[tied, top[tied]].nextafter(torch.tensor(torch.inf))
    return rounded
