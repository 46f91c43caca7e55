"""APGD-CE and APGD-T as AutoAttack's standard version runs them, after Frank–Wolfe steps for the easy samples."""

import torch

from muonbench.arena import losses
from muonbench.arena.arena import Arena
from muonbench.attacks.apgd_step import restart_apgd
from muonbench.attacks.ascent import joined
from muonbench.attacks.base import Attack, Count, Stage
from muonbench.attacks.frank_wolfe import frank_wolfe
from muonbench.attacks.pairs import Pairs, searched
from muonbench.attacks.saddle import saddle_search
from muonbench.attacks.screening import forecasts, other_pairs_in_reach
from muonbench.plugins import register_attack

DLR_CLASSES = 4
_OPENING_TARGETS = 9
_OPENING_STEPS = 2
"""After the one to the linear optimum."""
_SADDLE_STEPS = 20


def _open(arena: Arena, pairs: Pairs) -> None:
    found = searched(arena, pairs, frank_wolfe, _OPENING_STEPS, 0)
    if not arena.model.criterion.is_plain:  # APGD's own steps zigzag where two harmless classes tie.
        searched(arena, pairs._replace(point=found.point), saddle_search, _SADDLE_STEPS, 0)


@register_attack("apgd")
class APGD(Attack):
    """APGD on cross-entropy, then towards each likely target on the DLR loss."""

    steps: Count = 100
    restarts: Count | None = None
    """The restarts of the cross-entropy attack: 5 in a sparse norm, else 1."""
    targets: Count | None = None
    """5 in a sparse norm, else 9."""

    def stages(self) -> list[Stage]:
        return [Stage("opening", self._frank_wolfe), Stage("ce", self._untargeted), Stage("targeted", self._targeted)]

    def _frank_wolfe(self, arena: Arena) -> None:
        """For the classes that a linear model of the network puts nearest (after MALT, arXiv:2407.02240)."""
        likeliest = joined(list(forecasts(arena, arena.rows, arena.likely_targets(1))))
        _open(arena, likeliest)
        no_limits = torch.full_like(likeliest.loss, torch.inf)
        for pairs in other_pairs_in_reach(arena, likeliest, _OPENING_TARGETS - 1, no_limits):
            _open(arena, pairs)

    def _untargeted(self, arena: Arena) -> None:
        for restart in range(self.restarts or (5 if arena.norm.sparse else 1)):
            for rows in arena.batches(arena.rows):
                restart_apgd(arena, rows, losses.cross_entropy, arena.labels[rows], self.steps, "apgd-ce", restart)

    def _targeted(self, arena: Arena) -> None:
        count = self.targets or (5 if arena.norm.sparse else 9)
        targets = arena.likely_targets(max(count, DLR_CLASSES))
        # DLR is scaled by the fourth logit, which a label with few targets lacks.
        has_four = targets.shape[1] + 1 >= DLR_CLASSES and not arena.model.criterion.errors
        loss = losses.targeted_dlr if has_four else losses.targeted_margin
        targets = targets[:, :count]
        rows, classes = arena.rows.repeat(targets.shape[1]), targets.T.flatten()
        wanted = arena.is_target(rows, classes)
        rows = rows[wanted]
        classes = classes[wanted]
        for batch in arena.batches(rows):
            restart_apgd(arena, rows[batch], loss, classes[batch], self.steps, "apgd-t")
