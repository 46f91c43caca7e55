"""Side-by-side timing. Each trial has a process of its own, so that its peak memory is its own too."""

import multiprocessing
import os
import platform
import resource
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from statistics import median
from typing import Any

from tabulate import tabulate

TEST_DATA = Path(os.environ.get("MUONBENCH_TEST_DATA", "test-data")).resolve()

Trial = Callable[[], tuple[float, Any]]
"""Returns the seconds that its work took, without its set-up, and the work's result."""


@dataclass
class Timing:
    times: list[float]
    megabytes: float
    result: Any

    @property
    def seconds(self) -> float:
        return median(self.times)


def megabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)


def _with_peak(trial: Trial) -> tuple[float, Any, float]:
    return *trial(), megabytes(resource.getrusage(resource.RUSAGE_SELF))


def side_by_side(trials: Mapping[str, Trial], repeats: int, patience: float = float("inf")) -> dict[str, Timing]:
    """Takes turns, so that a drift of the machine hits all alike. A trial is not repeated past `patience` seconds."""
    timings = {name: Timing([], 0, None) for name in trials}
    for _ in range(repeats):
        for name, timing in timings.items():
            if sum(timing.times) <= patience:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                    seconds, timing.result, peak = pool.submit(_with_peak, trials[name]).result()
                timing.times.append(seconds)
                timing.megabytes = max(timing.megabytes, peak)
    return timings


def show(columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    machine = f"{platform.machine()}, {os.cpu_count()} cores, torch {version('torch')}"
    print(tabulate(rows, columns, "pipe", disable_numparse=True), f"\n{machine}\n", sep="\n", flush=True)


def show_as_it_comes(rows: Iterable[Sequence[object]]) -> None:
    """The first row names the columns. Each goes to standard error at once, as a whole table can take long."""
    table = []
    for row in rows:
        table.append(list(map(str, row)))
        print(*row, file=sys.stderr, flush=True)
    show(table[0], table[1:])
