"""How many of this process's cores other programs leave idle. It needs no torch, so it can watch while torch loads."""

import os
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

_SHORTEST_WATCH = 0.3
"""Seconds. The kernel counts in hundredths, so a shorter watch is mostly noise."""


def _seconds_of_others(cores: set[int]) -> float:
    """The time that other processes have spent on these cores, up to a constant."""
    names, rows = {f"cpu{core}" for core in cores}, map(str.split, Path("/proc/stat").read_text().splitlines())
    ticks = sum(int(user) + int(nice) + int(system) for _, user, nice, system, *_ in (r for r in rows if r[0] in names))
    return ticks / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


@dataclass
class CoreWatch:
    cores: set[int]
    began: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        self._others = _seconds_of_others(self.cores)

    @classmethod
    def start(cls) -> "CoreWatch | None":
        """None where the user has chosen the number of threads, and off Linux."""
        chosen = os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS") or "torch" in sys.modules
        return cls(os.sched_getaffinity(0)) if sys.platform == "linux" and not chosen else None

    def idle_cores(self) -> int:
        """Since the watch began."""
        seconds = time.monotonic() - self.began
        busy = (_seconds_of_others(self.cores) - self._others) / seconds if seconds >= _SHORTEST_WATCH else 0
        return len(self.cores) - max(round(busy), 0)
