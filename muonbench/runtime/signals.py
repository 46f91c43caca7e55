"""Turning a scheduler's SIGTERM, or Ctrl-C, into a request that the work answers at a safe point."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def stop_requests() -> Iterator[Callable[[], bool]]:
    """Yields a function that says whether a signal came. A second Ctrl-C acts as it normally would."""
    asked = threading.Event()
    in_main = threading.current_thread() is threading.main_thread()  # Python lets no other thread take signals.
    before = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT) if in_main}

    def note(*_: object) -> None:
        asked.set()
        signal.signal(signal.SIGINT, before[signal.SIGINT])

    for number in before:
        signal.signal(number, note)
    try:
        yield asked.is_set
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
