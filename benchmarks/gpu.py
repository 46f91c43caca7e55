"""Everything that needs a GPU, in under ten minutes. It goes on past a failure, and writes one Markdown file.

Run it from a checkout. It needs muonbench's dependencies and pytest, and no installation.
"""

import os
import platform
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import click

ROOT = Path(__file__).parents[1]
SECONDS = 570
_LAST_LINES = 60


class Step(NamedTuple):
    title: str
    words: Sequence[object]
    """What follows `python -m`."""
    share: float
    """Of the time. What a step leaves goes to those after it."""


class Ended(NamedTuple):
    step: Step
    status: str
    seconds: float
    output: str


def steps(device: str, data: Path, scratch: Path) -> list[Step]:
    where, run, record = ("--device", device), scratch / "run", scratch / "record.json"
    training = ("--dataset", "cifar10", "--arch", "small-cnn", "--optimizer", "muon", "--epochs", 5)
    common = ("--data-dir", data, *where, "--out")
    rival = ("--samples", 500, "--eps", "linf=8/255,l1=12", "--repeats", 1)
    return [
        Step("Doctor", ["muonbench", "doctor", *where], 1.5),
        Step("Training on CIFAR-10", ["muonbench", "train", *training, "--attack-steps", 5, *common, run], 2),
        Step("Attacking that model", ["muonbench", "attack", run / "best", "--samples", 1000, *common, record], 1),
        Step("Its gate", ["muonbench", "check", record, "--min", "union=20"], 0.1),
        Step("A training step beside a plain loop", ["benchmarks.training", "--arch", "preact-resnet18", *where], 2.5),
        Step("`fast` beside AutoAttack", ["benchmarks.attacks", run / "best", *rival, *where], 1.5),
        Step("The GPU tests", ["pytest", "-m", "gpu", "--tb=short", "-v", "--basetemp", scratch / "tests"], 2.5),
    ]


def _run(step: Step, seconds: float, environment: Mapping[str, str]) -> Ended:
    command, start = [sys.executable, "-u", "-m", *map(str, step.words)], time.monotonic()
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        process = subprocess.Popen(
            command, cwd=ROOT, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            status = f"failed with exit code {code}" if (code := process.wait(seconds)) else "passed"
        except subprocess.TimeoutExpired:
            status = "stopped at its time limit"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)  # A benchmark's trials are processes too.
                process.wait()
        output.seek(0)
        return Ended(step, status, time.monotonic() - start, output.read())


def run_all(todo: Sequence[Step], seconds: float, environment: Mapping[str, str]) -> Iterator[Ended]:
    end = time.monotonic() + seconds
    for place, step in enumerate(todo):
        yield _run(step, (end - time.monotonic()) * step.share / sum(each.share for each in todo[place:]), environment)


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


@click.command(help=__doc__)
@click.option("--device", default="cuda", show_default=True)
@click.option("--data-dir", type=Path, default="data", show_default=True, help="CIFAR-10 is downloaded if absent.")
@click.option("--out", type=Path, default="gpu-report.md", show_default=True)
@click.option("--seconds", default=SECONDS, show_default=True, help="For all steps together.")
def main(device: str, data_dir: Path, out: Path, seconds: int) -> None:
    ended: list[Ended] = []
    with tempfile.TemporaryDirectory() as name:
        scratch, data = Path(name), data_dir.resolve()
        (scratch / "data").symlink_to(data)  # Where the benchmarks look for images.
        paths = os.pathsep.join(filter(None, (str(ROOT), os.environ.get("PYTHONPATH"))))
        environment = os.environ | {"MUONBENCH_TEST_DATA": name, "PYTHONPATH": paths}
        private = {Path.home(): "~", Path(sys.prefix): "PYTHON", ROOT: ".", scratch: "SCRATCH", data: "DATA"}
        for each in run_all(steps(device, data, scratch), seconds, environment):
            print(f"{each.step.title}: {each.status} ({each.seconds:.0f} s)", flush=True)
            ended.append(each)
            out.write_text(report(ended, private), encoding="utf-8")
    print(f"The report is {out}.")
    sys.exit(any(each.status != "passed" for each in ended))


if __name__ == "__main__":
    main()
