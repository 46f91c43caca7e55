"""Small models, data and records that tests share."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from scipy.optimize import linprog, minimize
from torch import nn

from muonbench.formats.manifest import Manifest, Training
from muonbench.formats.outcomes import Outcomes
from muonbench.formats.record import DataInfo, ModelInfo, Protocol, Record
from muonbench.store import digest

ROOT = Path(__file__).parents[1]
THREATS = {"linf": 0.08, "l2": 0.45, "l1": 1.8}
RADII = {"linf": 0.06, "l2": 0.2, "l1": 0.5}
"""At which about half of the images of `labelled(linear())` are robust."""
TINY = {
    "arch": "small-cnn",
    "arch_opt": {"width": 8},
    "optimizer": "muon",
    "epochs": 2,
    "batch_size": 32,
    "attack_steps": 2,
    "eps": THREATS,
    "val_samples": 32,
    "val_steps": 2,
    "augment": False,
}
TINY_FLAGS = [
    *("--arch", "small-cnn", "--arch-opt", "width=8", "--optimizer", "muon", "--batch-size", "32", "--no-augment"),
    *("--attack-steps", "2", "--eps", "linf=0.08,l2=0.45,l1=1.8", "--val-samples", "32", "--val-steps", "2"),
]


def blobs(count, seed, classes=4):
    """8×8 images, each a faint pattern of its class under noise."""
    patterns = np.random.default_rng(99).choice([-1.0, 1.0], (classes, 1, 8, 8))
    rng = np.random.default_rng(seed)
    y = rng.integers(classes, size=count)
    x = 0.5 + rng.uniform(0.03, 0.3, (count, 1, 1, 1)) * patterns[y] + rng.normal(0, 0.08, (count, 1, 8, 8))
    return (255 * x.clip(0, 1)).astype(np.uint8), y


def image_folder(root):
    """The blobs as PNG files in class folders, under train/ and test/."""
    for split, (x, y) in {"train": blobs(48, 0), "test": blobs(16, 1)}.items():
        for index, (image, label) in enumerate(zip(x, y, strict=True)):
            folder = Path(root, split, f"class-{label}")
            folder.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image[0]).save(folder / f"{index}.png")
    return Path(root)


def seeded(build, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        return build()


def linear(classes=5, shape=(1, 4, 4), seed=0):
    """A linear model whose classes are all about equally likely on uniform noise."""
    model = seeded(lambda: nn.Sequential(nn.Flatten(), nn.Linear(int(np.prod(shape)), classes)), seed)
    with torch.no_grad():
        model[1].weight *= 5
        model[1].bias.copy_(-0.5 * model[1].weight.sum(1))
    return model.eval()


def labelled(model, count=24, shape=(1, 4, 4), seed=0):
    """Images, many pixels of them on the walls of the box, with the model's own predictions as labels."""
    x = (1.4 * torch.rand(count, *shape, generator=torch.Generator().manual_seed(seed)) - 0.2).clamp(0, 1)
    with torch.no_grad():
        return x, model(x).argmax(1)


def best_gain(slope, x, norm, radius):
    """The largest slope·δ over ball ∩ box, by SciPy's solvers."""
    if norm == "linf":
        return -linprog(-slope, bounds=[(max(-p, -radius), min(1 - p, radius)) for p in x]).fun
    if norm == "l1":
        bounds = [(0, room) for room in np.r_[1 - x, x]]
        return -linprog(np.r_[-slope, slope], np.ones((1, 2 * len(x))), [radius], bounds=bounds).fun
    ball = {"type": "ineq", "fun": lambda d: radius**2 - d @ d, "jac": lambda d: -2 * d}
    box, precise = [(-p, 1 - p) for p in x], {"ftol": 1e-12, "maxiter": 500}
    return -minimize(
        lambda d: -slope @ d, 0 * x, jac=lambda d: -slope, bounds=box, constraints=ball, options=precise
    ).fun


def exactly_robust(model, x, y, norm, radius):
    weight, bias = (parameter.detach().double().numpy() for parameter in model[1].parameters())
    return torch.tensor(
        [
            all(
                (weight[j] - weight[k]) @ p + bias[j] - bias[k] + best_gain(weight[j] - weight[k], p, norm, radius) < 0
                for j in range(len(weight))
                if j != k
            )
            for p, k in zip(x.flatten(1).double().numpy(), y.tolist(), strict=True)
        ]
    )


