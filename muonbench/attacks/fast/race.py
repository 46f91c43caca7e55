"""The race: passes go only to the pairs of an image and a target class whose verdict is in doubt."""

from contextlib import nullcontext
from dataclasses import replace
from typing import Any, ClassVar

import torch
from pydantic import Field, SerializerFunctionWrapHandler, model_serializer
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.arena.losses import targeted_margin
from muonbench.attacks.ascent import joined, select
from muonbench.attacks.base import EVERY_THREAT, Attack, Count
from muonbench.attacks.fast import courses
from muonbench.attacks.fast.courses import Course
from muonbench.attacks.fast.opening import Opening
from muonbench.attacks.fast.schedule import Evidence, Schedule
from muonbench.attacks.pairs import Pairs, ranks, searched
from muonbench.attacks.saddle import saddle_search
from muonbench.attacks.screening import Likeliest, likeliest_forecasts
from muonbench.plugins import register_attack

_RESOLUTION = 8
"""bf16 serves an image if the threat can move its margin by so many times as much as rounding does."""


@register_attack("race")
class Race(Schedule, Attack):
    """A few steps for each class within reach, then longer searches for the pairs that are close to falling."""

    pooled: ClassVar[bool] = True
    tolerates_bf16: ClassVar[bool] = True

    targets: Count = 9
    """The most classes that are searched for one image."""
    caution: float = Field(1.0, gt=0)
    """Multiplies every limit: above 1 is slower and safer. `benchmarks/calibrate.py` shows what it buys."""

    @model_serializer(mode="wrap")
    def _without_the_usual_schedule(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """The default schedule belongs to a revision of the attacks, and a record of another is still comparable."""
        usual = Schedule().model_dump()
        return {name: value for name, value in dump(self).items() if name not in usual or value != usual[name]}

    def course(self, arena: Arena) -> Course:
        course = courses.SPARSE if arena.norm.sparse else courses.DENSE
        if arena.model.criterion.is_plain:
            return course
        return replace(course, searches=(*course.searches[:2], saddle_search, *course.searches[2:]))

    def run(self, arena: Arena) -> None:
        if arena.threat.is_ball and not arena.radius:
            arena.submit(arena.rows, arena.x)
            return
        course = self.course(arena)
        with arena.model.in_fp32():
            likeliest = likeliest_forecasts(arena)
        needs_fp32 = _is_blurred_by_bf16(arena, likeliest)
        for chosen, precision in ((~needs_fp32, nullcontext()), (needs_fp32, arena.model.in_fp32())):
            chosen = chosen & ~arena.fooled
            if chosen.any():
                with precision:
                    opening = Opening(arena, self, course, select(likeliest.forecast, chosen), likeliest.turn[chosen])
                    pairs = opening.pairs(self.targets, self.caution)
                    self._rounds(arena, course, pairs, opening.evidence)
        arena.ledger.unforeseen &= arena.fooled

    def _rounds(self, arena: Arena, course: Course, pairs: Pairs, evidence: Evidence) -> None:
        in_bf16 = arena.model.in_bf16
        for this in self.plan(course.longest):
            allowed = self.caution * self.allowance(this.spent, pairs, evidence, course)
            if in_bf16 and this.number <= self.rough_rounds:
                allowed += arena.model.close_call
            in_doubt = (-pairs.loss < allowed) & ~arena.fooled[pairs.rows]
            if not in_doubt.any():
                return
            search = course.searches[this.number % len(course.searches)]
            if search in course.untargeted:  # Random search gains more from one long run than from several.
                this = this._replace(steps=this.steps * this.starts, starts=1)
            most = 1 if search in course.untargeted else course.rivals or self.targets
            enters = in_doubt & (ranks(pairs.rows, pairs.loss.where(in_doubt, -torch.inf)) < most)
            if search in course.only_if_rugged:
                enters &= evidence.is_rugged(pairs)
            # A pair that sits out may return after a surprise. An image with no pair in doubt is done.
            waiting = select(pairs, ~enters & torch.isin(pairs.rows, pairs.rows[in_doubt]))
            entrants = select(pairs, enters)
            with arena.model.in_fp32() if this.number >= self.rough_rounds else nullcontext():
                if in_bf16 and this.number == self.rough_rounds:
                    # The highest of many rounded losses is above the truth, and would hide what a search gains.
                    entrants = _rescored(arena, entrants)
                found = searched(arena, entrants, search, this.steps, 2 + this.number, this.starts)
            results = found.loss.maximum(entrants.loss) if search in course.untargeted else found.loss
            surprise = self.surprise_of(results, entrants, this.spent, evidence, course)
            evidence = evidence._replace(surprise=self.memory * evidence.surprise + surprise)
            pairs = joined([entrants.improved_by(found), waiting])


def _is_blurred_by_bf16(arena: Arena, likeliest: Likeliest) -> Tensor:
    """By sample. Rounding can erase a small change of the pixels, so its error is also measured at a changed image."""
    forecast = likeliest.forecast
    is_blurred = forecast.removed < _RESOLUTION * arena.model.close_call
    rows = forecast.rows[~is_blurred]
    for batch in arena.batches(rows) if arena.model.in_bf16 else ():
        rounded = _rescored(arena, select(forecast, rows[batch]))
        errors = (rounded.loss - likeliest.loss[rounded.rows]).abs()
        is_blurred[rounded.rows] = forecast.removed[rounded.rows] < _RESOLUTION * errors
    return is_blurred


def _rescored(arena: Arena, pairs: Pairs) -> Pairs:
    """The pairs with the losses that their points have in the present precision."""
    loss, _ = arena.look(pairs.rows, pairs.point, targeted_margin, pairs.targets, gradient=False)
    return pairs._replace(loss=loss)


@register_attack("l0-race")
class L0Race(Race):
    """The race under `l0`, with gradient steps that choose both pixels and colours, and with Sparse-RS."""

    norms: ClassVar[tuple[str, ...] | None] = ("l0",)

    def course(self, arena: Arena) -> Course:
        return courses.PIXELS


@register_attack("patch-race")
class PatchRace(Race):
    """The race under `patch`, which also scans the places where the patch may lie."""

    norms: ClassVar[tuple[str, ...] | None] = ("patch",)

    def course(self, arena: Arena) -> Course:
        return courses.PATCH


@register_attack("admitted-pgd")
class AdmittedPGD(Race):
    """The race under any threat, with PGD whose projection is the threat's own `admit`."""

    norms: ClassVar[tuple[str, ...] | None] = EVERY_THREAT
    tolerates_bf16: ClassVar[bool] = False

    steps: Count = 30
    """The steps of the two runs that every class gets."""

    def course(self, arena: Arena) -> Course:
        return replace(courses.ANY_THREAT, opening_steps=self.steps)
