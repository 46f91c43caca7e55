"""The committed model `cifar10-quick`, beside published results."""

from pathlib import Path

from muonbench import Record
from muonbench.formats.threat import label
from muonbench.reporting.table import NONE, Table, percent

RECORDS = Path(__file__).parent / "single-models"


def load(attack: str) -> Record:
    return Record.load(RECORDS / f"cifar10-quick-{attack}.json")


def apgd_masks() -> dict[str, int]:
    """The images that stand under the suite `apgd`, whose norms are split over two records."""
    first = load("apgd-linf-l1-2000").masks
    second = load("apgd-l2-2000").masks
    return first | second | {"union": first["union"] & second["union"]}


def table(paper: Table) -> Table:
    """`paper` is its Table 1."""
    ours = load("fast-10000")
    first = load("fast-2000")
    metrics = ("clean", "linf", "l2", "l1", "union")

    def measured(suite: str, masks: dict[str, int], samples: int) -> list[str]:
        shares = (percent(masks[metric].bit_count() / samples) for metric in metrics)
        return [ours.model.name, f"{suite}, {samples:,} images", *shares]

    size = ours.model.parameters / 1e6
    epochs = ours.training.recipe["epochs"]
    minutes = ours.training.seconds / 60
    cost = f"{size:.1f} M parameters, {epochs} epochs of one or two steps: {minutes:.0f} minutes on two CPU cores"
    rows = [
        [*measured("fast", ours.masks, ours.samples), cost],
        [*measured("fast", first.masks, first.samples), "The same model"],
        [*measured("apgd", apgd_masks(), first.samples), "The same model"],
    ]
    rows += [
        [f"The paper's {row[1]}", "reported", *row[2:7], "11 M parameters, 100 epochs of APGD"]
        for row in paper.rows
        if row[0] == "L∞+L1" and row[1] in ("SGD", "Muon")
    ]
    rows += [["RAMP", "reported", "81.2", *[NONE] * 3, "44.6", "11 M parameters, 80 epochs of APGD in two norms"]]
    return Table("", ["Model", "Figures", *map(label, metrics), "Training"], rows)
