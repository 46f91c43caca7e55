"""A hash of every per-sample verdict and pass count on the published models.

Run it before and after a change that should alter no result, on one machine, and compare the two outputs.
"""

import torch

from benchmarks import reference_models
from benchmarks.measure import show
from muonbench import evaluate
from muonbench.store import digest

CIFAR = {"linf": "2/255", "l2": 0.1, "l1": 2}
FASHION = {"linf": 0.1, "l2": 0.3, "l1": 1}
SINGLE_ATTACKS = ["apgd:steps=20,restarts=1", "pgd:steps=10", "cw:steps=10", "square:queries=100"]
CASES = [
    ("cifar10_resnet2b", 100, CIFAR, {}),
    ("cifar10_resnet4b", 100, CIFAR, {}),
    ("cifar10_mmr", 100, CIFAR, {}),
    ("fashion_mmr", 100, FASHION, {}),
    ("fashion_wong_kolter", 200, {"linf": 0.1}, {"attacks": ["race"]}),
    ("mnist_trades", 50, {"linf": 0.3}, {"attacks": ["race"]}),
    ("mnist_fgsm", 8, {"linf": 0.3}, {}),
    ("cifar10_resnet2b", 40, CIFAR, {"attacks": SINGLE_ATTACKS}),
    ("fashion_mmr", 6, {"linf": 0.1}, {"suite": "autoattack"}),
]


def main() -> None:
    torch.set_num_threads(1)
    rows = []
    for name, samples, threats, options in CASES:
        record = evaluate(
            reference_models.load(name), *reference_models.images(name, samples), threats, **options
        ).record
        masks = [record.correct, *((entry.survived, entry.fooled, entry.attacks) for entry in record.outcomes)]
        counts = " / ".join(str(mask.bit_count()) for mask in record.masks.values())
        passes = record.cost.forwards + record.cost.backwards
        rows.append([name, record.protocol.suite, counts, digest(masks)[:12], passes, " ".join(record.flags)])
    show(["Model", "Suite", "Clean / each norm / union", "Verdicts", "Passes", "Flags"], rows)


if __name__ == "__main__":
    main()
