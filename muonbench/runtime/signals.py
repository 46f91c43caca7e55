"""Turning a scheduler's SIGTERM, or Ctrl-C, into a request that the work answers at a safe point."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from muonbench.errors import Interrupted


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether a signal came. A second Ctrl-C acts as it normally would.

    The work answers by raising `Interrupted`. If it ends in another way, the signal is passed on.
    """
    unanswered: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()  # Python lets no other thread take signals.
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if in_main}

    def note(number: int, frame: object) -> None:
        unanswered.append(number)
        signal.signal(signal.SIGINT, before[signal.SIGINT])

    for number in before:
        signal.signal(number, note)
    try:
        yield lambda: bool(unanswered)
    except Interrupted:
        unanswered.clear()
        raise
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if unanswered:
            signal.raise_signal(unanswered[0])


@contextmanager
def unheard_by_children() -> Iterator[None]:
    """Processes that start inside never get the signals of a stop, which torchrun and Slurm send to a whole group."""
    if not hasattr(signal, "pthread_sigmask"):  # Windows, where a child calls `ignore_interrupts` itself.
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def ignore_interrupts(worker: int) -> None:
    """For a loader's worker, as Ctrl-C reaches every process of a console."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
