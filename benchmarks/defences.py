"""`fast` on defences that mislead gradient attacks, beside AutoAttack and an attack that is made for each."""

from typing import NamedTuple

import click
import torch
from pyautoattack import AutoAttack
from torch import Tensor

from benchmarks import reference_models
from benchmarks.defence_models import CLASSES, DEFENCES, REFERENCE, Defence
from benchmarks.measure import show
from muonbench import Record, evaluate
from muonbench.runtime.device import keep_freed_memory

RADIUS = 0.1
"""In L∞."""
_STEPS = 50


def _is_fooled(defence: Defence, points: Tensor, labels: Tensor) -> Tensor:
    with torch.no_grad():
        predicted = defence.model(points).argmax(1)
    return (predicted != labels) & (predicted != (defence.reject_class or -1))


def _correct(defence: Defence, x: Tensor, labels: Tensor) -> Tensor:
    with torch.no_grad():
        return defence.model(x).argmax(1) == labels


def made_to_measure(defence: Defence, x: Tensor, labels: Tensor) -> int:
    """The robust images under plain PGD on each of the defence's losses, for each wrong class. It shares no code with
    muonbench's attacks."""
    standing = _correct(defence, x, labels)
    for loss in defence.losses:
        rows = standing.nonzero()[:, 0].repeat_interleave(CLASSES - 1)
        targets = (labels[rows] + 1 + torch.arange(len(rows)) % (CLASSES - 1)) % CLASSES
        points = x[rows]
        for step in range(_STEPS):
            if not len(rows):
                break
            points.requires_grad_()
            (gradient,) = torch.autograd.grad(loss(points, labels[rows], targets).sum(), points)
            moved = points.detach() + RADIUS * 0.5 * (1 - step / _STEPS) ** 2 * gradient.sign()
            points = moved.clamp(x[rows] - RADIUS, x[rows] + RADIUS).clamp(0, 1)
            standing[rows[_is_fooled(defence, points, labels[rows])]] = False
            rows, targets, points = (each[standing[rows]] for each in (rows, targets, points))
    return int(standing.sum())


def autoattack(defence: Defence, x: Tensor, labels: Tensor) -> int:
    """The robust images under pyautoattack's standard version. It stops at a rejection, which fools nothing."""
    attack = AutoAttack(defence.model, norm="Linf", eps=RADIUS, version="standard", seed=0, device="cpu")
    points, _ = attack.run_standard_evaluation(x, labels)
    return int((_correct(defence, x, labels) & ~_is_fooled(defence, points, labels)).sum())


class Outcome(NamedTuple):
    record: Record
    known: int
    """The robust images under the attack that is made for the defence."""

    @property
    def robust(self) -> int:
        return self.record.score.mask.bit_count()

    @property
    def holds(self) -> bool:
        """Whether `fast` is within 3 images in 100 of that attack, or flagged and within 12."""
        return 100 * (self.robust - self.known) <= (12 if self.record.unreliable else 3) * self.record.samples


def measure(name: str, samples: int) -> Outcome:
    defence = DEFENCES[name]()
    x, labels = reference_models.images(REFERENCE, samples)
    result = evaluate(defence.model, x, labels, {"linf": RADIUS}, precision="fp32", reject_class=defence.reject_class)
    return Outcome(result.record, made_to_measure(defence, x, labels))


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(DEFENCES)))
@click.option("--samples", default=100, show_default=True)
@click.option("--autoattack/--no-autoattack", "with_autoattack", default=True, help="It takes most of the time.")
def main(names: tuple[str, ...], samples: int, with_autoattack: bool) -> None:
    keep_freed_memory()
    rows = []
    holds = True
    for name in names or DEFENCES:
        outcome = measure(name, samples)
        record = outcome.record
        rival = autoattack(DEFENCES[name](), *reference_models.images(REFERENCE, samples)) if with_autoattack else ""
        flags = ", ".join(f"`{flag}`" for flag in record.flags)
        passes = f"{record.cost.forwards + record.cost.backwards:,}"
        rows.append([f"`{name}`", record.correct.bit_count(), rival, outcome.known, outcome.robust, flags, passes])
        click.echo(" ".join(map(str, rows[-1])), err=True)
        holds &= outcome.holds
    show(["Defence", "Clean", "AutoAttack", "Made to measure", "`fast`", "Flags", "Passes"], rows)
    if not holds:
        raise click.ClickException("fast is over 3 images in 100 above a made-to-measure attack, or over 12 if flagged")


if __name__ == "__main__":
    main()
