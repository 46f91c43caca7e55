"""Two epochs of the demo beside one busy process, by default and on one thread."""

import os
import subprocess
import sys

import click

from benchmarks.commands import timed
from benchmarks.measure import show

WORDS = ("train", "--recipe", "demo", "--epochs", 2, "--val-steps", 2)


def seconds(threads: int | None, repeats: int) -> str:
    os.environ.pop("OMP_NUM_THREADS", None)
    if threads:
        os.environ["OMP_NUM_THREADS"] = str(threads)
    return f"{timed(*WORDS, repeats=repeats)[0]:.1f}"


@click.command(help=__doc__)
@click.option("--repeats", default=3, show_default=True)
def main(repeats: int) -> None:
    choices = (None, 1, os.cpu_count())
    alone = [seconds(threads, repeats) for threads in choices]
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            shared = [seconds(threads, repeats) for threads in choices]
        finally:
            busy.kill()
    show(["Seconds", "Default", "One thread", "All threads"], [["Alone", *alone], ["Beside a busy process", *shared]])


if __name__ == "__main__":
    main()
