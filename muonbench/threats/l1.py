"""The L1 ball ∩ box, after Croce and Hein (arXiv:2103.01208)."""

import torch
from torch import Tensor

from muonbench.plugins import register_norm
from muonbench.threats.norm import Norm, Radius, gaussian, may_stop_early, room, unit_peak

_ROOT_STEPS = 32
_RANK_STEPS = 9


def _shrink_by_newton(lengths: Tensor, limits: Tensor, radius: Radius) -> Tensor:
    """clamp(lengths − λ, 0, limits) for the least λ ≥ 0 at which a row sums to at most `radius`.

    The sum is piecewise linear in λ, so a Newton step is exact once it starts on the right piece. The sum is
    neither convex nor concave, so a step that leaves the bracket gives way to bisection.
    """
    low = lengths.new_zeros(len(lengths), 1)
    threshold, high = low, lengths.amax(1, keepdim=True)
    tolerance = 8 * torch.finfo(lengths.dtype).eps * (radius + high)
    for _ in range(_ROOT_STEPS):
        shifted = (lengths - threshold).clamp_min_(0)
        kept = torch.minimum(shifted, limits)
        total = kept.sum(1, keepdim=True)
        slope = shifted.lt_(limits).mul_(kept).sign_().sum(1, keepdim=True)
        excess = total - radius
        over = excess > 0
        # λ itself has a last bit, and every pixel on the slope feels it.
        reach = tolerance + slope * threshold * torch.finfo(lengths.dtype).eps
        done = (excess.abs() <= reach) | (~over & (threshold == 0))
        if bool(done.all()):
            break
        low, high = torch.where(over, threshold, low), torch.where(over, high, threshold)
        newton = threshold + excess / slope.clamp_min(1e-6)
        step = torch.where((newton > low) & (newton < high), newton, (low + high) / 2)
        threshold = torch.where(done, threshold, step)
    return kept.mul_((radius / total.clamp_min(1e-30)).clamp_max(1))


def _shrink_by_sorting(lengths: Tensor, limits: Tensor, radius: Radius) -> Tensor:
    """As λ comes down, each pixel starts to move at λ = length and reaches its wall at λ = length − limit.

    Between two such bends the sum rises by the number of moving pixels, which gives its value at every bend.
    """
    bends, order = torch.cat([lengths, lengths - limits], 1).clamp_min_(0).sort(dim=1, descending=True)
    slopes = torch.where(order < lengths.shape[1], 1.0, -1.0).cumsum(1)
    gaps = bends - torch.nn.functional.pad(bends[:, 1:], (0, 1))
    totals = (gaps * slopes).cumsum(1)
    place = (totals <= radius).sum(1, keepdim=True).clamp_max_(bends.shape[1] - 1)
    bend, gap, total, slope = (each.gather(1, place) for each in (bends, gaps, totals, slopes))
    threshold = (bend - gap + (total - radius) / slope.clamp_min(1)).clamp_min_(0)
    kept = (lengths - threshold).clamp_min_(0).minimum(limits)
    return kept.mul_((radius / kept.sum(1, keepdim=True).clamp_min(1e-30)).clamp_max(1))


def _largest(magnitudes: Tensor, count: Tensor) -> Tensor:
    """1 on the `count` largest of each row, whose peak is 1, and on those within about 1% of the last of them."""
    if not may_stop_early(magnitudes):  # The threshold at which the bisection below would end.
        place = (count.ceil() - 1).long().clamp_max_(magnitudes.shape[1] - 1)
        last = magnitudes.sort(dim=1, descending=True).values.gather(1, place) * (count <= magnitudes.shape[1])
        low = (last.pow_(0.25).mul_(2**_RANK_STEPS).ceil_() - 1).clamp_min_(0) / 2**_RANK_STEPS
        return (magnitudes - low**4).gt_(0)
    low, width = torch.zeros_like(count), 0.5
    for _ in range(_RANK_STEPS):
        # Bisect the fourth root of the threshold: gradients are heavy-tailed.
        enough = (magnitudes - (low + width) ** 4).gt_(0).sum(1, keepdim=True) >= count
        low, width = low + width * enough, width / 2
    return (magnitudes - low**4).gt_(0)


@register_norm("l1")
class L1(Norm):
    """The changes of all pixels add up to at most the radius."""

    reference_name = "L1"
    radius_by_row = True
    sparse = True

    def size(self, delta: Tensor) -> Tensor:
        return delta.abs().sum(1)

    def dual_size(self, gradient: Tensor) -> Tensor:
        return gradient.abs().amax(1)

    def project(self, x: Tensor, point: Tensor, radius: Radius) -> Tensor:
        delta = point - x
        sign, shrink = delta.sign(), _shrink_by_newton if may_stop_early(x) else _shrink_by_sorting
        return torch.addcmul(x, sign, shrink(delta.abs_(), room(x, sign), radius)).clamp_(0, 1)

    def vertex(self, x: Tensor, gradient: Tensor, radius: Radius) -> Tensor:
        """Spend the radius on the steepest pixels first, moving each to the wall of the box."""
        sign, pixels = gradient.sign(), x.shape[1]
        limits = room(x, sign)
        gains = gradient.abs().mul_(limits.sign())
        count = min(pixels, int(4 * torch.as_tensor(radius).max()) + 16) if may_stop_early(x) else pixels
        while True:
            top, order = gains.topk(count)
            lengths = limits.gather(1, order)
            spent = lengths.cumsum(1)
            if count == pixels or bool(((spent[:, -1:] >= radius) | (top[:, -1:] == 0)).all()):
                break
            count = min(pixels, 4 * count)
        lengths = torch.minimum(lengths, (radius - spent + lengths).clamp_min(0))
        return x.scatter_add(1, order, lengths * sign.gather(1, order)).clamp_(0, 1)

    def ascent(self, gradient: Tensor, support: Tensor) -> Tensor:
        chosen = _largest(unit_peak(gradient).abs_(), support.clamp_min(1))
        return chosen.div_(chosen.sum(1, keepdim=True).clamp_min(1)).copysign_(gradient)

    def random_start(self, x: Tensor, radius: float, uniform: Tensor) -> Tensor:
        return self.project(x, x + gaussian(uniform), radius)

    def l2_bound(self, pixels: int) -> float:
        return 1.0

    def ball_share(self, x: Tensor, gradient: Tensor, radius: float) -> Tensor:
        """Up to the slope of the pixel on which the radius runs out."""
        slopes, order = gradient.abs().sort(dim=1, descending=True)
        unpaid = room(x, gradient.sign()).gather(1, order).cumsum(1) >= radius
        level = (slopes * unpaid).amax(1, keepdim=True)
        return gradient.clamp(-level, level)
