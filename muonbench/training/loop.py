"""Epochs of steps, with validation, checkpoints and resume."""

import copy
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from muonbench.checkpoint import load_state, save_state
from muonbench.data.images import Batches
from muonbench.diagnostics.dynamics import descent_terms
from muonbench.diagnostics.margins import first_order_radii, margins_and_gradients
from muonbench.diagnostics.spectra import layer_spectra, summarise
from muonbench.errors import Diverged, Interrupted
from muonbench.formats import migrate
from muonbench.formats.manifest import RUN, STATE, RunSettings, Status, Training
from muonbench.formats.threat import label
from muonbench.models.folder import open_model
from muonbench.optimizers.build import optimizer_libraries
from muonbench.runtime import ranks
from muonbench.runtime.frozen import copy_of
from muonbench.runtime.progress_bar import clock, progress_bar
from muonbench.runtime.randomness import forked
from muonbench.training.batches import epoch_batches
from muonbench.training.folder import Run
from muonbench.training.learner import Learner
from muonbench.training.plan import Plan
from muonbench.training.progress import NO_SCORE, Progress, epoch_score
from muonbench.training.projection import project, try_normal_epoch
from muonbench.training.proven import images_in_fp32
from muonbench.training.sampler import NormSampler
from muonbench.training.validation import validate, validation_name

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
        self.learner, self.workers, recipe = learner, workers, plan.recipe
        self.sampler = NormSampler(len(recipe.norms), recipe.norm_choice, recipe.batch_size, recipe.seed)
        self.progress = Progress(len(recipe.norms), self.runtime.device)
        if (run.path / STATE).is_file():
            self._resume()
        self.saved_at = time.monotonic()

    def train(
        self, checkpoint_seconds: float, stop_requested: Callable[[], bool], callbacks: Sequence[Callback] = ()
    ) -> None:
        def state() -> tuple[str, float, float]:
            epoch = min(len(self.progress.rows) + 1, self.recipe.epochs)
            return f"epoch {epoch} of {self.recipe.epochs}", self.progress.step, self.learner.total_steps

        with progress_bar(state):
            while not self._finished():
                self._begin_epoch(stop_requested)
                for _ in self._epoch():
                    # Ranks must agree to stop, and agreeing costs a sync.
                    if ranks.count() == 1 or self.progress.step % SYNC_STEPS == 0:
                        self._pause_if_due(checkpoint_seconds, stop_requested())
                self._end_epoch()
                self._log_epoch()
                for callback in callbacks if ranks.rank() == 0 else ():
                    callback(copy.deepcopy(self.progress.rows[-1]))
        self._close("finished")

    def _batches(self, steps: slice = slice(None)) -> Batches:
        return epoch_batches(self.plan, len(self.progress.rows), steps, self.runtime.device, self.workers)

    def _norms(self, step: int) -> list[int]:
        return list(range(len(self.recipe.norms))) if self.learner.attack.splits_batches else self.sampler.choose(step)

    def _begin_epoch(self, stop_requested: Callable[[], bool]) -> None:
        """It changes only what the state at the last epoch's end determines, so a resumed run does the same."""
        recipe, learner, fresh = self.recipe, self.learner, self.progress.step % self.plan.steps_per_epoch == 0
        collapsed = bool(self.progress.validated.get("collapsed"))
        takes_apgd = collapsed or len(self.progress.rows) >= recipe.epochs - recipe.apgd_epochs
        learner.attack = learner.attacks["apgd" if takes_apgd else recipe.adversary]
        if fresh and collapsed and self.progress.just_validated:
            learner.restart_from(self.best_weights())

        def normal_epoch() -> None:
            for step, (images, labels) in enumerate(self._batches(), self.progress.step):
                learner.step(step, images, labels, [])
                if step % SYNC_STEPS == 0 and any(ranks.gather(stop_requested())):
                    raise self._interruption()

        if fresh and recipe.gradient_projection:
            learner.model.train()  # The epoch's change of the weights is measured in one mode.
            self.progress.projection = try_normal_epoch(learner, normal_epoch)

    def best_weights(self) -> dict[str, torch.Tensor]:
        """As they are in eval mode."""
        return ranks.on_first(lambda: open_model(self.run.best, trust_code=True)[0].network.state_dict())

    def _epoch(self) -> Iterator[None]:
        """Take the epoch's remaining steps, yielding between them."""
        for images, labels in self._batches(slice(self.progress.step % self.plan.steps_per_epoch, None)):
            loss, tally = self.learner.step(self.progress.step, images, labels, self._norms(self.progress.step))
            self.progress.recent += ranks.total(torch.cat([loss[None] / ranks.count(), *tally]))
            self.progress.step += 1
            if self.progress.step % SYNC_STEPS == 0:
                self._read_tally()
            if self.progress.step % self.plan.steps_per_epoch:
                yield

    def _for_statistics(self) -> Iterator[tuple[torch.Tensor, torch.Tensor, list[int]]]:
        for step, batch in enumerate(self._batches(slice(_STATISTICS_BATCHES))):
            yield *batch, self._norms(step)

    def _read_tally(self) -> None:
        recent = self.progress.recent.cpu().double()
        count = len(self.recipe.norms)
        if not math.isfinite(recent[0]):
            self._diverge("loss is")
        if not self.learner.attack.splits_batches:
            self.sampler.observe(recent[1 : 1 + count].tolist(), recent[1 + count :].tolist())
        self.progress.epoch_tally += recent
        self.progress.recent.zero_()

    def _check_weights(self) -> None:
        if not all(bool(tensor.isfinite().all()) for tensor in self.learner.model.state_dict().values()):
            self._diverge("weights are")

    def _diverge(self, what: str) -> None:
        self._close("diverged")
        kept = f"The best model so far is in {self.run.best}. " if self.progress.validated else ""
        raise Diverged(
            f"{self.run.path} diverged: its {what} not finite by step {self.progress.step}. {kept}Try a lower --lr"
        )

    def _pause_if_due(self, checkpoint_seconds: float, stop: bool) -> None:
        wishes = ranks.gather((stop, time.monotonic() - self.saved_at >= checkpoint_seconds))
        if any(map(any, wishes)):
            self._check_weights()
            self._save()
        if any(stop for stop, _ in wishes):
            raise self._interruption()

    def _interruption(self) -> Interrupted:
        return Interrupted(
            f"stopped at step {self.progress.step} of {self.learner.total_steps}; the same command goes on"
        )

    def _end_epoch(self) -> None:
        self._read_tally()
        if self.progress.projection:
            project(self.learner, self.progress.projection, self.recipe.gradient_projection)
            self.learner.refresh_statistics(self._for_statistics())
            self.progress.projection = {}
        self._check_weights()
        self.learner.take_evaluation_weights(self._for_statistics())
        epoch, (loss, *counts) = len(self.progress.rows) + 1, self.progress.epoch_tally.tolist()
        row: dict[str, Any] = {"epoch": epoch, "step": self.progress.step, "lr": self.recipe.lr}
        if self.recipe.lr:
            row["lr"] *= self.learner.rate_factor(self.progress.step - 1)
        row["train_loss"] = loss / self.plan.steps_per_epoch
        for norm, fooled, seen in zip(self.recipe.norms, counts, counts[len(counts) // 2 :], strict=False):
            row[f"train_error_{norm}"] = fooled / seen if seen and not self.learner.attack.splits_batches else None
            row[f"share_{norm}"] = seen / (self.plan.steps_per_epoch * self.recipe.batch_size)
        self.progress.epoch_tally.zero_()
        if epoch % self.recipe.val_every == 0 or epoch == self.recipe.epochs:
            row |= self._validation_columns()
        self.progress.scores.append(epoch_score(row, self.recipe.select))
        if self.recipe.diagnostics_every and epoch % self.recipe.diagnostics_every == 0 and ranks.rank() == 0:
            row |= self._diagnose()
        self.progress.tick()
        self.progress.rows.append(row | {"seconds": self.progress.seconds})
        # The state goes first: whatever a kill leaves unpublished, a resume publishes from it.
        self._save()
        if self.progress.just_validated:
            ranks.on_first(self._publish)

    def _validation_columns(self) -> dict[str, float]:
        start = time.monotonic()
        row = self._validate(self.learner.published)
        row["validation_seconds"] = time.monotonic() - start
        score = epoch_score(row, self.recipe.select)
        row["best_minus_last"] = max([*self.progress.scores, score]) - score
        may_collapse = self.learner.attacks[self.recipe.adversary].may_collapse and self.recipe.norms
        if may_collapse and self.recipe.collapse_guard:
            # On few images, chance alone moves the score further than that.
            row["collapsed"] = int(row["best_minus_last"] > max(_COLLAPSE, 2 * len(self.plan.validation) ** -0.5))
        return row

    def _diagnose(self) -> dict[str, Any]:
        start = time.monotonic()
        layers = layer_spectra(self.learner.matrices)
        for name, ceiling in self.learner.ceilings.now.items():
            layers[name]["ceiling"] = ceiling
        terms = descent_terms(self.learner.optimizer, self.learner.matrices)
        model = self.learner.model.eval()
        margins, gradients = margins_and_gradients(model, self.plan.validation, 64, images_in_fp32(self.plan))
        terms |= first_order_radii(margins, gradients, self.recipe.eps)
        return summarise(layers) | terms | {"diagnostics_seconds": time.monotonic() - start, "layers": layers}

    def _validate(self, model: torch.nn.Module) -> dict[str, float]:
        with forked(self.runtime.device, self.recipe.seed, "validation"):
            return validate(model, self.plan, self.runtime)

    def _finished(self) -> bool:
        stalled = self.progress.epochs_without_gain >= (self.recipe.patience or math.inf)
        return len(self.progress.rows) == self.recipe.epochs or (stalled and self.progress.just_validated)

    def _save(self) -> None:
        state = (
            self.progress.state_dict()
            | self.sampler.state_dict()
            | {"learner": self.learner.state_dict(), "validation": validation_name(self.recipe)}
        )
        ranks.on_first(lambda: save_state(self.run.path / STATE, state))
        self.saved_at = time.monotonic()

    def _resume(self) -> None:
        state = migrate.training_state(load_state(self.run.path / STATE), self.recipe.select)
        self.learner.load_state_dict(state["learner"])
        self.progress.load_state_dict(state)
        self.sampler.load_state_dict(state)
        log.info("Resuming at step %d of %d.", self.progress.step, self.learner.total_steps)
        if self.progress.step % self.plan.steps_per_epoch == 0 and self.progress.just_validated:
            ranks.on_first(self._publish)
        if self.progress.validated and state["validation"] != validation_name(self.recipe):
            self._rescore_best()

    def _rescore_best(self) -> None:
        """No later epoch could beat a score from a weaker validation attack."""
        model, epoch = copy_of(self.learner.published).eval(), self.progress.best_epoch
        model.network.load_state_dict(self.best_weights())
        score = epoch_score(self._validate(model), self.recipe.select)
        self.progress.scores = [score if row["epoch"] == epoch else NO_SCORE for row in self.progress.rows]

    def _publish(self) -> None:
        training = Training(
            **self.plan.identity.model_dump(include=set(RunSettings.model_fields)),
            seed=self.recipe.seed,
            epoch=len(self.progress.rows),
            steps=self.progress.step,
            seconds=self.progress.seconds,
            validation=validation_name(self.recipe),
            libraries=optimizer_libraries(self.learner.optimizer),
            parameter_split=self.learner.split,
            history=self.progress.history(),
            ceilings=self.learner.ceilings.peak if self.recipe.ema else self.learner.ceilings.now,
        )
        facts = {
            "training": training,
            "clean_accuracy": self.progress.rows[-1]["val_clean"],
            "training_images": self.plan.seen_images,
        }
        manifest = self.plan.manifest.model_copy(update=facts | {"environment": self.runtime.describe()})
        self.run.publish(
            self.learner.published.eval(),
            manifest,
            self.plan.code_files,
            self.progress.rows,
            self.progress.best_epoch == len(self.progress.rows),
        )
        self._write_info("running")

    def _write_info(self, status: Status) -> None:
        facts = {"status": status, "epoch": len(self.progress.rows), "seconds": self.progress.seconds}
        self.plan.identity.model_copy(update=facts).save(self.run.path / RUN)

    def _close(self, status: Status) -> None:
        ranks.on_first(lambda: self.run.close(status, self.progress.seconds, self.progress.history()))
        ranks.on_first(lambda: self._write_info(status))

    def _log_epoch(self) -> None:
        row, epoch = self.progress.rows[-1], len(self.progress.rows)
        scores = "  ".join(f"{label(k[4:])} {100 * v:.1f}" for k, v in row.items() if k.startswith("val_"))
        left = clock(self.progress.seconds / epoch * (self.recipe.epochs - epoch))
        scores = scores and f"  validation: {scores}"
        log.info("Epoch %d/%d  loss %.3f%s  ETA %s", epoch, self.recipe.epochs, row["train_loss"], scores, left)
        if row.get("one_answer"):
            log.warning(
                "The model gives nearly every image one answer. If that lasts, try --radius-warmup 0.5 or a lower --lr."
            )
        if row.get("collapsed"):
            then = "" if self._finished() else "The next epoch starts from those weights, and takes APGD."
            log.warning(
                "Robustness has collapsed since epoch %d, which best/ holds. %s", self.progress.best_epoch, then
            )
