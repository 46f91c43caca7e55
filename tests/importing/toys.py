"""A model and images whose answers are exact: class k is the image whose pixel k is bright."""

import re
from pathlib import Path

import numpy as np
import torch
from PIL import Image

IMPORT = ["import", "net.py:build", "--weights", "w.pt", "--trust-code", "--eps", "linf=0.01", "--overwrite"]
ATTACK = ["--trust-code", "--attack", "pgd:steps=1", "--eps", "linf=0.01", "--overwrite", "--json"]
TRAIN = ["--optimizer", "sgd", "--lr", 1e-4, "--norms", "none", "--epochs", 1, "--workers", 0, "--no-augment"]
TRAIN += ["--trust-code"]


def bright_pixel(label, number=0):
    pixels = np.random.default_rng([label, number]).integers(30, 50, (16, 3), np.uint8)
    pixels[label] = 220
    return pixels.reshape(4, 4, 3)


def save(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def folders(root, names, each=4, start=0, suffix="png"):
    """The class with the name `names[k]` is the model's output k. None stands for a class without images."""
    for label, name in enumerate(names):
        for number in range(start, start + each) if name is not None else ():
            save(bright_pixel(label, number), f"{root}/{name}/{number}.{suffix}")
    return root


def pixel_model(classes):
    """Writes net.py and w.pt, and returns the weights."""
    code = f"from torch import nn\ndef build(): return nn.Sequential(nn.Flatten(), nn.Linear(48, {classes}))\n"
    Path("net.py").write_text(code)
    weights = {"1.weight": 10 * torch.eye(classes, 48), "1.bias": torch.zeros(classes)}
    torch.save(weights, "w.pt")
    return weights


def percent(result):
    return float(re.search(r"Clean accuracy: ([\d.]+)%", result.stdout)[1])
