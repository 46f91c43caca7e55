"""Kill `train`, `attack` and `sweep` at seeded random moments. Each must then end as if it had never been killed."""

import multiprocessing
import os
import random
import tempfile
import time
from pathlib import Path

import click

from benchmarks.measure import show
from muonbench import Record
from muonbench.formats.manifest import MANIFEST, Manifest

RECIPE = """dataset = "fashion-mini"
arch = "small-cnn"
arch_opt = { width = 8 }
batch_size = 32
train_samples = 128
val_samples = 32
attack_steps = 2
val_steps = 2
epochs = 4
ema = 0.9
"""
STUDY = f"""[recipe]
{RECIPE}
[grid]
optimizer = ["muon", "sam"]
[tuning]
recipe = {{ epochs = 1 }}
trials = {{ muon = {{ lr = [0.01, 0.1] }}, sam = {{ lr = [0.01, 0.1] }} }}
[[attack]]
samples = 8
norms = "linf"
checkpoints = ["best"]
"""
COMMANDS = {
    "train": "train --recipe ../recipe.toml --optimizer muon --checkpoint-seconds 0 --out run",
    "attack": "attack ../train-whole/run/best --samples 24 --batch-size 4 --norms linf,l2 --save-adversarial",
    "sweep": "sweep ../study.toml",
}


def _command(words: str, folder: Path) -> None:
    from muonbench.cli import main

    os.chdir(folder)
    with open("log", "a") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    main([*words.split(), "--device", "cpu"])


def run(words: str, folder: Path, kill_after: float | None = None) -> int | None:
    """The exit code. The process is forked with torch loaded, so that the kill falls in the work, not the imports."""
    folder.mkdir(exist_ok=True)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch._dynamo", "muonbench.study.sweep", "muonbench.evaluation.job"])
    process = context.Process(target=_command, args=(words, folder))
    process.start()
    process.join(kill_after)
    process.kill()
    process.join()
    return process.exitcode


def results(folder: Path) -> dict[Path, object]:
    found: dict[Path, object] = {
        path: Manifest.load(path).weights_sha256 for path in folder.glob(f"**/[bl]*st/{MANIFEST}")
    }
    found |= {path: Record.load(path).masks for path in folder.glob("results/**/*-fast-*.json")}
    found |= {path: len(path.read_bytes()) for path in folder.glob("results/[!.]*.adversarial/*")}
    return {path.relative_to(folder): value for path, value in found.items()}


def shards(folder: Path) -> set[tuple[Path, int]]:
    return {(path, path.stat().st_mtime_ns) for path in folder.glob("results/**/.muonbench-work/**/*.safetensors")}


@click.command(help=__doc__)
@click.option("--kills", default=20, show_default=True)
@click.option("--seed", default=0)
def main(kills: int, seed: int) -> None:
    chance, rows = random.Random(seed), []
    with tempfile.TemporaryDirectory() as scratch:
        home = Path(scratch)
        (home / "recipe.toml").write_text(RECIPE)
        (home / "study.toml").write_text(STUDY)
        run(COMMANDS["train"], home / "warm-up")
        for name, words in COMMANDS.items():
            start = time.monotonic()
            if run(words, home / f"{name}-whole"):
                raise click.ClickException((home / f"{name}-whole" / "log").read_text())
            seconds, expected, outcomes = time.monotonic() - start, results(home / f"{name}-whole"), []
            while len(outcomes) < kills:
                folder = Path(tempfile.mkdtemp(dir=home))
                if run(words, folder, chance.uniform(0, seconds)) != 0:  # Else it ended before the kill.
                    finished = shards(folder)
                    outcomes.append(
                        run(words, folder) == 0 and results(folder) == expected and finished <= shards(folder)
                    )
                    if not outcomes[-1]:
                        click.echo((folder / "log").read_text(), err=True)
            rows.append([name, len(expected), kills, sum(outcomes)])
    show(["Command", "Results compared", "Kills", "Survived"], rows)
    raise SystemExit(any(row[-1] < kills for row in rows))


if __name__ == "__main__":
    main()
