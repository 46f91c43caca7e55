"""`muonbench.train`."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from muonbench.data.catalog import dataset_name, relocated
from muonbench.errors import Diverged, MuonbenchError, blaming_user_code
from muonbench.formats import migrate
from muonbench.formats.manifest import MANIFEST, RUN, Manifest, RunInfo
from muonbench.formats.recipe import Recipe, gather_options, make_recipe
from muonbench.formats.threat import label
from muonbench.models.classifier import Classifier
from muonbench.models.folder import model_folders
from muonbench.options import listed
from muonbench.runtime import ranks
from muonbench.runtime.backends import set_for_training
from muonbench.runtime.device import Runtime
from muonbench.runtime.frozen import copy_of
from muonbench.runtime.signals import stop_requests
from muonbench.store import remove_partials
from muonbench.training.fitting import fit_initial
from muonbench.training.folder import LOCK, Run, default_path
from muonbench.training.initial import imported_init
from muonbench.training.live_curves import require_tensorboard, tensorboard_callback
from muonbench.training.loop import Callback, Loop
from muonbench.training.plan import Plan, make_plan
from muonbench.training.preview import preview
from muonbench.training.proven import proven_learner

log = logging.getLogger(__name__)


def resolve_recipe(
    source: str | Path | None, options: dict[str, Any], data_dir: str | Path | None = None, trust_code: bool = False
) -> Recipe:
    """Keywords over the recipe file; the data set, radii and architecture of `init` where neither names them."""
    gathered = gather_options(source, options)
    inherits_arch = "arch" not in gathered
    if "init" in gathered:
        gathered["init"] = ranks.on_first(lambda: imported_init(gathered, data_dir, trust_code))
        manifest = Manifest.load(model_folders(gathered["init"])[0] / MANIFEST)
        inherited = {
            "arch": manifest.architecture,
            "dataset": manifest.dataset and relocated(manifest.dataset, data_dir),
        }
        gathered = {name: value for name, value in inherited.items() if value} | gathered
        if dataset_name(gathered.get("dataset", "")) in (manifest.dataset, inherited["dataset"]):
            gathered["eps"] = manifest.radii | gathered.get("eps", {})
            gathered.setdefault("columns", manifest.columns)
    recipe = make_recipe(gathered, source or "options")
    recipe._inherits_arch = inherits_arch
    return recipe


def train(
    recipe: str | Path | None = None,
    *,
    out: str | Path | None = None,
    data_dir: str | Path | None = None,
    device: str | torch.device | None = None,
    precision: str = "auto",
    compile: bool | None = None,
    workers: int = 4,
    checkpoint_seconds: float = 600,
    dry_run: bool = False,
    trust_code: bool = False,
    tensorboard: bool = False,
    callbacks: Sequence[Callback] = (),
    compare: bool = True,
    **options: Any,
) -> Run:
    """Train a model, resume its run, or find that the run is done. `options` are the fields of a recipe.

    A run may resume under other values of the named keywords, except that it keeps the precision that it began with.
    Each of `callbacks` is called on the first rank with each new row of the metrics log, once that epoch is saved.
    With `compare`, a run that fine-tunes under attack ends by logging the model's accuracy before and after.
    """
    callbacks = listed(callbacks)
    if not all(map(callable, callbacks)):
        raise MuonbenchError("callbacks is a list of functions, each of which takes a row of the metrics log")
    if tensorboard:
        require_tensorboard()
    runtime = Runtime.choose(device, precision, compile)
    with ranks.joined(runtime.device), blaming_user_code("training"), set_for_training(runtime.device):
        plan = make_plan(resolve_recipe(recipe, options, data_dir, trust_code), data_dir, trust_code)
        if plan.recipe.batch_size % (ranks.count() * plan.recipe.accumulate):
            raise MuonbenchError(
                f"the batch size {plan.recipe.batch_size} must be a multiple of the {ranks.count()} ranks times the"
                f" {plan.recipe.accumulate} accumulation steps"
            )
        run = Run(Path(out) if out else ranks.on_first(lambda: default_path(plan.recipe, plan.identity)))
        ranks.on_first(lambda: run.check_free(plan.identity))
        if dry_run:
            print(preview(plan, run, runtime))
        else:
            with ranks.exclusive(run.path / LOCK, run.path):
                compares = compare and plan.recipe.init and plan.threats
                initial = copy_of(plan.model) if compares else None
                if loop := _open_loop(plan, run, runtime, workers):
                    _carry_out(loop, checkpoint_seconds, tensorboard, callbacks)
                    if initial:
                        _compare(initial, loop)
    return run


def _validate_as_it_began(plan: Plan, run: Run, stored: RunInfo) -> None:
    """For a run that is older than --val-norms. The scores of its epochs must all mean the same."""
    norms = migrate.val_norms(stored.recipe)
    if plan.recipe.select == "union" and (unasked := sorted(set(norms) - set(plan.recipe.val_norms))):
        log.warning(
            "%s is from a version that chose best/ in %s too, which it does not train in, and it keeps to that."
            " For a run that goes by its own norms, use another --out.",
            run.path,
            " and ".join(map(label, unasked)),
        )
    plan.recipe.val_norms = norms
    plan.identity.recipe["val_norms"] = None


def _open_loop(plan: Plan, run: Run, runtime: Runtime, workers: int) -> Loop | None:
    """None if the run is finished."""
    stored = ranks.on_first(lambda: run.check_free(plan.identity))
    if stored:
        ranks.on_first(lambda: plan.require_images_of(run.path, stored))
    if stored and stored.plugins is None and plan.identity.plugins:
        log.warning(
            "%s is from a version that did not record the code of plug-ins, so that was not compared.", run.path
        )
    if stored and stored.recipe["val_norms"] is None:
        _validate_as_it_began(plan, run, stored)
    if stored and stored.status == "diverged":
        raise Diverged(f"{run.path} diverged in epoch {stored.epoch + 1}. Try a lower --lr")
    if stored and stored.status == "finished":
        run.check_whole()
        log.info("%s is already done.", run.path)
        return None
    if stored and (precision := run.precision or runtime.precision) != runtime.precision:
        log.warning("%s began in %s, and goes on in that precision.", run.path, precision)
        runtime = replace(runtime, precision=precision)
    fit_initial(plan, runtime)
    learner = proven_learner(plan, runtime, keeps_precision=bool(stored))
    plan.identity = plan.identity.model_copy(update={"precision": learner.runtime.precision})
    loop = Loop(plan, run, learner, workers)
    ranks.on_first(lambda: remove_partials(run.path))
    if not stored:
        ranks.on_first(lambda: plan.identity.save(run.path / RUN))
    split = ", ".join(f"{rule} {count:,}" for rule, count in learner.split.items())
    log.info("Training %s on %s. Parameters: %s.", run.path, runtime.device, split)
    return loop


def _carry_out(loop: Loop, checkpoint_seconds: float, tensorboard: bool, callbacks: Sequence[Callback]) -> None:
    with ExitStack() as stack:
        if tensorboard and ranks.rank() == 0:
            callbacks = [
                stack.enter_context(tensorboard_callback(loop.run.path / "tensorboard", loop.progress.rows)),
                *callbacks,
            ]
        loop.train(checkpoint_seconds, stack.enter_context(stop_requests()), callbacks)


def _compare(initial: Classifier, loop: Loop) -> None:
    from muonbench.training.comparison import log_comparison  # Few runs need all of the attacks.

    best_weights = loop.best_weights()
    ranks.on_first(lambda: log_comparison(initial, best_weights, loop.plan, loop.runtime))
