"""Tasks that any number of workers share. Files say what is done and locks say what is taken, so none coordinates."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from muonbench.errors import Busy

log = logging.getLogger(__name__)
_POLL_SECONDS = 2
_COUNTED = {"tune": "trial", "train": "run", "attack": "attack"}


@dataclass
class Task:
    name: str
    done: Callable[[], bool]
    run: Callable[[], object]
    after: list["Task"] = field(default_factory=list)
    seconds: Callable[[], float] | None = None
    """An estimate."""
    announced: bool = False


def _announce(task: Task, tasks: list[Task]) -> None:
    kind, _, subject = task.name.partition(" ")
    alike = [id(each) for each in tasks if each.name.startswith(f"{kind} ")]
    if kind in _COUNTED and not task.announced:
        log.info("Starting %s %d of %d: %s", _COUNTED[kind], alike.index(id(task)) + 1, len(alike), subject)
    task.announced = True


def work_through(tasks: list[Task]) -> None:
    """Run the first task that is ready and free, until all are done here or by another worker."""
    pending = list(tasks)
    while pending := [task for task in pending if not task.done()]:
        waiting = {id(task) for task in pending}
        for task in pending:
            if waiting.isdisjoint(map(id, task.after)):
                try:
                    _announce(task, tasks)
                    task.run()
                except Busy:
                    continue
                pending = [other for other in pending if other is not task]
                break
        else:
            time.sleep(_POLL_SECONDS)
