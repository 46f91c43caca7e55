"""`torch.compile`, for a process that compiles many models, and the choice of when it is worth its time."""

import logging
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor

from muonbench.runtime.device import Runtime

log = logging.getLogger(__name__)

_MOST_COMPILATIONS = 8
"""For one model. One that needs more, as by counting its calls in Python, would need them for ever."""
_SHARED_LIMIT = 2**12

_COMPILE_SECONDS = 60.0
_SAVED_SHARE = 0.2
"""The share of an eager attack's time that compiling saves. BatchNorm is folded already, and the passes in fp32 or with
softened ReLUs stay eager."""
_FLOPS = {"bf16": 1e14, "fp32": 5e12}
"""What a GPU sustains in a second. These three are estimates that lean towards not compiling."""


class Compiled:
    """`model`, compiled for each shape that it gets or, with `any_batch`, for any number of images above one.

    Dynamo stops compiling a function at eight graphs, and says nothing to its caller. All our models enter through the
    same few functions, so here that limit holds for each model, and not for all together.
    """

    def __init__(self, model: Callable[[Tensor], Tensor], runtime: Runtime, any_batch: bool = False) -> None:
        # Left to itself, the compiler would put the convs back into channels-last.
        options = None if runtime.channels_last else {"layout_optimization": False}
        self._run = torch.compile(model, dynamic=False, options=options)  # type: ignore[arg-type]
        self._any_batch = any_batch
        self._compilations = 0

    def __call__(self, images: Tensor) -> Tensor:
        from torch import _dynamo as dynamo  # It takes a second to import.

        if self._any_batch and len(images) > 1:
            dynamo.maybe_mark_dynamic(images, 0)
        frames_before = dynamo.utils.counters["frames"]["total"]
        with ExitStack() as stack:
            limits = {"recompile_limit": _SHARED_LIMIT, "accumulated_recompile_limit": _SHARED_LIMIT}
            stack.enter_context(dynamo.config.patch(limits))
            # Else a model with hooks would get the graph of an earlier one like it, which had none.
            stack.enter_context(dynamo.config.patch(skip_nnmodule_hook_guards=False))
            if self._compilations >= _MOST_COMPILATIONS:
                stack.enter_context(torch.compiler.set_stance("eager_on_recompile"))
            logits = self._run(images)
        if dynamo.utils.counters["frames"]["total"] > frames_before:
            self._compilations += 1
            if self._compilations == _MOST_COMPILATIONS:
                log.warning("The model keeps needing new graphs. From now on, a call that fits none runs eagerly.")
        return logits


@torch.no_grad()
def repays_compiling(model: Callable[[Tensor], Tensor], images: Tensor, passes: float, precision: str) -> bool:
    """Whether so many passes of an image would save more time than compiling takes.

    It counts operations and not seconds, so that the same command always takes the same path.
    """
    from torch.utils.flop_counter import FlopCounterMode

    with FlopCounterMode(display=False) as counter:
        model(images.clone())
    eager_seconds = passes * counter.get_total_flops() / len(images) / _FLOPS[precision]
    return _SAVED_SHARE * eager_seconds > _COMPILE_SECONDS
