"""Finding a network's weights in a checkpoint, which may nest them, prefix their keys, or hold several sets."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from muonbench.errors import MuonbenchError, some
from muonbench.findings import Findings
from muonbench.models.weights import bare, fitted, load_strictly

Weights = dict[str, Tensor]

_USUAL = ("state_dict", "model_state_dict", "model", "net", "weights")
"""If several sets fit, the one under the earliest of these keys is taken."""
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|average|shadow|teacher)", re.IGNORECASE)
_NOT_WEIGHTS = re.compile(r"(n_averaged|(?<!running_)mean|std)$")
"""A count of steps, and a normalisation, which is used or named as a setting."""
_DEEPEST = 4


class Candidate(NamedTuple):
    path: tuple[str, ...]
    """The keys of the nested dicts that lead to it."""
    prefix: str
    weights: Weights
    beside: Weights
    """The other tensors of its dict."""

    @property
    def key(self) -> str:
        return ".".join(filter(None, (*self.path, self.prefix.rstrip(".")))) or "."

    @property
    def preference(self) -> tuple[bool, list[int], int]:
        places = [_USUAL.index(key) if key in _USUAL else len(_USUAL) for key in self.path]
        return bool(_AVERAGED.search(self.key)), places, len(self.prefix)


def weight_tables(content: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Weights]]:
    """Every dict in `content` that has named tensors."""
    content = content.state_dict() if isinstance(content, nn.Module) else content
    if isinstance(content, Mapping | list | tuple) and len(path) <= _DEEPEST:
        items = list(content.items() if isinstance(content, Mapping) else enumerate(content))
        if tensors := {key: value for key, value in items if isinstance(key, str) and isinstance(value, Tensor)}:
            yield path, tensors
        for key, value in items:
            yield from weight_tables(value, (*path, str(key)))


def _candidates(content: Any, network: nn.Module) -> Iterator[Candidate]:
    """Each table whole, and under each prefix that stands before the name of the network's first parameter."""
    first = bare(next((name for name, _ in network.named_parameters()), ""))
    for path, table in weight_tables(content):
        prefixes = {key.removesuffix(first) for key in table if first and key.endswith(f".{first}")}
        # Without a prefix, the network's weights may lie beside a second set that has one.
        unprefixed = {key: tensor for key, tensor in table.items() if not key.startswith(tuple(prefixes))}
        yield from (Candidate(path, "", each, {}) for each in (table, unprefixed) if each)
        for prefix in sorted(prefixes):
            inside = {key.removeprefix(prefix): tensor for key, tensor in table.items() if key.startswith(prefix)}
            yield Candidate(path, prefix, inside, {k: t for k, t in table.items() if not k.startswith(prefix)})


def _same(one: Weights, other: Weights) -> bool:
    return all(torch.equal(tensor, other[name].to(tensor)) for name, tensor in one.items())


def _is_named(candidate: Candidate, key: str) -> bool:
    """`key` may be any run of whole parts of the candidate's own, such as `ema` for `state_dict.ema.module`."""
    return key == candidate.key or f".{key.strip('./').replace('/', '.')}." in f".{candidate.key}."


def load_from_checkpoint(
    network: nn.Module,
    content: Any,
    source: object,
    findings: Findings,
    key: str | None = None,
    optional: Collection[str] = (),
    convert: Callable[[Weights], Weights] = dict,
) -> None:
    """Load the set of weights that `key` names, or else the raw ones, and say which it was."""
    candidates = sorted(_candidates(content, network), key=lambda each: each.preference)
    if not candidates:
        raise MuonbenchError(f"{source} holds no named weights: save the model's state_dict()")
    tried = [(each, *fitted(network, convert(each.weights), optional)) for each in candidates]
    fitting = [(each, weights) for each, weights, faults in tried if not faults]
    if not fitting:
        nearest, *_ = min(tried, key=lambda attempt: sum(map(len, attempt[2].values())))
        load_strictly(network, convert(nearest.weights), source, optional)
    exact = [pair for pair in fitting if pair[0].key == key]
    named = exact or [pair for pair in fitting if key is None or _is_named(pair[0], key)]
    if not named:
        keys = ", ".join(dict.fromkeys(each.key for each, _ in fitting))
        raise MuonbenchError(f"{source} has no weights under {key!r} that fit. Give --weights-key one of: {keys}")
    taken, weights = named[0]
    network.load_state_dict(weights)
    others = list(dict.fromkeys(each.key for each, theirs in fitting if not _same(weights, theirs)))
    took = f"Took the weights {'at the top level' if taken.key == '.' else f'under {taken.key!r}'} of {source}."
    if others and key is None:
        findings.warn(
            "weights", f"{took} It also has others: {', '.join(others)}. Choose with --weights-key {others[0]}."
        )
    elif taken.key != ".":
        findings.note(took)
    copies = tuple(each.prefix for each, _ in fitting if each.path == taken.path and each.prefix)
    left = [name for name in taken.beside if not name.startswith(copies) and bare(name) not in map(bare, weights)]
    if left := [name for name in left if not _NOT_WEIGHTS.search(name)]:
        findings.warn("weights", f"These tensors of {source} are outside the network, and were left: {some(left)}.")


def fits(network: nn.Module, content: Any) -> bool:
    """Whether the checkpoint has some whole set of weights for the network."""
    return any(not fitted(network, each.weights)[1] for each in _candidates(content, network))


class WeightShapes(NamedTuple):
    """What the shapes in a checkpoint show before any network is built."""

    outputs: list[int]
    """Those of each linear layer and each 1×1 conv, in order."""
    inputs: list[int]
    has_convs: bool

    @classmethod
    def of(cls, content: Any) -> "WeightShapes":
        table = max((table for _, table in weight_tables(content)), key=len, default={})
        shapes = [tensor.shape for tensor in table.values() if tensor.ndim >= 2]
        matrices = [shape for shape in shapes if set(shape[2:]) <= {1}]
        return cls([shape[0] for shape in matrices], [shape[1] for shape in matrices], len(matrices) < len(shapes))
