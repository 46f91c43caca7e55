"""Everything that needs a GPU. It goes on past a failure, and writes one Markdown file.

The first part uses only what the checkout holds, and stops within five minutes. The second, as long again, runs only if
CIFAR-10 is there. Run it from a checkout. It needs muonbench's dependencies and pytest, and downloads nothing.
"""

import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import click

from muonbench.data.cifar import CIFAR10

ROOT = Path(__file__).parents[1]
SECONDS = 285
_ENDS = {"checks": 0.5, "benchmarks": 1.0, "cifar10": 2.0}
"""When each stage must be over, in lengths of a part. What a stage leaves goes to the next."""
_LAST_LINES = 60


class Step(NamedTuple):
    title: str
    words: Sequence[object]
    """What follows `python -m`."""
    share: float
    """Of its stage's time. What a step leaves goes to those after it. With none, it runs beside them all."""
    stage: str = "checks"


class Ended(NamedTuple):
    step: Step
    status: str
    seconds: float
    output: str


def _short_run(stage: str, training: list[object], attack: list[object], floor: str, folder: Path) -> list[Step]:
    """The README's four commands."""
    name = "CIFAR-10" if stage == "cifar10" else "fashion-mini"
    record = folder / "record.json"
    return [
        Step(f"Training on {name}", ["muonbench", "train", *training, "--out", folder / "run"], 3, stage),
        Step("Attacking that model", ["muonbench", "attack", folder / "run/best", *attack, "--out", record], 1, stage),
        Step("Its report", ["muonbench", "report", record, "--out", folder / "report.html"], 0.3, stage),
        Step("Its gate", ["muonbench", "check", record, "--min", floor], 0.1, stage),
    ]


def steps(device: str, data: Path, scratch: Path, small: bool = False) -> list[Step]:
    """With `small`, each does as little as shows that it works."""
    where = ["--device", device]
    tests = ["pytest", "tests/cuda", "-m", "gpu and not slow", "-k", "not doctor", "--tb=short", "-v"]
    less_training = ["--epochs", 1, "--train-samples", 1024, "--val-samples", 16, "--attack-steps", 1] if small else []
    demo = ["--recipe", "demo", *less_training, *where]
    attack = [*where, "--samples", 16 if small else 1000]
    floor = "clean=15" if small else "union=20"
    step_size = ["--arch", "small-cnn", "--batch-size", 8, "--seconds", 0] if small else ["--arch", "preact-resnet18"]
    rival = [*where, "--repeats", 1, "--samples", 1 if small else 500]
    todo = [
        Step("The GPU tests", [*tests, "-p", "no:cacheprovider", "--basetemp", scratch / "tests"], 0),
        Step("Doctor", ["muonbench", "doctor", *where], 4),
        *_short_run("checks", demo, [*attack, "--norms", "linf,l2"], floor, scratch / "fashion-mini"),
        Step("A training step beside a plain loop", ["benchmarks.training", *step_size, *where], 3, "benchmarks"),
        Step(
            "`fast` beside AutoAttack",
            ["benchmarks.attacks", "checkpoints/reference", "--eps", "linf=0.1", *rival],
            1,
            "benchmarks",
        ),
    ]
    if CIFAR10.find(data):
        cifar = ["--dataset", "cifar10", "--data-dir", data]
        training = [*cifar, "--arch", "small-cnn", "--optimizer", "muon", "--epochs", 5, "--attack-steps", 5]
        todo += _short_run("cifar10", [*training, *less_training, *where], cifar + attack, floor, scratch / "cifar10")
        words = ["benchmarks.attacks", "checkpoints/cifar10-quick", "--eps", "linf=8/255", *rival]
        todo.append(Step("`fast` beside AutoAttack on CIFAR-10", words, 3, "cifar10"))
    return todo


