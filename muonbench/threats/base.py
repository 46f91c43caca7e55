"""A threat says what an adversary may do to an image. A ball is one kind, and others are plug-ins."""

from collections.abc import Mapping
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
from pydantic import ConfigDict
from torch import Tensor

from muonbench.data.images import Images, Split
from muonbench.options import Options
from muonbench.threats.norm import unit_peak


class Versions(NamedTuple):
    """Fixed versions of a set of images, each with the same samples in the same order."""

    source: str
    """What a reader should call them."""
    parts: Mapping[str, Images]


class ThreatModel(Options):
    """Subclass it, declare the threat's size as fields, define `admit`, and register it with `register_threat`.

    Images are (batch, channels, height, width), in [0,1].
    """

    model_config = ConfigDict(frozen=True)

    attacks: ClassVar[tuple[str, ...]] = ("admitted-pgd",)
    """What the suites `fast` and `full` run under this threat, each as --attack takes it."""
    gradient_free_attacks: ClassVar[tuple[str, ...]] = ("finite-differences", "admitted-square")
    """What every suite adds under this threat when the model's gradients are missing or wrong."""
    worst_case: ClassVar[bool] = True
    """If not, it defines `versions` in place of `admit`. Accuracy is then their average, and stays out of the union."""
    takes_a_mask: ClassVar[bool] = True
    """Whether its change can be limited to a part of the image."""

    def admit(self, x: Tensor, proposal: Tensor) -> Tensor:
        """An image that the adversary may make of `x`, as near `proposal` as is practical.

        A proposal that is admissible must come back unchanged. Only what this returns is ever judged.
        """
        raise NotImplementedError(f"{type(self).__name__} does not define admit()")

    def vertex(self, x: Tensor, gradient: Tensor) -> Tensor:
        """The admissible image at which a linear function with this gradient is largest.

        Unless a threat overrides it, this is a guess: the better of two long steps, after `admit` has taken them back.
        """
        slope = unit_peak(gradient.flatten(1)).view_as(x)
        by_sign, by_slope = (self.admit(x.clone(), (x + step).clamp(0, 1)) for step in (slope.sign(), slope))
        advantage = (slope * (by_sign - by_slope)).sum((1, 2, 3), keepdim=True)
        return torch.where(advantage >= 0, by_sign, by_slope).clamp(0, 1)

    def random_start(self, x: Tensor, uniform: Tensor) -> Tensor:
        """A random admissible image, made from noise in [0,1) that is shaped like `x`."""
        return self.admit(x.clone(), uniform).clamp(0, 1)

    def contains(self, x: Tensor, images: Tensor) -> Tensor:
        """Which of the `images` the adversary may make of `x`, to within float32's rounding."""
        return ((self.admit(x.clone(), images.clamp(0, 1)) - images).abs() <= 1e-5).flatten(1).all(1)

    def size(self, x: Tensor, images: Tensor) -> Tensor:
        """How far each admissible image is from its `x`. Of two counterexamples, the nearer is kept."""
        return torch.linalg.vector_norm((images - x).flatten(1), dim=1)

    def describe(self, x: Tensor, image: Tensor) -> str:
        """What was done to the one image `x`, for `show`."""
        return f"a change of L2 length {float((image - x).norm()):.3g}"

    def change(self, x: Tensor, image: Tensor) -> tuple[Tensor, str]:
        """A picture of that, with its caption."""
        factor = 0.5 / max(float((image - x).abs().max()), 1e-12)
        return 0.5 + factor * (image - x), f"Change × {factor:.3g}"

    def check(self, shape: tuple[int, int, int]) -> None:
        """Raise a `MuonbenchError` if this size makes no sense for images of this shape."""

    def versions(self, data: Split, data_dir: Path | None) -> Versions:
        """The versions of the images of `data`. `data_dir` is where the user keeps data sets."""
        raise NotImplementedError(f"{type(self).__name__} does not define versions()")
