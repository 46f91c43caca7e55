"""Which norms a batch is attacked in."""

import random
from typing import Any

from muonbench.runtime.randomness import derive_seed

_MEMORY = 50
"""Batches of a norm over which its running error forgets."""


class NormSampler:
    """E-AT (arXiv:2105.12508) draws a norm in proportion to its running robust error."""

    def __init__(self, norms: int, choice: str, batch_size: int, seed: int) -> None:
        self.choice, self.batch_size, self.seed = choice, batch_size, seed
        self.errors = [1.0] * norms

    def state_dict(self) -> dict[str, Any]:
        return {"norm_errors": self.errors}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.errors = state["norm_errors"]

    def choose(self, step: int) -> list[int]:
        """Positions in the recipe's norms."""
        every = list(range(len(self.errors)))
        if self.choice == "max" or len(every) < 2:
            return every
        # The floor keeps a norm in play after its error has reached zero.
        weights = [max(error, 1e-3) for error in self.errors] if self.choice == "error" else None
        return random.Random(derive_seed(self.seed, "norm", step)).choices(every, weights)

    def observe(self, fooled: list[float], seen: list[float]) -> None:
        """Counts of samples in each norm since the last call."""
        for norm, count in enumerate(seen):
            if count:
                kept = (1 - 1 / _MEMORY) ** (count / self.batch_size)
                self.errors[norm] = kept * self.errors[norm] + (1 - kept) * fooled[norm] / count
