"""Checkpoints that differ from a network in its head: they have other classes, or hold little more than that head."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from muonbench.importing.layouts import Weights, weight_tables
from muonbench.models.weights import bare


def _renamings(table: Weights, heads: list[str]) -> Iterator[Weights]:
    """`table` under the names that it may have in the network."""
    for head in heads:
        parts = bare(head).split(".")
        for cut in range(len(parts) + 1):  # It may have been saved from the head, or from a module around that.
            inner = ".".join([*parts[cut:], "weight"])
            outer = "".join(f"{part}." for part in parts[:cut])
            for prefix in (key.removesuffix(inner) for key in table if f".{key}".endswith(f".{inner}")):
                inside = {key.removeprefix(prefix): tensor for key, tensor in table.items() if key.startswith(prefix)}
                # Any layer has a `weight`, so that name alone counts only in a table of one layer.
                if cut < len(parts) or len(inside) == len(table):
                    yield {outer + key: tensor for key, tensor in inside.items()}


def stored_outputs(network: nn.Module, content: Any, heads: list[str]) -> int | None:
    """The number of outputs that the checkpoint has for the network's head."""
    name = f"{heads[0]}.weight".lstrip(".")
    inputs = network.get_parameter(name).shape[1:]
    for _, table in weight_tables(content):
        for renamed in _renamings(table, heads[:1]):
            if renamed[bare(name)].shape[1:] == inputs:
                return len(renamed[bare(name)])
    return None


def head_tables(network: nn.Module, content: Any, heads: list[str]) -> dict[str, Weights]:
    """By their key in the checkpoint, the tables that have a whole head, but at most half of the network's tensors.

    A table with more is a whole network that lacks a part, which is a fault.
    """
    expected = network.state_dict()
    names = {bare(name): name for name in expected}
    found = {}
    for path, table in weight_tables(content):
        for renamed in _renamings(table, heads):
            weights = {names.get(bare(key), key): tensor for key, tensor in renamed.items()}
            fits = all(name in expected and expected[name].shape == tensor.shape for name, tensor in weights.items())
            has_a_head = any(all(name in weights for name in expected if name.startswith(f"{head}.")) for head in heads)
            if fits and has_a_head and len(weights) <= max(2, len(expected) / 2):
                found[".".join(path)] = weights
                break
    return found
