"""Finding an optimizer by name and giving it a model's parameters."""

import inspect
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import ParamsT

from muonbench.errors import MuonbenchError, located, unknown
from muonbench.plugins import OPTIMIZERS, resolve_options

ROLES = ("stem", "hidden", "head", "vector")


def _optimizers_in(library: Any) -> dict[str, Callable[..., Any]]:
    return {
        name.lower(): member
        for name, member in vars(library).items()
        if inspect.isclass(member) and issubclass(member, torch.optim.Optimizer) and name != "Optimizer"
    }


def find_optimizer(name: str) -> Callable[..., Any]:
    """Ours and plug-ins first, then torch.optim, then timm.optim; `torch:NAME` and `timm:NAME` pick the library."""
    if found := OPTIMIZERS.find(name):
        return found[0]
    library, _, bare = name.lower().rpartition(":")
    candidates = _optimizers_in(torch.optim) if library in ("", "torch") else {}
    if bare not in candidates and library in ("", "timm"):
        import timm.optim

        candidates = _optimizers_in(timm.optim) | candidates
    if bare not in candidates:
        raise unknown("optimizer", name, {*OPTIMIZERS.names(), *candidates}, OPTIMIZERS.advice)
    return candidates[bare]


def optimizer_options(name: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """`given` checked and completed with the optimizer's defaults, and with those of the one that it wraps."""
    factory = find_optimizer(name)
    first, *rest = inspect.signature(factory).parameters
    options = resolve_options(factory, given, name, supplied=(first,))
    if "base" in rest and "base" in options:
        options |= optimizer_options(str(options["base"]), {k: v for k, v in given.items() if k not in rest})
    return options


def make_optimizer(name: str, params: ParamsT, options: Mapping[str, Any]) -> torch.optim.Optimizer:
    resolved = {k: tuple(v) if isinstance(v, list) else v for k, v in optimizer_options(name, options).items()}
    try:
        return find_optimizer(name)(params, **resolved)
    except MuonbenchError:
        raise
    except Exception as error:  # A plug-in may raise anything.
        raise MuonbenchError(f"cannot build the optimizer {name}: {located(error)}") from error


def _matrices(layer: nn.Module) -> list[Tensor]:
    """Its weight or, under weight norm or spectral norm, the matrix that its weight is computed from."""
    own = {name: p for name, p in layer.named_parameters() if "." not in name or name.startswith("parametrizations.")}
    return [p for name, p in own.items() if p.ndim >= 2 and not name.endswith(("weight_g", "original0", "bias"))]


def _layers_as_they_run(model: nn.Module, layers: list[nn.Module], example: Tensor) -> list[nn.Module]:
    order: list[nn.Module] = []
    hooks = [layer.register_forward_hook(lambda module, *_: order.append(module)) for layer in layers]
    try:
        with torch.no_grad():
            model(example)
    finally:
        for hook in hooks:
            hook.remove()
    return order


def parameter_roles(model: nn.Module, example: Tensor, caller: nn.Module | None = None) -> dict[str, str]:
    """The role of each parameter of a `model` in eval mode. If it needs an adapter to run, that is the `caller`.

    The first layer to run is the stem and the last the head. Biases, norm gains and embeddings are vectors, whatever
    their shape. An exported model shows no layers, so its matrices named `weight` count, in their stored order.
    """
    layers: list[nn.Module] = [m for m in model.modules() if isinstance(m, nn.Linear | nn.modules.conv._ConvNd)]
    hidden = [matrix for layer in layers for matrix in _matrices(layer)]
    hidden += [m.in_proj_weight for m in model.modules() if isinstance(m, nn.MultiheadAttention)]
    order = [_matrices(layer) for layer in _layers_as_they_run(caller or model, layers, example)]
    if not layers:
        hidden = [p for name, p in model.named_parameters() if name.endswith("weight") and p.ndim >= 2]
        order = [[matrix] for matrix in hidden]
    roles = {id(matrix): "hidden" for matrix in hidden}
    for role, matrices in zip(("stem", "head"), order[:1] + order[-1:], strict=False):
        roles |= {id(matrix): role for matrix in matrices}
    return {name: roles.get(id(parameter), "vector") for name, parameter in model.named_parameters()}


def innermost(optimizer: Any) -> Any:
    """The optimizer that updates the weights, inside any that wrap it as SAM does."""
    return innermost(optimizer.base) if hasattr(optimizer, "base") else optimizer


def parameter_groups(model: nn.Module, roles: Mapping[str, str], decay_vectors: bool = True) -> list[dict[str, Any]]:
    trainable = [(name, parameter) for name, parameter in model.named_parameters() if parameter.requires_grad]
    groups: list[dict[str, Any]] = [
        {"role": role, "params": [p for name, p in trainable if roles[name] == role]} for role in ROLES
    ]
    groups[ROLES.index("vector")] |= {} if decay_vectors else {"weight_decay": 0.0}
    return [group for group in groups if group["params"]]


def parameter_split(optimizer: torch.optim.Optimizer, name: str) -> dict[str, int]:
    """How many parameters each update rule took, by role: {"muon/hidden": 11157504, "adamw/head": 5120, ...}."""
    split: Counter[str] = Counter()
    for group in optimizer.param_groups:
        split[f"{group.get('rule', name)}/{group.get('role', 'all')}"] += sum(p.numel() for p in group["params"])
    return dict(split)


def optimizer_libraries(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """The version of the installed package that defines it."""
    package = type(innermost(optimizer)).__module__.partition(".")[0]
    with suppress(PackageNotFoundError):
        return {package: version(package)}
    return {}
