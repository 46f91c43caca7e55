"""The one progress bar. Off a terminal, as in a CI log, a line every few minutes takes its place."""

import logging
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta

from muonbench.errors import printable
from muonbench.runtime import ranks

log = logging.getLogger(__name__)

LINE_SECONDS = 300.0
"""Some CI services stop a job that has printed nothing for ten minutes."""

State = Callable[[], tuple[str, float, float]]
"""What is under way, the work that is done, and all the work."""


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def progress_bar(state: State) -> AbstractContextManager[object]:
    """Shown by the first rank, and when messages are wanted at all. `state` is asked from another thread."""
    if not log.isEnabledFor(logging.INFO) or ranks.rank():
        return nullcontext()
    return _bar(state) if sys.stderr.isatty() else _lines(state)


def _bar(state: State) -> AbstractContextManager[object]:
    from rich.console import Console
    from rich.live import Live
    from rich.progress_bar import ProgressBar
    from rich.table import Table
    from rich.text import Text

    start, before = time.monotonic(), state()[1]

    def draw() -> Table:
        (title, done, total), row = state(), Table.grid(padding=(0, 1))
        left = f"{clock((time.monotonic() - start) * (total - done) / (done - before))} left" if done > before else ""
        row.add_row(ProgressBar(total, done, width=24), left, Text(printable(title), no_wrap=True, overflow="ellipsis"))
        return row

    return Live(console=Console(stderr=True), get_renderable=draw, transient=True, redirect_stdout=False)


@contextmanager
def _lines(state: State) -> Iterator[None]:
    start, finished = time.monotonic(), threading.Event()

    def write() -> None:
        while not finished.wait(LINE_SECONDS):
            title, done, total = state()
            log.info("About %d%% done after %s. Now at: %s", 100 * done / total, clock(time.monotonic() - start), title)

    writer = threading.Thread(target=write, daemon=True)
    writer.start()
    try:
        yield
    finally:
        finished.set()
        writer.join()