class Wrapped(nn.Module):
    def __init__(self, model, before=lambda x: x, after=lambda logits: logits):
        super().__init__()
        self.model, self.before, self.after = model, before, after

    def forward(self, x):
        return self.after(self.model(self.before(x)))


def first(count):
    return (1 << count) - 1


def record(name="m", robust=400, samples=1000, *, correct=None, radius="8/255", suite="fast", data="d", **more):
    """A record under L∞. `robust` is a count of leading samples, or a list of samples."""
    survived = first(robust) if isinstance(robust, int) else sum(1 << int(index) for index in robust)
    right = first(samples if correct is None else correct)
    optimizer, seed, training = more.pop("optimizer", None), more.pop("seed", 0), None
    if optimizer:
        history = {"epoch": [1, 2, 3], "train_loss": [2, 1.5, 1.2], "val_union": [0.1, 0.2, 0.25]}
        recipe = {"dataset": "cifar10", "arch": "small-cnn", "optimizer": optimizer, "norms": ["linf"], "seed": seed}
        facts = {"epoch": 3, "steps": 30, "seconds": 90, "data_sha256": "t", "parameter_split": {}}
        training = Training(recipe=recipe, seed=seed, status="finished", history=history, **facts)
    return Record(
        model=ModelInfo(
            name=name,
            weights_sha256=more.pop("weights", digest(name)),
            architecture="small-cnn",
            checkpoint=more.pop("checkpoint", "best" if optimizer else None),
        ),
        data=DataInfo(name="cifar10", sha256=digest([data, samples]), samples=samples, classes=10),
        protocol=Protocol(suite=suite, attacks={suite: {}}, autoattack=suite == "autoattack"),
        correct=right,
        outcomes=[
            Outcomes(norm="linf", radius=radius, survived=survived, fooled=right & ~survived, attacks={suite: survived})
        ],
        training=training,
        **more,
    )


def saved(path, *args, **kwargs):
    record(*args, **kwargs).save(path)
    return Path(path)


def verdicts(path):
    """All of a record that its running time does not enter."""
    own = Record.load(path)
    return own.correct, own.flags, [(o.threat, o.survived, o.fooled, o.attacks) for o in own.outcomes]


def weights(model):
    """The hash of a model folder's weights."""
    return Manifest.load(Path(model, "manifest.json")).weights_sha256


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file() and path.stat().st_size}


def wait_for(condition, process):
    while not condition():
        assert process.poll() is None, process.stdout.read()
        time.sleep(0.01)


def start(*words, ranks=1, module="muonbench", env=None, **options):
    """The command line in a process of its own, or in several under torchrun on the loopback interface."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--nnodes=1", "--local-addr=127.0.0.1"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    command = [sys.executable, *(torchrun if ranks > 1 else []), "-m", module, *map(str, words)]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.Popen(command, env=os.environ | loopback | (env or {}), **pipes | options)


def finish(process, code=0, seconds=600):
    try:
        output, _ = process.communicate(timeout=seconds)
    finally:
        process.kill()
    assert process.returncode == code, output
    return output


SPELLINGS_OF_RELU = {
    "relu": torch.relu,
    "in place": torch.relu_,
    "in place on a view": lambda x: x[:, None].relu_()[:, 0],
    "clamp": lambda x: x.clamp(min=0),
    "clamp_min": lambda x: x.clamp_min(0),
    "relu6": nn.functional.relu6,
    "clamp to 6": lambda x: x.clamp(0, 6),
    "leaky": lambda x: nn.functional.leaky_relu(x, 0.0),
    "threshold": lambda x: nn.functional.threshold(x, 0, 0),
    "maximum": lambda x: torch.maximum(x.new_zeros(()), x),
    "where": lambda x: torch.where(x < 0, 0, x),
    "masked_fill": lambda x: x.masked_fill(x < 0, 0),
    "mask": lambda x: (x > 0) * x,
    "mask in place": lambda x: x.mul_(x > 0),
}
