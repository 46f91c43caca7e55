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
    """Of equal scores, the earliest. None if every trial diverged."""
    finished = [trial for trial in trials if trial.score is not None]
    return max(finished, key=lambda trial: trial.score or 0).options if finished else None


class TuningResult(Document):
    FORMAT: ClassVar[str] = "muonbench.tuning"

    recipe: Described
    """The options that the trials share."""
    code: dict[str, str] | None = None
    """The hashes of the user's code in the trials, by the part that it plays. Not known before version 3."""
    metric: str
    trials: list[Trial] = Field(min_length=1)
    warnings: list[str] = []

    @property
    def chosen(self) -> dict[str, Any] | None:
        return best_options(self.trials)
