"""Run the attacks that `full` adds to `fast` and `apgd` on the images of `cifar10-quick` that survive `fast`.

Only those images can lower its union accuracy. They are attacked in blocks, and each block has its own record.
`python -m leaderboard.survivors 0 1` writes the records of two blocks; without numbers, it writes all that are missing.
"""

import sys
from pathlib import Path

from leaderboard import single_models
from muonbench import Record

MODEL, SURROGATE = "checkpoints/cifar10-quick", "checkpoints/cifar10-single-step"
BLOCK_SIZE = 15


def blocks() -> list[list[int]]:
    """The survivors' places in the test set."""
    fast = single_models.load("fast-2000")
    union = fast.masks["union"]
    survivors = [image for image in range(fast.samples) if union >> image & 1]
    return [survivors[start : start + BLOCK_SIZE] for start in range(0, len(survivors), BLOCK_SIZE)]


def path(block: int) -> Path:
    return single_models.RECORDS / "survivors" / f"{block:02}.json"


def verdicts() -> dict[int, bool]:
    """For each image that has a record here, whether it still stands in all three norms."""
    stands = {}
    for block, images in enumerate(blocks()):
        if path(block).exists():
            union = Record.load(path(block)).masks["union"]
            stands |= {image: bool(union >> row & 1) for row, image in enumerate(images)}
    return stands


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
    path(0).parent.mkdir(exist_ok=True)
    for block in map(int, sys.argv[1:] or range(len(every))):
        if not path(block).exists():
            attack(every[block]).save(path(block))
