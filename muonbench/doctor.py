"""`muonbench doctor`: training and attacks on this device, each path compared with eager fp32."""

import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from muonbench.arena.arena import Arena
from muonbench.arena.attacked_model import AttackedModel
from muonbench.arena.fast_path import on_path, search_mismatch
from muonbench.attacks.fast.race import Race
from muonbench.data.catalog import conventions
from muonbench.errors import brief
from muonbench.formats.threat import STANDARD_NORMS
from muonbench.runtime.backends import set_for_training, true_fp32
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of, frozen_copy
from muonbench.training.learner import Learner
from muonbench.training.plan import Plan, make_plan
from muonbench.training.proven import training_mismatch
from muonbench.training.run import resolve_recipe

_BATCH = 64
_RAISED = "it raised"


@dataclass
class Finding:
    work: str
    norm: str
    path: str
    problem: str | None
    images_per_second: float | None
    required: bool = True
    """False for a path that is not this device's default, and may be missing."""

    @property
    def status(self) -> str:
        if self.problem is None:
            return "passed"
        return "not available" if self.problem.startswith(_RAISED) and not self.required else "failed"


def _plan(data: Path, norm: str) -> Plan:
    options = {"dataset": data, "arch": "small-cnn", "optimizer": "muon", "batch_size": _BATCH, "val_samples": 1}
    return make_plan(resolve_recipe(None, options | {"norms": norm, "eps": conventions("cifar10").radii}))


def _rate(work: Callable[[], object]) -> float:
    """`work` takes one batch, and waits for its result."""
    work()
    start = time.monotonic()
    work()
    return _BATCH / (time.monotonic() - start)


def _batch(plan: Plan, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    return plan.training.take(torch.arange(_BATCH)).to(device), plan.training.labels[:_BATCH].to(device)


def _training(plan: Plan, runtime: Runtime) -> str | float:
    """What is wrong, or else the images in a second."""
    learner, (x, y) = Learner(replace(plan, model=copy_of(plan.model)), runtime), _batch(plan, runtime.device)
    with set_for_training(runtime.device):
        return training_mismatch(learner, plan) or _rate(lambda: float(learner.step(0, x, y, [0])[0]))


@torch.no_grad()
def _attack(plan: Plan, runtime: Runtime) -> str | float:
    model, x = copy_of(plan.model).to(runtime.device).eval().requires_grad_(False), _batch(plan, runtime.device)[0]
    plain = AttackedModel(model, plan.training.shape, Runtime(runtime.device), _BATCH)
    frozen = frozen_copy(model, x[:2], subpixel=not runtime.compile)
    fast = on_path(replace(plain, stand_in=frozen, pads_batches=runtime.device.type != "cpu"), runtime)
    labels = plain.true_logits(x).argmax(1)

    def margin_removed(attacked: AttackedModel) -> float:
        """A tenth of the usual radius leaves images standing, whose margins show how far the search got."""
        threat = replace(plan.threats[0], radius=plan.threats[0].radius / 10)
        Race(rounds=2).run(arena := Arena(attacked, threat, torch.arange(_BATCH), x, labels, 0))
        arena.finish()
        return float((arena.ledger.clean_margin - arena.lowest_margin.clamp_min(0).masked_fill(arena.fooled, 0)).mean())

    if cause := search_mismatch(fast, plain, x.flatten(1), labels):
        return cause
    expected = margin_removed(plain)
    if not 0.8 * expected <= (found := margin_removed(fast)) <= 1.25 * expected:
        return f"its search removed a margin of {found:.3g}, and the eager fp32 one {expected:.3g}"
    return _rate(partial(margin_removed, fast))


def examine(runtime: Runtime, also_compiled: bool) -> Iterator[Finding]:
    """On a small CNN and images of noise. `also_compiled` adds the compiled path where it is not the default."""
    random = np.random.default_rng(0)
    with tempfile.TemporaryDirectory(prefix="muonbench-") as folder:
        data, count = Path(folder, "noise.npz"), _BATCH + 1
        np.savez(data, x=random.integers(256, size=(count, 3, 32, 32), dtype=np.uint8), y=np.arange(count) % 10)
        plans = {norm: _plan(data, norm) for norm in STANDARD_NORMS}
    for path in dict.fromkeys([runtime, replace(runtime, compile=runtime.compile or also_compiled)]):
        for work, check in (("training", _training), ("attack", _attack)):
            for norm, plan in plans.items():
                try:
                    with true_fp32(path.device):
                        result = check(plan, path)
                except Exception as error:  # Finding out what raises is this command's job.
                    result = f"{_RAISED} {brief(error)}"
                problem, rate = (result, None) if isinstance(result, str) else (None, round(result, 1))
                yield Finding(work, norm, path.path, problem, rate, path == runtime)
