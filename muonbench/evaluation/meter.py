"""How many passes an evaluation is likely to take, and how far it has got."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from muonbench.attacks.apgd import APGD
from muonbench.attacks.autoattack import AutoAttack, ReferenceSquare
from muonbench.attacks.base import Attack
from muonbench.attacks.fast.race import L0Race, PatchRace, Race
from muonbench.attacks.grid import Grid
from muonbench.attacks.scores_only.attack import ScoresOnly
from muonbench.formats.threat import Threat
from muonbench.threats.norm import get_norm

_CURVE_PASSES = {False: 600, True: 1800}
"""In a dense norm, and in a sparse one."""


def _passes(attack: Attack, sparse: bool) -> int | None:
    """Forward and backward, for one image that survives. None for an attack that does not say."""
    if isinstance(attack, ScoresOnly):
        return attack.queries
    if isinstance(attack, L0Race | PatchRace | Grid):
        return 100 if isinstance(attack, Grid) else 500
    if isinstance(attack, Race):
        return round(attack.caution * (400 if sparse else 50))  # On a smooth model.
    if isinstance(attack, APGD):
        return 2 * attack.steps * ((attack.restarts or (5 if sparse else 1)) + (attack.targets or (5 if sparse else 9)))
    if isinstance(attack, AutoAttack | ReferenceSquare):
        return 9800 if isinstance(attack, AutoAttack) else 5000
    options = {name: value for name, value in attack.model_dump().items() if isinstance(value, int)}
    runs = options.get("restarts", 1) * options.get("searches", 1)
    return options.get("queries") or 2 * options.get("steps", 0) * runs or None


def expected_passes(attacks: Iterable[tuple[str, Attack]], threat: Threat, curve: bool) -> tuple[int, list[str]]:
    """For one correctly classified image; and the names of the attacks that this leaves out."""
    sparse = threat.is_ball and get_norm(threat.norm).sparse
    costs = {name: _passes(attack, sparse) for name, attack in attacks}
    total = sum(filter(None, costs.values())) + (_CURVE_PASSES[sparse] if curve and threat.is_ball else 0)
    return total, [name for name, cost in costs.items() if cost is None]


@dataclass
class Meter:
    """The state of the progress bar. The work is in parts, each of an expected number of passes."""

    passes: Callable[[], int] = lambda: 0
    parts: list[float] = field(default_factory=list)
    """The present one, and those to come."""
    title: str = ""
    blocks_done: float = 0.0
    """The share of the present stage."""
    _done: float = 0.0
    _begun_at: int = 0

    def expect(self, parts: Iterable[float], passes: Callable[[], int]) -> None:
        """From now on. `passes` counts those made so far."""
        self.passes, self.parts, self._begun_at = passes, list(parts), passes()

    def next_part(self) -> None:
        self._done, self._begun_at = self._done + sum(self.parts[:1]), self.passes()
        self.parts = self.parts[1:]

    def __call__(self) -> tuple[str, float, float]:
        parts, spent = self.parts, self.passes() - self._begun_at
        present = sum(parts[:1])
        # A part that outlasts its estimate goes on creeping towards its end. Certifiers make no passes.
        share = spent / (present**4 + spent**4) ** 0.25 if spent else self.blocks_done
        return self.title, self._done + share * present, max(1.0, self._done + sum(parts))
