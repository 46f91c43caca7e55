"""The committed model `cifar10-quick`, beside published results."""

from pathlib import Path

from muonbench import Record
from muonbench.formats.threat import label
from muonbench.reporting.table import NONE, Table, percent

RECORDS = Path(__file__).parent / "single-models"


def load(attack: str) -> Record:
    return Record.load(RECORDS / f"cifar10-quick-{attack}.json")


def table(paper: Table) -> Table:
    """`paper` is its Table 1."""
    ours, metrics = load("fast-2000"), ("clean", "linf", "l2", "l1", "union")
    measured = [percent(ours.masks[metric].bit_count() / ours.samples) for metric in metrics]
    size, epochs, minutes = ours.model.parameters / 1e6, ours.training.recipe["epochs"], ours.training.seconds / 60
    cost = f"{size:.1f} M parameters, {epochs} epochs of one or two steps: {minutes:.0f} minutes on two CPU cores"
    rows = [[ours.model.name, "measured", *measured, cost]]
    rows += [
        [f"The paper's {row[1]}", "reported", *row[2:7], "11 M parameters, 100 epochs of APGD"]
        for row in paper.rows
        if row[0] == "L∞+L1" and row[1] in ("SGD", "Muon")
    ]
    rows += [["RAMP", "reported", "81.2", *[NONE] * 3, "44.6", "11 M parameters, 80 epochs of APGD in two norms"]]
    return Table("", ["Model", "Figures", *map(label, metrics), "Training"], rows)
