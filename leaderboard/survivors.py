"""Run the attacks that `full` adds to `fast` and `apgd` on the images of `cifar10-quick` that survive `fast`.

Only those images can lower its union accuracy. They are attacked in blocks, and each block has its own record.
`python -m leaderboard.survivors 0 1` writes the records of two blocks; without numbers, it writes all that are missing.
"""

import sys
from pathlib import Path

from leaderboard import single_models
from muonbench import Record
from muonbench.formats.masks import members

MODEL = "checkpoints/cifar10-quick"
SURROGATE = "checkpoints/cifar10-single-step"
RECORDS = single_models.RECORDS / "survivors"
BLOCK_SIZE = 15


def blocks() -> list[list[int]]:
    """The places in the test set of those among its first 2,000 images that survive the oldest record of all of it."""
    records = map(Record.load, single_models.RECORDS.glob("*-fast-10000*.json"))
    oldest = min(records, key=lambda record: record.protocol.revision)
    survivors = members(single_models.standing([oldest], 2000)["union"])
    return [survivors[start : start + BLOCK_SIZE] for start in range(0, len(survivors), BLOCK_SIZE)]


def path(block: int) -> Path:
    return RECORDS / f"{block:02}.json"


def attacked() -> int:
    """How many images have a record here."""
    return sum(Record.load(file).samples for file in RECORDS.glob("*.json"))


def attack(images: list[int]) -> Record:
    from benchmarks import reference_models
    from muonbench import evaluate
    from muonbench.runtime.device import keep_freed_memory

    keep_freed_memory()
    x, y = reference_models.images(MODEL, max(images) + 1)
    return evaluate(
        reference_models.load(MODEL),
        x[images],
        y[images],
        {"linf": "8/255", "l2": "0.5", "l1": "12"},
        "autoattack",
        attacks=["pgd", "cw"],
        surrogates=[SURROGATE],
        name="cifar10-quick",
        dataset="cifar10 survivors",
    ).record


if __name__ == "__main__":
    every = blocks()
    RECORDS.mkdir(exist_ok=True)
    for block in map(int, sys.argv[1:] or range(len(every))):
        if not path(block).exists():
            attack(every[block]).save(path(block))
