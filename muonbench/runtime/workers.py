"""Starting the processes that load images, on every platform."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from muonbench.runtime.signals import unheard_by_children


def workers_rerun_the_script() -> bool:
    """Whether a new process begins by importing the user's script, as on macOS and Windows, and from Python 3.14 on."""
    method = multiprocessing.get_start_method(allow_none=True) or multiprocessing.get_all_start_methods()[0]
    return method != "fork"


@contextmanager
def starting_workers() -> Iterator[None]:
    """For workers that run only our code. They outlive a stop, until the run has saved its state.

    They don't import the user's script, which would start its run again unless it has a `__main__` guard.
    """
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        with unheard_by_children():
            yield
    finally:
        sys.modules["__main__"] = script
