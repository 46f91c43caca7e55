"""How the search runs: compiled and in bf16 only as far as that pays, and agrees with the results of eager fp32."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.losses import cross_entropy
from muonbench.findings import Findings
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.compiled import Compiled, repays_compiling
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import FrozenCopy, frozen_copy
from muonbench.runtime.layout import prefers_channels_last
from muonbench.runtime.randomness import forked
from muonbench.runtime.self_check import Values, fallback_notice, mismatch, simpler

log = logging.getLogger(__name__)

_TOLERANCES = {"output": 0.1, "gradient": 0.6}
"""Relative errors of the search's fast path. In bf16 some ReLUs switch, which moves the gradient most."""
_LOWEST_COMPARED = 120.0
"""Logits are compared down to this far under the highest."""


def search_mismatch(model: AttackedModel, eager: AttackedModel, x: Tensor, classes: Tensor) -> str | None:
    """Why the logits and gradients that `model` gives a search can't be trusted, if there is a reason."""

    def values(each: AttackedModel, seed: int = 0) -> Values:
        with forked(x.device, "self-check", seed):
            with torch.no_grad():
                logits = each.logits(x)
            # Clipped, as a masked class would outweigh all others.
            shown = (logits - logits.amax(1, keepdim=True)).clamp_min(-_LOWEST_COMPARED)
            gradient = each.look(x, classes, cross_entropy, classes).gradient
        return {"output": shown.nan_to_num(), "gradient": gradient.nan_to_num()}

    with true_fp32(x.device):
        expected, again = values(eager), values(eager, 1)
    return mismatch(partial(values, model), expected, _TOLERANCES, again)


@torch.no_grad()
def _rounding(model: AttackedModel, x: Tensor) -> float:
    """The most that the search's precision changes the lead of an image's class over its nearest rivals."""
    with forked(x.device, "rounding"), model.in_fp32():
        exact = model.logits(x)
    with forked(x.device, "rounding"):
        errors = (model.logits(x) - exact).gather(1, exact.topk(min(3, exact.shape[1])).indices)
    return float((errors - errors[:, :1]).abs().nan_to_num(torch.inf).max())


def _passes_its_check(fast: AttackedModel, eager: AttackedModel, x: Tensor, classes: Tensor, found: Findings) -> bool:
    if cause := search_mismatch(fast, eager, x, classes):
        log.warning("%s", notice := fallback_notice(fast.runtime, cause))
        found.note(notice)
    return cause is None


def on_path(model: AttackedModel, runtime: Runtime) -> AttackedModel:
    """`model`, which is not compiled, as `runtime` asks for it. Nothing is checked."""
    if runtime.compile and not model.twin:
        compiled = Compiled(model.stand_in or model.model, runtime, any_batch=True)
        return replace(model, runtime=runtime, stand_in=compiled)
    return replace(model, runtime=runtime)


def _in_the_faster_layout(model: AttackedModel, runtime: Runtime, x: Tensor) -> AttackedModel:
    if not isinstance(model.stand_in, FrozenCopy):
        return model
    rows = torch.arange(max(2, model.batch_size // 4), device=x.device) % len(x)
    images = x[rows].view(-1, *model.shape)
    if prefers_channels_last(model.model, images, runtime):
        return model
    stand_in = frozen_copy(model.model, images[:2], channels_last=False)
    return replace(model, runtime=replace(model.runtime, channels_last=False), stand_in=stand_in)


def on_a_proven_path(
    eager: AttackedModel, runtime: Runtime, x: Tensor, classes: Tensor, found: Findings
) -> AttackedModel:
    """Compiled and in bf16 as far as `runtime` asks for that and the results agree with eager fp32."""
    x = x[: eager.batch_size]
    classes = classes[: eager.batch_size]
    if eager.eot:  # Rounding could not be told from its own noise.
        runtime = replace(runtime, precision="fp32")
    if runtime.compile and runtime.compile_is_automatic:
        runtime = replace(runtime, compile=False)
        eager = replace(eager, may_compile=not eager.twin)
    if runtime.device.type != "cpu":
        eager = replace(_in_the_faster_layout(eager, runtime, x), pads_batches=True)
        runtime = replace(runtime, channels_last=eager.runtime.channels_last)
    while runtime != eager.runtime:
        fast = on_path(eager, runtime)
        if _passes_its_check(fast, eager, x, classes, found):
            return replace(fast, close_call=_rounding(fast, x))
        runtime = simpler(runtime)
    return eager


def compile_if_it_repays(model: AttackedModel, images: Tensor, passes: float, found: Findings) -> None:
    """Where compiling was left to us: `model` is compiled in place, if the `passes` that lie ahead repay that."""
    if not model.may_compile:
        return
    model.may_compile = False
    images = images[: model.batch_size]
    if not repays_compiling(model.model, images, passes * (model.eot or 1), model.runtime.precision):
        return
    fast = on_path(model, replace(model.runtime, compile=True))
    eager = replace(model, runtime=Runtime(model.runtime.device))
    x = images.flatten(1)
    if _passes_its_check(fast, eager, x, eager.true_logits(x).argmax(1), found):
        model.runtime = fast.runtime
        model.stand_in = fast.stand_in
        model.close_call = _rounding(fast, x)
