"""How far a run has got, and what it has measured on the way."""

import time
from collections.abc import Mapping
from typing import Any

import torch

from muonbench.training.projection import Projection

_STORED = ("step", "seconds", "rows", "scores", "recent", "epoch_tally", "projection")
NO_SCORE = -1.0
"""The score of an epoch that was not validated, or was validated by another attack."""


def is_validated(row: Mapping[str, Any]) -> bool:
    return "val_clean" in row


def epoch_score(row: Mapping[str, Any], metric: str | None) -> float:
    """By which `best/` is chosen. No attack changes a constant answer, so such an epoch comes under every other."""
    if not is_validated(row):
        return NO_SCORE
    return -1e-9 if row.get("one_answer") else row.get("val_balanced", row[f"val_{metric}"])


class Progress:
    def __init__(self, norms: int, device: torch.device) -> None:
        self.step, self.seconds, self._clock = 0, 0.0, time.monotonic()
        self.rows: list[dict[str, Any]] = []
        self.scores: list[float] = []
        """By which `best/` is chosen, one for each row."""
        self.projection: Projection = {}
        # Each tally is the summed loss, then the fooled samples in each norm, then the attacked ones.
        self.recent = torch.zeros(1 + 2 * norms, device=device)
        self.epoch_tally = torch.zeros(len(self.recent), dtype=torch.float64)

    @property
    def validated(self) -> dict[str, Any]:
        """The row of the latest epoch that was validated, and empty before the first."""
        return next(filter(is_validated, reversed(self.rows)), {})

    @property
    def just_validated(self) -> bool:
        return bool(self.rows) and is_validated(self.rows[-1])

    @property
    def best_epoch(self) -> int:
        """Among equal scores, the latest wins."""
        return max(enumerate(self.scores, 1), key=lambda item: (item[1], item[0]))[0]

    @property
    def epochs_without_gain(self) -> int:
        return len(self.scores) - 1 - self.scores.index(max(self.scores)) if self.scores else 0

    def history(self) -> dict[str, list[float | None]]:
        names = dict.fromkeys(name for row in self.rows for name in row if name != "layers")
        return {
            name: [None if row.get(name) is None else float(f"{row[name]:.7g}") for row in self.rows] for name in names
        }

    def tick(self) -> None:
        now = time.monotonic()
        self.seconds, self._clock = self.seconds + now - self._clock, now

    def state_dict(self) -> dict[str, Any]:
        self.tick()
        return {name: getattr(self, name) for name in _STORED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[name] for name in _STORED} | {"recent": state["recent"].to(self.recent)})
        self._clock = time.monotonic()
