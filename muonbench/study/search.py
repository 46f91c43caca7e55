"""Which tuning trial comes next, when the budget covers only some of the combinations."""

from collections.abc import Sequence
from typing import Any

from muonbench.formats.tuning import Trial, best_options
from muonbench.study.spec import combinations

Axes = dict[str, list[Any]]


def next_trial(axes: Axes, done: Sequence[Trial]) -> dict[str, Any]:
    """Start in the middle of every list, and go on with the untried combination nearest to the best so far.

    Of equally near ones, the first choice is one that looks beyond a best value that is the highest or the lowest
    tried. So the search follows an option uphill until the score falls, and takes the options in their order.
    """

    def position(options: dict[str, Any]) -> list[int]:
        return [values.index(options[name]) for name, values in axes.items()]

    best = best_options(done)
    centre = [(len(values) - 1) // 2 for values in axes.values()] if best is None else position(best)
    tried = [position(trial.options) for trial in done]

    def priority(options: dict[str, Any]) -> tuple[int, list[bool]]:
        point = position(options)
        distance = sum(abs(index - middle) for index, middle in zip(point, centre, strict=True))
        return distance, [any(other[axis] == index for other in tried) for axis, index in enumerate(point)]

    return min((options for options in combinations(axes) if position(options) not in tried), key=priority)
