"""Epochs of steps, with validation, checkpoints and resume."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tqdm import tqdm

from muonbench.checkpoint import load_state, load_tensors, save_state
from muonbench.data.images import Batches
from muonbench.diagnostics.dynamics import descent_terms
from muonbench.diagnostics.margins import first_order_radii, margins_and_gradients
from muonbench.diagnostics.spectra import layer_spectra, summarise
from muonbench.errors import Diverged, Interrupted
from muonbench.formats.manifest import RUN, STATE, WEIGHTS, Status, Training
from muonbench.formats.threat import label
from muonbench.optimizers.build import parameter_split
from muonbench.runtime import ranks, threads
from muonbench.runtime.frozen import copy_of
from muonbench.runtime.randomness import forked
from muonbench.training.batches import epoch_batches
from muonbench.training.folder import Run
from muonbench.training.learner import Learner
from muonbench.training.plan import Plan
from muonbench.training.projection import Projection, project, try_normal_epoch
from muonbench.training.sampler import NormSampler
from muonbench.training.schedule import rate_factor
from muonbench.training.validation import validate

log = logging.getLogger(__name__)

SYNC_STEPS = 16
"""The host reads the loss and the robust errors once in this many steps."""


_STATISTICS_BATCHES = 16
_COLLAPSE = 0.08
"""A validation score this far under the best means that a single-step run has collapsed. Healthy runs dip less."""

Callback = Callable[[dict[str, Any]], object]


class Loop:
    def __init__(self, plan: Plan, run: Run, learner: Learner, workers: int = 0) -> None:
        self.plan, self.recipe, self.run, self.runtime = plan, plan.recipe, run, learner.runtime
        self.learner, self.sampler, self.workers = learner, NormSampler(plan.recipe), workers
        self.split = parameter_split(self.learner.optimizer, plan.recipe.optimizer)
        self.step, self.seconds = 0, 0.0
        self.rows: list[dict[str, Any]] = []
        self.scores: list[float] = []
        """By which `best/` is chosen, one for each row."""
        self.projection: Projection = {}
        self.threads: list[int] | None = None
        """The choice of threads that a resumed run had."""
        # Each tally is the summed loss, then the fooled samples in each norm, then the attacked ones.
        self.recent = torch.zeros(1 + 2 * len(plan.recipe.norms), device=self.runtime.device)
        self.epoch_tally = torch.zeros(len(self.recent), dtype=torch.float64)
        if (run.path / STATE).is_file():
            self._resume()
        self.clock = self.saved_at = time.monotonic()

    def train(
        self, checkpoint_seconds: float, stop_requested: Callable[[], bool], callbacks: Sequence[Callback] = ()
    ) -> None:
        hidden = True if ranks.rank() or not log.isEnabledFor(logging.INFO) else None
        with tqdm(total=self.learner.total_steps, initial=self.step, unit="step", disable=hidden, leave=False) as bar:
            while not self._finished():
                self._begin_epoch(stop_requested)
                for _ in self._epoch():
                    bar.update()
                    # Ranks must agree to stop, and agreeing costs a sync.
                    if ranks.count() == 1 or self.step % SYNC_STEPS == 0:
                        self._pause_if_due(checkpoint_seconds, stop_requested())
                self._end_epoch()
                with tqdm.external_write_mode():
                    self._log_epoch()
                for callback in callbacks if ranks.rank() == 0 else ():
                    callback(copy.deepcopy(self.rows[-1]))
        self._close("finished")

    def _batches(self, steps: slice = slice(None)) -> Batches:
        return epoch_batches(self.plan, len(self.rows), steps, self.runtime.device, self.workers)

    def _norms(self, step: int) -> list[int]:
        return list(range(len(self.recipe.norms))) if self.learner.attack.splits_batches else self.sampler.choose(step)

    def _begin_epoch(self, stop_requested: Callable[[], bool]) -> None:
        """It changes only what the state at the last epoch's end determines, so a resumed run does the same."""
        recipe, learner, fresh = self.recipe, self.learner, self.step % self.plan.steps_per_epoch == 0
        collapsed = bool(self.rows and self.rows[-1].get("collapsed"))
        takes_apgd = collapsed or len(self.rows) >= recipe.epochs - recipe.apgd_epochs
        learner.attack = learner.attacks["apgd" if takes_apgd else recipe.adversary]
        if fresh and collapsed:
            learner.restart_from(self._best_weights())

        def normal_epoch() -> None:
            for step, (images, labels) in enumerate(self._batches(), self.step):
                learner.step(step, images, labels, [])
                if step % SYNC_STEPS == 0 and any(ranks.gather(stop_requested())):
                    raise self._interruption()

        if fresh and recipe.gradient_projection:
            self.projection = try_normal_epoch(learner, normal_epoch)

    def _best_weights(self) -> dict[str, torch.Tensor]:
        return ranks.on_first(lambda: load_tensors(self.run.best / WEIGHTS)[0])

    def _epoch(self) -> Iterator[None]:
        """Take the epoch's remaining steps, yielding between them."""
        for images, labels in self._batches(slice(self.step % self.plan.steps_per_epoch, None)):
            loss, tally = self.learner.step(self.step, images, labels, self._norms(self.step))
            self.recent += ranks.total(torch.cat([loss[None] / ranks.count(), *tally]))
            self.step += 1
            if self.step % SYNC_STEPS == 0:
                self._read_tally()
            if self.step % self.plan.steps_per_epoch:
                yield

    def _for_statistics(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[int]]]:
        for step, batch in enumerate(self._batches(slice(_STATISTICS_BATCHES))):
            yield *batch, self._norms(step)

    def _read_tally(self) -> None:
        recent, count = self.recent.to("cpu", torch.float64), len(self.recipe.norms)
        if not math.isfinite(recent[0]):
            self._diverge("loss is")
        if not self.learner.attack.splits_batches:
            self.sampler.observe(recent[1 : 1 + count].tolist(), recent[1 + count :].tolist())
        self.epoch_tally += recent
        self.recent.zero_()

    def _check_weights(self) -> None:
        if not all(bool(tensor.isfinite().all()) for tensor in self.learner.model.state_dict().values()):
            self._diverge("weights are")

    def _diverge(self, what: str) -> None:
        self._close("diverged")
        kept = f"The best model so far is in {self.run.best}. " if self.rows else ""
        raise Diverged(f"{self.run.path} diverged: its {what} not finite by step {self.step}. {kept}Try a lower --lr")

    def _pause_if_due(self, checkpoint_seconds: float, stop: bool) -> None:
        wishes = ranks.gather((stop, time.monotonic() - self.saved_at >= checkpoint_seconds))
        if any(map(any, wishes)):
            self._check_weights()
            self._save()
        if any(stop for stop, _ in wishes):
            raise self._interruption()

    def _interruption(self) -> Interrupted:
        return Interrupted(f"stopped at step {self.step} of {self.learner.total_steps}; the same command goes on")

    def _end_epoch(self) -> None:
        self._read_tally()
        if self.projection:
            project(self.learner, self.projection, self.recipe.gradient_projection)
            self.learner.refresh_statistics(self._for_statistics())
            self.projection = {}
        self._check_weights()
        self.learner.take_evaluation_weights(self._for_statistics())
        epoch, (loss, *counts) = len(self.rows) + 1, self.epoch_tally.tolist()
        row: dict[str, Any] = {"epoch": epoch, "step": self.step, "lr": self.recipe.lr}
        if self.recipe.lr:
            row["lr"] *= rate_factor(self.recipe, self.step - 1, self.learner.total_steps)
        row["train_loss"] = loss / self.plan.steps_per_epoch
        for norm, fooled, seen in zip(self.recipe.norms, counts, counts[len(counts) // 2 :], strict=False):
            row[f"train_error_{norm}"] = fooled / seen if seen and not self.learner.attack.splits_batches else None
            row[f"share_{norm}"] = seen / (self.plan.steps_per_epoch * self.recipe.batch_size)
        self.epoch_tally.zero_()
        start = time.monotonic()
        row |= self._validate(self.learner.published)
        row["validation_seconds"] = time.monotonic() - start
        self.scores.append(row[f"val_{self.recipe.select}"])
        row["best_minus_last"] = max(self.scores) - self.scores[-1]
        if self.recipe.adversary != "apgd" and self.recipe.norms:
            # On few images, chance alone moves the score further than that.
            row["collapsed"] = int(row["best_minus_last"] > max(_COLLAPSE, 2 * len(self.plan.validation) ** -0.5))
        if self.recipe.diagnostics_every and epoch % self.recipe.diagnostics_every == 0 and ranks.rank() == 0:
            row |= self._diagnose()
        self._tick()
        self.rows.append(row | {"seconds": self.seconds})
        # The state goes first: whatever a kill leaves unpublished, a resume publishes from it.
        self._save()
        ranks.on_first(self._publish)

    def _diagnose(self) -> dict[str, Any]:
        start = time.monotonic()
        layers = layer_spectra(self.learner.matrices)
        for name, ceiling in self.learner.ceilings.now.items():
            layers[name]["ceiling"] = ceiling
        terms = descent_terms(self.learner.optimizer, self.learner.matrices)
        margins, gradients = margins_and_gradients(self.learner.model.eval(), self.plan.validation, samples=64)
        terms |= first_order_radii(margins, gradients, self.recipe.eps)
        return summarise(layers) | terms | {"diagnostics_seconds": time.monotonic() - start, "layers": layers}

    def _validate(self, model: torch.nn.Module) -> dict[str, float]:
        with forked(self.runtime.device, self.recipe.seed, "validation"):
            return validate(model, self.plan, self.runtime)

    def _best_epoch(self) -> int:
        """Of equal scores, the latest."""
        return max(enumerate(self.scores, 1), key=lambda item: (item[1], item[0]))[0]

    def _finished(self) -> bool:
        scores, patience = self.scores, self.recipe.patience
        stalled = patience and scores and len(scores) - 1 - scores.index(max(scores)) >= patience
        return len(scores) == self.recipe.epochs or bool(stalled)

    def _history(self) -> dict[str, list[float | None]]:
        names = dict.fromkeys(name for row in self.rows for name in row if name != "layers")
        return {
            name: [None if row.get(name) is None else float(f"{row[name]:.7g}") for row in self.rows] for name in names
        }

    def _tick(self) -> None:
        now = time.monotonic()
        self.seconds, self.clock = self.seconds + now - self.clock, now

    def _save(self) -> None:
        self._tick()
        names = ("step", "seconds", "rows", "scores", "recent", "epoch_tally", "projection")
        progress = {name: getattr(self, name) for name in names}
        state = progress | {"learner": self.learner.state_dict(), "norm_errors": self.sampler.errors}
        state["threads"] = threads.automatic_choice()
        ranks.on_first(lambda: save_state(self.run.path / STATE, state))
        self.saved_at = time.monotonic()

    def _resume(self) -> None:
        state = load_state(self.run.path / STATE)
        self.learner.load_state_dict(state["learner"])
        self.step, self.seconds, self.rows = state["step"], state["seconds"], state["rows"]
        self.recent.copy_(state["recent"])
        self.epoch_tally, self.sampler.errors = state["epoch_tally"], state["norm_errors"]
        self.scores = state.get("scores") or [row[f"val_{self.recipe.select}"] for row in self.rows]
        self.projection, self.threads = state.get("projection", {}), state.get("threads")
        log.info("Resuming at step %d of %d.", self.step, self.learner.total_steps)
        if self.step % self.plan.steps_per_epoch == 0:
            ranks.on_first(self._publish)
        if self.rows and "scores" not in state:
            self._rescore_best()

    def _rescore_best(self) -> None:
        """A format 1 state holds scores from a weaker validation attack, which no later epoch could beat."""
        model, epoch = copy_of(self.learner.published), self._best_epoch()
        model.network.load_state_dict(self._best_weights())
        score = self._validate(model)[f"val_{self.recipe.select}"]
        self.scores = [score if number == epoch else -1.0 for number in range(1, len(self.rows) + 1)]

    def _publish(self) -> None:
        training = Training(
            recipe=self.plan.identity.recipe,
            seed=self.recipe.seed,
            epoch=len(self.rows),
            steps=self.step,
            seconds=self.seconds,
            data_sha256=self.plan.identity.data_sha256,
            init_sha256=self.plan.identity.init_sha256,
            code_sha256=self.plan.identity.code_sha256,
            extra_sha256=self.plan.identity.extra_sha256,
            parameter_split=self.split,
            history=self._history(),
            ceilings=self.learner.ceilings.peak if self.recipe.ema else self.learner.ceilings.now,
        )
        facts = {
            "training": training,
            "clean_accuracy": self.rows[-1]["val_clean"],
            "training_images": self.plan.seen_images,
        }
        manifest = self.plan.manifest.model_copy(update=facts | {"environment": self.runtime.describe()})
        self.run.publish(
            self.learner.published.network,
            manifest,
            self.plan.code_files,
            self.rows,
            self._best_epoch() == len(self.rows),
        )
        self._write_info("running")

    def _write_info(self, status: Status) -> None:
        facts = {"status": status, "epoch": len(self.rows), "seconds": self.seconds}
        self.plan.identity.model_copy(update=facts).save(self.run.path / RUN)

    def _close(self, status: Status) -> None:
        ranks.on_first(lambda: self.run.close(status, self.seconds, self._history()))
        ranks.on_first(lambda: self._write_info(status))

    def _log_epoch(self) -> None:
        row, epoch = self.rows[-1], len(self.rows)
        scores = "  ".join(f"{label(k[4:])} {100 * v:.1f}" for k, v in row.items() if k.startswith("val_"))
        left = tqdm.format_interval(self.seconds / epoch * (self.recipe.epochs - epoch))
        log.info(
            "Epoch %d/%d  loss %.3f  validation: %s  ETA %s", epoch, self.recipe.epochs, row["train_loss"], scores, left
        )
        if row.get("collapsed"):
            then = "The next epoch starts from those weights, and takes APGD." * (not self._finished())
            log.warning("Robustness has collapsed since epoch %d, which best/ holds. %s", self._best_epoch(), then)
