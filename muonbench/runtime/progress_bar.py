"""The one progress bar. It is drawn only on a terminal, by the first rank, and when messages are wanted at all."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from muonbench.errors import printable
from muonbench.runtime import ranks

State = Callable[[], tuple[str, float, float]]
"""What is under way, the work that is done, and all the work."""


def clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def progress_bar(state: State) -> Iterator[None]:
    """`state` is asked a few times a second, from another thread."""
    if not (sys.stderr.isatty() and logging.getLogger("muonbench").isEnabledFor(logging.INFO)) or ranks.rank():
        yield
        return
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

    with Live(console=Console(stderr=True), get_renderable=draw, transient=True, redirect_stdout=False):
        yield
