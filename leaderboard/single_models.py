"""The committed model `cifar10-quick`, beside published results."""

from pathlib import Path

from muonbench import Record
from muonbench.formats.threat import STANDARD_NORMS, label
from muonbench.reporting.table import NONE, Table, percent

RECORDS = Path(__file__).parent / "single-models"
_METRICS = ("clean", *STANDARD_NORMS, "union")

Masks = dict[str, int]
"""By metric, the images that count as right."""


def load(attack: str) -> Record:
    return Record.load(RECORDS / f"cifar10-quick-{attack}.json")


def standing(records: list[Record], samples: int) -> Masks:
    """Those of the first `samples` images that none of these records broke. Each record starts at the first image."""
    masks = dict.fromkeys(_METRICS, (1 << samples) - 1)
    for record in records:
        attacked = (1 << record.samples) - 1
        for metric, mask in record.masks.items():
            masks[metric] &= mask | ~attacked
    return masks


def best_known(samples: int) -> Masks:
    """Every counterexample is real, whichever attack or revision found it."""
    return standing([Record.load(path) for path in RECORDS.glob("*.json")], samples)


def apgd_masks() -> Masks:
    """The images that stand under the suite `apgd`, whose norms are split over two records."""
    return standing([load("apgd-linf-l1-2000"), load("apgd-l2-2000")], 2000)


def table(paper: Table) -> Table:
    """`paper` is its Table 1."""
    whole = load("fast-10000")
    training = whole.training

    def measured(attacks: str, masks: Masks, samples: int) -> list[str]:
        shares = (percent(masks[metric].bit_count() / samples) for metric in _METRICS)
        return [whole.model.name, f"{attacks}, {samples:,} images", *shares]

    size = f"{whole.model.parameters / 1e6:.1f} M parameters"
    time = f"{training.seconds / 60:.0f} minutes on two CPU cores"
    cost = f"{size}, {training.recipe['epochs']} epochs of one or two steps: {time}"
    rows = [
        [*measured("best known", best_known(whole.samples), whole.samples), cost],
        [*measured("fast", whole.masks, whole.samples), "The same model"],
        [*measured("fast", standing([whole], 2000), 2000), "The same model"],
        [*measured("apgd", apgd_masks(), 2000), "The same model"],
    ]
    rows += [
        [f"The paper's {row[1]}", "reported", *row[2:7], "11 M parameters, 100 epochs of APGD"]
        for row in paper.rows
        if row[0] == "L∞+L1" and row[1] in ("SGD", "Muon")
    ]
    rows += [["RAMP", "reported", "81.2", *[NONE] * 3, "44.6", "11 M parameters, 80 epochs of APGD in two norms"]]
    return Table("", ["Model", "Figures", *map(label, _METRICS), "Training"], rows)
