"""Attack and certify other people's robust models, and write the records that leaderboard/published/ lacks."""

from pathlib import Path
from typing import NamedTuple

from muonbench import Record
from muonbench.reporting.table import NONE, Table, percent

RECORDS = Path(__file__).parent / "published"


class Published(NamedTuple):
    """The figures are in percent. Unless they say otherwise, they are for the images that we attack."""

    model: str
    radii: str
    samples: int
    certified: str
    best_attack: str
    source: str

    @property
    def record(self) -> Path:
        return RECORDS / f"{self.model}.json"


_MMR = "Croce and Hein, arXiv:1905.11213"
_CROWN = "Verified-Intelligence/alpha-beta-CROWN"
MODELS = [
    Published("cifar10_mmr", "linf=2/255,l2=0.1,l1=2", 1000, "35.4", "36.2", _MMR),
    Published("fashion_mmr", "linf=0.1,l2=0.3,l1=1", 1000, "47.1", "56.5", _MMR),
    Published("fashion_wong_kolter", "linf=0.1", 1000, "67.6", "67.6", "Croce et al., arXiv:1810.07481, Table 1"),
    Published("cifar10_resnet2b", "linf=2/255", 500, "26.88, on 10,000 images", "54.82, on 10,000 images", _CROWN),
    Published("cifar10_resnet4b", "linf=2/255", 100, "0.24, on 10,000 images", "61.41, on 10,000 images", _CROWN),
    Published("mnist_trades", "linf=0.3", 200, NONE, "92.46, on 10,000 images", "yaodongyu/TRADES"),
]


def table() -> Table:
    rows = []
    for entry in MODELS:
        record = Record.load(entry.record)
        clean, proved, ours = (percent(record.metrics[name].share) for name in ("clean", "certified", "union"))
        threats = ", ".join(map(str, record.threats))
        reported = (entry.certified, entry.best_attack, entry.source)
        rows.append([entry.model, threats, f"{record.samples:,}", clean, proved, ours, *reported])
    return Table(
        "",
        [
            "Model",
            "Threat",
            "Images",
            "Clean",
            "Our certificate",
            "Our attack",
            "Their certificate",
            "Their attack",
            "Source",
        ],
        rows,
    )


def attack(entry: Published) -> Record:
    from benchmarks import reference_models
    from muonbench import evaluate
    from muonbench.runtime.device import keep_freed_memory

    keep_freed_memory()
    model = reference_models.load(entry.model)
    x, y = reference_models.images(entry.model, entry.samples)
    dataset = Path(reference_models.PUBLISHED[entry.model][1]).stem
    return evaluate(model, x, y, entry.radii, name=entry.model, dataset=dataset, certify=True).record


if __name__ == "__main__":
    RECORDS.mkdir(exist_ok=True)
    for entry in MODELS:
        if not entry.record.exists():
            attack(entry).save(entry.record)
