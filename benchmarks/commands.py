"""Whole commands: `--help`, `report` on 500 records, and `attack` at ten times the samples.

This file must not import torch: a child's peak memory starts at its parent's.
"""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import click

from benchmarks.measure import TEST_DATA, megabytes, show
from muonbench import Record
from muonbench.formats.masks import members


def timed(*words: object, repeats: int) -> tuple[float, float]:
    """The median seconds and the peak megabytes. Each trial starts in an empty folder."""
    times, peak = [], 0.0
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            start, quiet = time.perf_counter(), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen([sys.executable, "-m", "muonbench", *map(str, words)], cwd=folder, **quiet)
            _, status, usage = os.wait4(process.pid, 0)
            times.append(time.perf_counter() - start)
        if status:
            raise click.ClickException(f"muonbench {words[0]} failed")
        peak = max(peak, megabytes(usage))
    return median(times), peak


def write_records(folder: Path, count: int) -> None:
    """One leaderboard of `count` runs, five seeds a method: a real record, with other survivors each time."""
    record, chance = Record.load(Path("leaderboard/cpu-track/muon-s0-best-fast-2000.json")), random.Random(0)
    for number in range(count):
        record.model.name = record.model.weights_sha256 = record.model.identity = f"model-{number}"
        record.training.seed, record.training.recipe["lr"] = number % 5, number // 5
        for outcomes in record.outcomes:
            survivors = chance.sample(members(record.correct), outcomes.survived.bit_count())
            outcomes.survived = sum(1 << sample for sample in survivors)
            outcomes.attacks = dict.fromkeys(outcomes.attacks, outcomes.survived)
            outcomes.fooled = record.correct & ~outcomes.survived
        record.save(folder / f"{number}.json")


@click.command(help=__doc__.splitlines()[0])
@click.argument("model", type=click.Path(exists=True, resolve_path=True))
@click.option("--samples", default=1000, show_default=True)
@click.option("--repeats", default=3, show_default=True)
def main(model: str, samples: int, repeats: int) -> None:
    found = {"--help": timed("--help", repeats=3 * repeats)}
    with tempfile.TemporaryDirectory() as folder:
        write_records(Path(folder), 500)
        found["report, 500 records"] = timed("report", folder, repeats=repeats)
    for count in (samples, 10 * samples):
        words = ("attack", model, "--data-dir", TEST_DATA / "data", "--norms", "linf", "--samples", count)
        found[f"attack, {count:,} images"] = timed(*words, repeats=repeats)
    show(["Command", "Seconds", "Peak MB"], [[name, f"{t:.2f}", f"{peak:.0f}"] for name, (t, peak) in found.items()])


if __name__ == "__main__":
    main()
