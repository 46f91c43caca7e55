"""The attack on what a model decides inside: the scores of its members, and the choices between its branches."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.criterion import most_targets
from muonbench.arena.interior import Interior, Scores
from muonbench.arena.losses import carlini_wagner
from muonbench.attacks.base import EVERY_THREAT, Attack, Count, attack_from_spec
from muonbench.attacks.fast.race import Race
from muonbench.attacks.steering import ANY_CLASS, PASSES_A_STEP, Aims, ranked_options, steer
from muonbench.attacks.unsigned_ascent import keep_going
from muonbench.plugins import register_attack


def _views(interior: Interior) -> list[Sequence[Scores]]:
    """The mean of all the scores, and then each alone."""
    alone: list[Sequence[Scores]] = [[each] for each in interior.scores]
    return [interior.scores, *alone] if len(alone) > 1 else alone


def _search_view(arena: Arena, scores: Sequence[Scores], search: Callable[[Arena], object]) -> None:
    """Let `search` see these scores as the model's logits. The verdicts are still those of the model as given."""
    rows = arena.rows[~arena.fooled]
    if not len(rows):
        return
    view = arena.interior.view(arena.model, scores)
    inner = arena.part(rows, view)
    search(inner)
    arena.model.forwards += view.forwards
    arena.model.backwards += view.backwards
    arena.submit(rows[inner.fooled], inner.counterexamples[inner.fooled])


def _every_option(arena: Arena, rows: Tensor, options: int) -> Aims:
    """Ordered by choice and option, and within those by sample."""
    ranked = ranked_options(arena, rows, options)
    choices = torch.cat([torch.full_like(each, number) for number, each in enumerate(ranked)], 1).T.flatten()
    chosen = torch.cat(ranked, 1).T
    return Aims(rows.repeat(len(chosen)), choices, chosen.flatten(), torch.full_like(choices, ANY_CLASS))


@register_attack("inner-decisions")
class InnerDecisions(Attack):
    """Attacks the class scores inside a model, and steers each of its choices. It works under any threat."""

    norms: ClassVar[tuple[str, ...] | None] = EVERY_THREAT

    options: Count = 8
    """The number of options of each choice, of those that lie highest at the image, that are tried."""
    first_steps: Count = 10
    """The number of steps for each option."""
    finalists: Count = 3
    """The number of options for an image, of those that came nearest to fooling the model, that go on."""
    targets: Count = 3
    """The number of classes that each finalist aims at."""
    steps: Count = 40
    """The number of steps for each finalist and class."""

    def run(self, arena: Arena) -> None:
        arena.look(arena.rows, arena.x, carlini_wagner, gradient=False)  # A model without an interior is no error.
        for scores in _views(arena.interior):
            _search_view(arena, scores, partial(self._search, is_whole_model=len(scores) == 1 and scores[0].decides))
        rows = arena.rows[~arena.fooled]
        if arena.interior.choices and len(rows):
            self._steer(arena, rows)

    def _search(self, arena: Arena, is_whole_model: bool) -> None:
        """Fooling a mere member often fools nothing, and the whole race would then run to its end on every pair."""
        if arena.threat.is_ball:
            (Race() if is_whole_model else Race(targets=self.targets, rounds=3)).run(arena)
            return
        for spec in arena.threat_model.attacks:
            for stage in attack_from_spec(spec).stages():
                stage.run(arena)

    def _steer(self, arena: Arena, rows: Tensor) -> None:
        aims = _every_option(arena, rows, self.options)
        reached = steer(arena, aims, self.first_steps)
        by_sample = reached.loss.view(-1, len(rows))
        losses, best = by_sample.topk(min(self.finalists, len(by_sample)), dim=0)
        finalists = (best * len(rows) + torch.arange(len(rows), device=rows.device))[losses > -torch.inf]
        wrong_classes = most_targets(arena.model.criterion, reached.rivals.shape[1])
        targets = reached.rivals[finalists].topk(min(self.targets, wrong_classes)).indices
        runs = finalists.repeat(targets.shape[1])
        steer(arena, Aims(aims.rows[runs], aims.choices[runs], aims.options[runs], targets.T.flatten()), self.steps)


class InnerGlance(Attack):
    """A short form of `InnerDecisions` whose cost is known beforehand, for a model that has shown no fault."""

    steps: Count = 6
    views: Count = 3
    aims: Count = 4
    """The number of options, over all choices, that are tried."""

    def passes(self, interior: Interior) -> int:
        """For one image that survives, if each point that looks misclassified is verified in vain."""
        views = min(self.views, len(_views(interior)))
        aims = min(self.aims, sum(choice.options for choice in interior.choices))
        return views * (3 * self.steps + 2) + aims * PASSES_A_STEP * self.steps + 1

    def _ascend(self, arena: Arena) -> None:
        for rows in arena.batches(arena.rows):
            keep_going(arena, rows, self.steps, first_sign=1)

    def run(self, arena: Arena) -> None:
        for scores in _views(arena.interior)[: self.views]:
            _search_view(arena, scores, self._ascend)
        rows = arena.rows[~arena.fooled]
        if arena.interior.choices and len(rows):
            aims = _every_option(arena, rows, self.aims)
            steer(arena, Aims(*(column[: self.aims * len(rows)] for column in aims)), self.steps)
