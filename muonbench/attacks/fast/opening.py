"""The start of a race: a few steps for each class within reach, and what they show of the network around each image."""

import torch
from torch import Tensor

from muonbench.arena.arena import Arena
from muonbench.attacks.ascent import Best, joined, select
from muonbench.attacks.dormancy import dormancy
from muonbench.attacks.fast.courses import Course
from muonbench.attacks.fast.schedule import Evidence, Schedule
from muonbench.attacks.pairs import Pairs, searched
from muonbench.attacks.screening import forecast_error, other_pairs_in_reach

_OUT_OF_REACH = 100
"""No dormancy brings a margin ratio this high under any limit, so it is not measured there."""


class Opening:
    """Making one searches each sample's likeliest class. `pairs` then searches its other classes.

    `forecast` has those likeliest classes, and `turn` says how far their gradients turn across the threat.
    """

    def __init__(self, arena: Arena, schedule: Schedule, course: Course, forecast: Pairs, turn: Tensor) -> None:
        self.arena = arena
        self.schedule = schedule
        self.course = course
        arena.ledger.unforeseen[forecast.rows] = True
        found = self._open(forecast)
        surprise = self._by_sample(forecast, schedule.surprise_of_a_turn(forecast, turn))
        is_out_of_reach = forecast.margin_ratio > _OUT_OF_REACH
        self.evidence = Evidence(dormancy(arena, forecast.rows[~is_out_of_reach]), surprise)
        self._likeliest = self._scouted(self._after_forecast(forecast, found))
        self._forecast_error = self._by_sample(forecast, forecast_error(forecast, self._likeliest, turn))

    def pairs(self, targets: int, caution: float) -> Pairs:
        """At most so many pairs of each sample, after their first steps. This adds to `evidence`."""
        schedule = self.schedule
        course = self.course
        first_limit = schedule.first_limit(self.evidence.dormancy, course)
        screen = caution**0.5 * schedule.screen * course.screen * (1 + first_limit)
        opening_limit = screen.clamp_min(1) * self._forecast_error - 1
        scouting_limit = caution**0.5 * schedule.scouting_limit(self.evidence.dormancy, course)

        def split(pairs: Pairs) -> tuple[Pairs, Pairs]:
            """Those that only the scout can bring into the first round, and the rest."""
            ratios = pairs.margin_ratio
            needs_scout = (ratios > first_limit[pairs.rows]) & (ratios < scouting_limit[pairs.rows])
            return select(pairs, needs_scout), select(pairs, ~needs_scout)

        parts = [self._likeliest]
        limit = opening_limit.maximum(scouting_limit)
        for forecast in other_pairs_in_reach(self.arena, self._likeliest, targets - 1, limit):
            far, others = split(forecast)
            parts.append(self._after_forecast(far, self._scout(far)))
            further_than_forecast, opened = split(self._after_forecast(others, self._open(others)))
            parts += [opened, self._scouted(further_than_forecast)]
        return joined(parts)

    def _open(self, pairs: Pairs) -> Best:
        return searched(self.arena, pairs, self.course.opening, self.course.opening_steps, number=0)

    def _scout(self, pairs: Pairs) -> Best:
        return searched(self.arena, pairs, self.course.scout, self.course.scout_steps, number=1)

    def _scouted(self, opened: Pairs) -> Pairs:
        found = self._scout(opened)
        self._take_note(opened, found.loss)
        return opened.improved_by(found)

    def _by_sample(self, pairs: Pairs, values: Tensor) -> Tensor:
        return torch.zeros_like(self.arena.lowest_margin).scatter(0, pairs.rows, values)

    def _after_forecast(self, forecast: Pairs, found: Best) -> Pairs:
        """The pairs with what their first search has found, in place of the forecast."""
        pairs = forecast._replace(loss=found.loss.maximum(forecast.clean_loss), point=found.point)
        halfway = torch.lerp(pairs.loss, forecast.loss, 0.5)  # A forecast is off by more than a search is.
        self._take_note(forecast._replace(loss=halfway), pairs.loss)
        usual_limit = max(1.0, self.course.scale * self.schedule.doubt, self.course.scouting)
        self.arena.ledger.unforeseen[pairs.rows[pairs.margin_ratio < usual_limit]] = False
        return pairs

    def _take_note(self, before: Pairs, results: Tensor) -> None:
        surprise = self.schedule.surprise_of(results, before, 0, self.evidence, self.course)
        self.evidence = self.evidence._replace(surprise=self.evidence.surprise.maximum(surprise))
