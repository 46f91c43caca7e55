"""Whether the search may run compiled and in bf16: only as far as its results agree with those of eager fp32."""

import logging
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.losses import cross_entropy
from muonbench.findings import Findings
from muonbench.runtime.backends import true_fp32
from muonbench.runtime.device import Runtime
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


def on_a_proven_path(
    eager: AttackedModel, runtime: Runtime, x: Tensor, classes: Tensor, found: Findings
) -> AttackedModel:
    """Compiled and in bf16 as far as `runtime` asks for that and the results agree with eager fp32."""
    x, classes = x[: eager.batch_size], classes[: eager.batch_size]
    if eager.eot:  # Rounding could not be told from its own noise.
        runtime = replace(runtime, precision="fp32")
    while runtime != eager.runtime:
        fast = replace(eager, runtime=runtime)
        if runtime.compile and not eager.twin:
            fast.stand_in = torch.compile(eager.stand_in or eager.model, dynamic=True)
        if not (cause := search_mismatch(fast, eager, x, classes)):
            return replace(fast, close_call=_rounding(fast, x))
        log.warning("%s", notice := fallback_notice(runtime, cause))
        found.note(notice)
        runtime = simpler(runtime)
    return eager
