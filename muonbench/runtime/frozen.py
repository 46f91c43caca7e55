"""A copy of a model that gives the same outputs and input gradients for less work."""

import copy
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

from muonbench.runtime.backends import true_fp32


class _SubpixelBackward(torch.autograd.Function):
    """A strided conv whose input gradient is a stride-1 conv, one output channel for each phase, then a shuffle.

    oneDNN's own backward pads three input channels to a vector of sixteen, and so takes five times the forward.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: Any) -> Tensor:
        ctx.weight, ctx.stride, ctx.padding, ctx.size = weight, stride, padding, x.shape[2:]
        return F.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        stride, (top, left), (height, width) = ctx.stride, ctx.padding, ctx.size
        rows, columns = ctx.weight.shape[2:]
        phases = F.pixel_unshuffle(F.pad(ctx.weight, (0, -columns % stride, 0, -rows % stride)), stride)
        kernel = phases.transpose(0, 1).flip(2, 3).to(grad.dtype)
        padded = F.conv2d(grad, kernel, padding=(kernel.shape[2] - 1, kernel.shape[3] - 1))
        padded = F.pixel_shuffle(padded.contiguous(), stride)
        crop = (-left, left + width - padded.shape[3], -top, top + height - padded.shape[2])
        return F.pad(padded, crop), None, None, None, None


class _ThinConv(nn.Conv2d):
    def forward(self, x: Tensor) -> Tensor:
        return _SubpixelBackward.apply(x, self.weight, self.bias, self.stride[0], self.padding)

    @staticmethod
    def suits(module: nn.Module) -> bool:
        return (
            type(module) is nn.Conv2d
            and module.weight.device.type == "cpu"
            and module.in_channels <= 4
            and module.stride[0] == module.stride[1] > 1
            and (module.groups, module.dilation, module.padding_mode) == (1, (1, 1), "zeros")
            and not isinstance(module.padding, str)
        )


def _foldable(model: nn.Module) -> list[tuple[str, str]]:
    """The (conv, BatchNorm) pairs in which each is called once and nothing else reads the conv's output.

    A conv with a hook is left alone, as the hook may compute its weight.
    """
    try:
        calls = [node for node in fx.Tracer().trace(model).nodes if node.op == "call_module"]
    except Exception:  # Any Python may be in a forward; a model that can't be traced is just not folded.
        return []
    uses = Counter(node.target for node in calls)
    once = {node: model.get_submodule(str(node.target)) for node in calls if uses[node.target] == 1}
    return [
        (str(source.target), str(node.target))
        for node, module in once.items()
        if type(module) is nn.BatchNorm2d and module.running_var is not None
        for source in node.all_input_nodes
        if type(once.get(source)) is nn.Conv2d and len(source.users) == 1 and not once[source]._forward_pre_hooks
    ]


def copy_of(model: nn.Module) -> Any:
    """A deep copy. The older weight norm and spectral norm keep a computed weight, which torch refuses to copy."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    computed = {id(value): value.detach() for value in attributes if isinstance(value, Tensor) and not value.is_leaf}
    with torch.no_grad():  # Else TorchScript's copies of the parameters would be results of the originals.
        twin = copy.deepcopy(model, computed)
    for own, original in zip(twin.parameters(), model.parameters(), strict=True):
        own.requires_grad_(original.requires_grad)
    return twin


@contextmanager
def weights_frozen(model: nn.Module) -> Iterator[None]:
    """For an attack. A compiled backward pass takes the gradient of all that requires one, used or not."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)


class FrozenCopy(nn.Module):
    """`source` in eval mode, with frozen parameters, BatchNorm folded into convs, and channels-last weights."""

    def __init__(self, source: nn.Module, channels_last: bool = True, subpixel: bool = True) -> None:
        super().__init__()
        self.channels_last = channels_last
        self.model = copy_of(source).eval().requires_grad_(False)
        # Tracing runs the forward on proxies, which a model may keep, so it gets a copy of its own. The tracer's
        # cycles keep that copy alive, so it has no storage.
        self._pairs = _foldable(copy.deepcopy(self.model).to("meta"))
        for conv_name, norm_name in self._pairs:
            conv: Any = self.model.get_submodule(conv_name)
            conv.bias = nn.Parameter(conv.weight.new_zeros(conv.out_channels), requires_grad=False)
            self.model.set_submodule(norm_name, nn.Identity())
        for module in self.model.modules():
            if channels_last and isinstance(module, nn.Conv2d):
                module.to(memory_format=torch.channels_last)
            if subpixel and _ThinConv.suits(module):
                module.__class__ = _ThinConv
        self.refresh(source)

    @torch.no_grad()
    def refresh(self, source: nn.Module) -> None:
        """Take over the present weights of `source`, in place, so that a captured CUDA graph sees them."""
        values = source.state_dict()
        for conv_name, norm_name in self._pairs:
            conv: Any = source.get_submodule(conv_name)
            norm: Any = source.get_submodule(norm_name)
            values[f"{conv_name}.weight"], values[f"{conv_name}.bias"] = fuse_conv_bn_weights(
                conv.weight, conv.bias, norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
            )
        own = self.model.state_dict()
        if own:
            torch._foreach_copy_(list(own.values()), [values[name] for name in own])

    def forward(self, x: Tensor) -> Tensor:
        return self.model(x)


def _logits_and_gradient(model: nn.Module, x: Tensor) -> list[Tensor]:
    x = x.detach().requires_grad_()
    with torch.enable_grad(), true_fp32(x.device):
        logits = model(x)
        gradients = torch.autograd.grad(logits[:, 0].sum(), x, allow_unused=True) if logits.requires_grad else ()
    return [logits.detach(), *(gradient for gradient in gradients if gradient is not None)]


def frozen_copy(model: nn.Module, x: Tensor, subpixel: bool = True, channels_last: bool = True) -> FrozenCopy | None:
    """The fastest copy that agrees on `x` with `model`, which is in eval mode; None if none does."""
    for layout in dict.fromkeys((channels_last, False)):  # `view` after a conv fails on channels-last activations.
        try:
            frozen = FrozenCopy(model, layout, subpixel)
            pairs = zip(_logits_and_gradient(frozen, x), _logits_and_gradient(model, x), strict=True)
            # One ReLU that rounds the other way moves a gradient far more than it moves the logits.
            if all((a - b).norm() <= bound * b.norm() for (a, b), bound in zip(pairs, (1e-3, 5e-2), strict=False)):
                return frozen
        except Exception:  # The model as given always serves, so no failure here is the user's concern.
            continue
    return None
