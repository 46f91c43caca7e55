"""Tasks that any number of workers share. Files say what is done and locks say what is taken, so none coordinates."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

from muonbench.errors import Busy

_POLL_SECONDS = 2


@dataclass
class Task:
    name: str
    done: Callable[[], bool]
    run: Callable[[], object]
    after: list["Task"] = field(default_factory=list)
    seconds: Callable[[], float] | None = None
    """An estimate."""


def work_through(tasks: list[Task]) -> None:
    """Run the first task that is ready and free, until all are done here or by another worker."""
    pending = list(tasks)
    while pending := [task for task in pending if not task.done()]:
        waiting = {id(task) for task in pending}
        for task in pending:
            if waiting.isdisjoint(map(id, task.after)):
                try:
                    task.run()
                except Busy:
                    continue
                pending = [other for other in pending if other is not task]
                break
        else:
            time.sleep(_POLL_SECONDS)