@contextmanager
def _started(step: Step, environment: Mapping[str, str]) -> Iterator[Callable[[float], Ended]]:
    """Yields a function that waits for the step, for at most so many seconds."""
    command = [sys.executable, "-u", "-m", *map(str, step.words)]
    start = time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )

        def stop() -> None:
            if process.poll() is None:
                if sys.platform == "win32":
                    process.kill()
                else:
                    os.killpg(process.pid, signal.SIGKILL)  # A benchmark's trials are processes too.
                process.wait()

        def wait(seconds: float) -> Ended:
            try:
                status = f"failed with exit code {code}" if (code := process.wait(seconds)) else "passed"
            except subprocess.TimeoutExpired:
                status = "stopped at its time limit"
                stop()
            output.seek(0)
            return Ended(step, status, time.monotonic() - start, output.read())

        try:
            yield wait
        finally:
            stop()


def run_all(todo: Sequence[Step], seconds: float, environment: Mapping[str, str]) -> Iterator[Ended]:
    end = time.monotonic() + seconds
    in_turn = [step for step in todo if step.share]
    with ExitStack() as stack:
        beside = [stack.enter_context(_started(step, environment)) for step in todo if not step.share]
        for place, step in enumerate(in_turn):
            share = step.share / sum(each.share for each in in_turn[place:])
            with _started(step, environment) as wait:
                yield wait(share * (end - time.monotonic()))
        for wait in beside:
            yield wait(end - time.monotonic())


def report(ended: Sequence[Ended], private: Mapping[Path, str]) -> str:
    """`private` has a word for each folder that the file must not name."""
    lines = ["# muonbench on a GPU", "", f"{platform.platform()}, Python {platform.python_version()}", ""]
    lines += ["| Step | Result | Seconds |", "|---|---|---:|"]
    lines += [f"| {each.step.title} | {each.status} | {each.seconds:.0f} |" for each in ended]
    for step, _, _, output in ended:
        shown = [f"$ python -m {shlex.join(map(str, step.words))}", *output.splitlines()[-_LAST_LINES:]]
        lines += ["", f"## {step.title}", "", *(f"    {line}".rstrip() for line in shown)]
    text = "\n".join(lines) + "\n"
    for folder in sorted(private, key=lambda folder: -len(str(folder))):
        if folder != folder.parent:
            text = text.replace(str(folder), private[folder])
    return text


def _default_device() -> str:
    import torch

    return "mps" if torch.mps.is_available() else "cuda"


def _default_data() -> Path:
    return Path(os.environ.get("MUONBENCH_TEST_DATA", "."), "data")


@click.command(help=__doc__)
@click.option("--device", default=_default_device, help="[default: cuda, or mps on a Mac]")
@click.option("--data-dir", type=Path, default=_default_data, help="[default: data, here or in MUONBENCH_TEST_DATA]")
@click.option("--out", type=Path, default="gpu-report.md", show_default=True)
@click.option("--seconds", default=SECONDS, show_default=True, help="For each of the two parts.")
@click.option("--small", is_flag=True, help="Do the least that shows each step to work, as on the simulated device.")
def main(device: str, data_dir: Path, out: Path, seconds: int, small: bool) -> None:
    start = time.monotonic()
    ended: list[Ended] = []
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = data_dir.resolve()
        if has_cifar := CIFAR10.find(data):
            (scratch / "data").symlink_to(data)  # Where the benchmarks look for images.
        paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        environment = os.environ | {"MUONBENCH_TEST_DATA": name, "PYTHONPATH": paths}
        private = {Path.home(): "~", Path(sys.prefix): "PYTHON", ROOT: ".", scratch: "SCRATCH", data: "DATA"}
        for stage, todo in groupby(steps(device, data, scratch, small), lambda step: step.stage):
            for each in run_all(list(todo), start + _ENDS[stage] * seconds - time.monotonic(), environment):
                print(f"{each.step.title}: {each.status} ({each.seconds:.0f} s)", flush=True)
                ended.append(each)
                out.write_text(report(ended, private), encoding="utf-8")
    if not has_cifar:
        print(f"CIFAR-10 is not in {data_dir}, so its part was left out.")
    print(f"The report is {out}.")
    sys.exit(any(each.status != "passed" for each in ended))


if __name__ == "__main__":
    main()
