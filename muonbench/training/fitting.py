"""What the model of --init can learn without a step of training: a calmer first layer, and a last one that fits."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.swa_utils import update_bn

from muonbench.models.classifier import Classifier
from muonbench.models.modes import frozen_statistics_kept
from muonbench.optimizers.build import parameter_roles
from muonbench.runtime.device import Runtime
from muonbench.runtime.randomness import forked
from muonbench.threats.norm import get_norm
from muonbench.training.features import head_name, layer_inputs
from muonbench.training.plan import Plan

_IMAGES = 384
_IMAGES_OF_A_CLASS = 10
"""The head is fitted to this many for each class, if that makes more than `_IMAGES`."""
_STEM_IMAGES = 128
_PATCHES_ALONG_A_SIDE = 16
_WIDEST_PATCH = 4096
"""The number of values. The patches' second moments take its square in memory."""
_HEAD_DECAY = 1e-3
_HEAD_STEPS = 30


def _batches(plan: Plan, count: int) -> tuple[Tensor, ...]:
    """The ids of the first training images, which are in a random order. BatchNorm needs two in a batch."""
    count = min(count, len(plan.training))
    size = max(2, plan.recipe.batch_size // plan.recipe.accumulate)
    return torch.arange(count).tensor_split(max(1, count // size))


def _stem(model: Classifier, example: Tensor) -> nn.Conv2d | None:
    """The first layer to run, if it is a plain conv that is being trained."""
    roles = parameter_roles(model.network, example, model)
    for name, layer in model.network.named_modules():
        if isinstance(layer, nn.Conv2d) and roles.get(f"{name}.weight") == "stem":
            suits = layer.groups == 1 and layer.weight.requires_grad and layer.weight[0].numel() <= _WIDEST_PATCH
            return layer if suits else None
    return None


def _patches(stem: nn.Conv2d, inputs: Tensor) -> Tensor:
    """A row for each of some places at which `stem` reads `inputs`."""
    stride = [
        max(step, side // _PATCHES_ALONG_A_SIDE) for step, side in zip(stem.stride, inputs.shape[2:], strict=True)
    ]
    padding = 0 if isinstance(stem.padding, str) else stem.padding
    return F.unfold(inputs, stem.kernel_size, stem.dilation, padding, tuple(stride)).mT.flatten(0, 1)


@torch.no_grad()
def smooth_stem(model: Classifier, plan: Plan, device: torch.device) -> None:
    """Passes the first layer's weights through the Wiener filter for noise of `smooth_stem` radii.

    They keep their response to what the images contain, and lose that to patterns which only an attack would make.
    A sparse norm spreads no change over the image, so it gives no noise.
    """
    dense = [threat for threat in plan.threats if not get_norm(threat.norm).sparse]
    example = plan.training.take(torch.arange(2)).to(device)
    stem = _stem(model, example)
    if stem is None or not dense:
        return
    length = max(float(threat.radius) * get_norm(threat.norm).l2_bound(model.pixels) for threat in dense)
    # The model may scale its pixels before that layer.
    full, halved = (layer_inputs(model, stem, scale * example)[0] for scale in (1, 0.5))
    gain = (full - halved).square().mean() / (example / 2).square().mean()
    noise = float(gain) * (plan.recipe.smooth_stem * length) ** 2 / model.pixels
    if not noise > 0:
        return
    batches = (plan.training.take(ids).to(device) for ids in _batches(plan, _STEM_IMAGES))
    patches = torch.cat([_patches(stem, layer_inputs(model, stem, images)[0]).cpu() for images in batches]).double()
    moments = patches.T @ patches / len(patches)
    wiener = torch.linalg.solve(moments + noise * torch.eye(len(moments)), moments)
    stem.weight.copy_((stem.weight.flatten(1).cpu().double() @ wiener).view_as(stem.weight).to(stem.weight.dtype))


def _regression(features: Tensor, labels: Tensor, classes: int, balance: bool, has_bias: bool) -> tuple[Tensor, Tensor]:
    """The weight and the bias of a logistic regression, whose penalty does not depend on the features' scale."""
    centre = features.mean(0) * has_bias
    scale = (features - centre).square().sum(1).mean().sqrt().clamp_min(1e-12)
    inputs = (features - centre) / scale
    shares = 1 / labels.bincount(minlength=classes).clamp_min(1) if balance else None
    weight = torch.zeros(classes, inputs.shape[1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weight], max_iter=_HEAD_STEPS, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        loss = F.cross_entropy(inputs @ weight.T, labels, shares) + _HEAD_DECAY / 2 * weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(closure)
    fitted = weight.detach() / scale
    return fitted, -fitted @ centre


@torch.no_grad()
def fit_head(model: Classifier, plan: Plan, runtime: Runtime) -> bool:
    """Fits the last layer to the features of clean images. False if it is no linear layer with a row for each class."""
    name = head_name(model)
    head = model.get_submodule(name) if name else None
    if not (isinstance(head, nn.Linear) and head.out_features == model.classes):
        return False
    batches = _batches(plan, max(_IMAGES, _IMAGES_OF_A_CLASS * model.classes))
    with runtime.autocast():
        parts = [layer_inputs(model, head, plan.training.take(ids).to(runtime.device))[0].cpu() for ids in batches]
    features = torch.cat(parts)
    if features.ndim != 2:
        return False
    labels = plan.training.labels[: len(features)].cpu()
    weight, bias = _regression(features, labels, model.classes, bool(plan.recipe.balance), head.bias is not None)
    head.weight.copy_(weight)
    if head.bias is not None:
        head.bias.copy_(bias)
    return True


def refresh_statistics(model: Classifier, plan: Plan, runtime: Runtime) -> None:
    """BatchNorm's statistics become those of the clean training images."""
    batches = (plan.training.take(ids) for ids in _batches(plan, _IMAGES))
    with frozen_statistics_kept(model), runtime.autocast(), forked(runtime.device, plan.recipe.seed, "fitting"):
        update_bn(batches, model, runtime.device)
    model.eval()


def fit_initial(plan: Plan, runtime: Runtime) -> None:
    """Changes the plan's model as its recipe asks. A resumed run does it again, and so finds the same anchor."""
    recipe = plan.recipe
    fits_head = recipe.fit_head and plan.has_random_head
    smooths = bool(recipe.smooth_stem and plan.threats)
    if not (fits_head or smooths):
        return
    model = plan.model.to(runtime.device).eval()
    if smooths:
        smooth_stem(model, plan, runtime.device)
    refresh_statistics(model, plan, runtime)
    if fits_head:
        fit_head(model, plan, runtime)
