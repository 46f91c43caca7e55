"""Whole models in one file, from `torch.export` or TorchScript. Both can carry code, so callers check `trust_code`."""

import warnings
import zipfile
from pathlib import Path

import torch
from torch import Tensor, fx, nn

from muonbench.errors import MuonbenchError, brief


def export_format(path: Path) -> str | None:
    """`TorchScript` or `torch.export`, by what the file holds; None for any other file."""
    if not zipfile.is_zipfile(path):
        return "torch.export" if path.suffix.lower() == ".pt2" else None
    with zipfile.ZipFile(path) as archive:
        names = {Path(name).name for name in archive.namelist()}
    if "constants.pkl" in names:
        return "TorchScript"
    return "torch.export" if names & {"archive_format", "serialized_exported_program.json"} else None


def load_exported(path: Path) -> nn.Module:
    try:
        with warnings.catch_warnings(), path.open("rb") as file:
            warnings.simplefilter("ignore")  # Of the format's deprecation, and of read-only buffers.
            if export_format(path) == "TorchScript":
                return torch.jit.load(file, map_location="cpu")
            return torch.export.load(file).module()
    except Exception as error:  # A damaged archive can raise anything.
        raise MuonbenchError(
            f"{path} is damaged, or is from another version of torch ({brief(error)}). Export it again with this one"
        ) from error


def example_inputs(network: nn.Module) -> list[Tensor]:
    """The inputs that the graphs in `network` were exported for. A side that may vary is not an int."""
    graphs = (module.graph for module in network.modules() if isinstance(module, fx.GraphModule))
    inputs = (node.meta.get("val") for graph in graphs for node in graph.find_nodes(op="placeholder"))
    return [each for each in inputs if isinstance(each, Tensor) and each.ndim == 4]
