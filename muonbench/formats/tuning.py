"""The stored result of one cell's tuning trials."""

from collections.abc import Sequence
from typing import Any, ClassVar

from pydantic import BaseModel, Field

from muonbench.formats.documents import Document
from muonbench.formats.places import Described


class Trial(BaseModel):
    options: dict[str, Any]
    score: float | None
    """The best validation score; None if the trial diverged."""


def best_options(trials: Sequence[Trial]) -> dict[str, Any] | None:
    """Among equal scores, the earliest wins. It is None if every trial diverged."""
    finished = [trial for trial in trials if trial.score is not None]
    return max(finished, key=lambda trial: trial.score or 0).options if finished else None


class TuningResult(Document):
    FORMAT: ClassVar[str] = "muonbench.tuning"

    recipe: Described
    """The options that the trials share."""
    code: dict[str, str] | None = None
    """The hashes of the user's code in the trials, by the part that it plays. Not known before version 3."""
    metric: str
    samples: int | None = Field(None, ge=1)
    """The validation images behind each score. Not known before version 3."""
    trials: list[Trial] = Field(min_length=1)
    warnings: list[str] = []

    @property
    def chosen(self) -> dict[str, Any] | None:
        return best_options(self.trials)

    def tied_with_the_best(self) -> list[Trial]:
        """The trials within two standard errors of the best score, which is among them."""
        scores = {place: trial.score for place, trial in enumerate(self.trials) if trial.score is not None}
        best = max(scores.values(), default=0.0)
        noise = 2 * (max(0.0, best * (1 - best)) / self.samples) ** 0.5 if self.samples else 0.0
        return [self.trials[place] for place, score in scores.items() if score >= best - noise]
