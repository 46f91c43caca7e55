"""The command line's number of CPU threads.

Threads that share a core wait for one another at every operation. oneDNN's weight gradients even spin while they wait,
whatever OMP_WAIT_POLICY says. So the command line takes no more threads than there are idle cores.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

log = logging.getLogger(__name__)

_usual: int | None = None
"""The threads that torch would have taken. None unless their number was left to `keep_to`."""


def keep_to(idle_cores: int) -> None:
    global _usual
    _usual = torch.get_num_threads()
    if (count := max(idle_cores, 1)) < _usual:
        log.info("Other programs are busy, so this takes %d of %d threads. OMP_NUM_THREADS overrides.", count, _usual)
        torch.set_num_threads(count)


def automatic_choice() -> list[int] | None:
    """The threads taken and the usual threads, for `as_before`."""
    return None if _usual is None else [torch.get_num_threads(), _usual]


@contextmanager
def as_before(choice: list[int] | None) -> Iterator[None]:
    """Sums round by the number of threads, so a run that resumes on a machine of the same size keeps its own."""
    now = torch.get_num_threads()
    if choice is None or choice[1] != _usual or choice[0] == now:
        yield
        return
    log.info("The run keeps its number of threads, %d. OMP_NUM_THREADS overrides.", choice[0])
    torch.set_num_threads(choice[0])
    try:
        yield
    finally:
        torch.set_num_threads(now)
