"""Rebuild the packaged fashion-mini from the IDX files of Fashion-MNIST: make_fashion_mini.py [FOLDER]."""

import gzip
import sys
from pathlib import Path

import numpy as np

source = Path(sys.argv[1] if len(sys.argv) > 1 else "/usr/share/datasets/fashion-mnist")
arrays = {}
for split, prefix, count in (("train", "train", 5000), ("test", "t10k", 1000)):
    pixels = gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes())
    labels = gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes())
    arrays[f"x_{split}"] = np.frombuffer(pixels, np.uint8, offset=16).reshape(-1, 1, 28, 28)[:count]
    arrays[f"y_{split}"] = np.frombuffer(labels, np.uint8, offset=8)[:count]
np.savez_compressed(Path(__file__).parents[1] / "muonbench/data/fashion_mini/fashion-mini.npz", **arrays)
