"""Train and eval mode. They change only through `train()`, as a layer may act on that call: LoRA merges its weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from muonbench.errors import is_library

_FROZEN = "_stays_in_eval_mode"


def _is_training(module: nn.Module) -> bool:
    """Frozen TorchScript has no mode."""
    return getattr(module, "training", False)


def set_training(model: nn.Module, mode: bool) -> None:
    """An exported module refuses to switch, because its mode is part of its graph."""
    try:
        model.train(mode)
    except NotImplementedError:
        for module in model.modules():
            module.training = mode


def note_frozen_layers(network: nn.Module) -> None:
    """A BatchNorm that a new `network` has in eval mode, while the rest is not, was frozen on purpose."""
    for module in network.modules() if network.training else ():
        if isinstance(module, nn.modules.batchnorm._BatchNorm) and not module.training:
            setattr(module, _FROZEN, True)


def keep_frozen_layers(network: nn.Module) -> None:
    for module in network.modules():
        if vars(module).get(_FROZEN):
            module.eval()


@contextmanager
def frozen_statistics_kept(model: nn.Module) -> Iterator[None]:
    """For `update_bn`, which also resets the BatchNorm layers that the model keeps from learning."""
    layers = [each for each in model.train().modules() if isinstance(each, nn.modules.batchnorm._BatchNorm)]
    with buffers_kept(nn.ModuleList(each for each in layers if not each.training or each.momentum == 0)):
        yield


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Eval mode and frozen parameters inside; afterwards the model's modes, buffers and flags are as they were."""
    flags = [(parameter, parameter.requires_grad) for parameter in model.parameters()]
    buffers = [
        (m, name, value, value.clone()) for m in model.modules() for name, value in m.named_buffers(recurse=False)
    ]
    # Merging weights and parting them again leaves rounding errors.
    switching = [m for m in model.modules() if _is_training(m) and not is_library(type(m).train.__module__)]
    weights = {parameter: parameter.detach().clone() for module in switching for parameter in module.parameters()}
    try:
        with in_eval_mode(model):
            for parameter, _ in flags:
                parameter.requires_grad_(False)
            yield
    finally:
        for parameter, value in weights.items():
            parameter.data.copy_(value)
        for parameter, flag in flags:
            parameter.requires_grad_(flag)
        with torch.no_grad():
            for module, name, buffer, value in buffers:
                # A write to an unchanged buffer would invalidate a graph that the caller has yet to run backward.
                setattr(module, name, buffer if torch.equal(buffer, value) else buffer.copy_(value))


@contextmanager
def in_eval_mode(model: nn.Module) -> Iterator[None]:
    modes = {module: _is_training(module) for module in model.modules()}
    set_training(model, False)
    try:
        yield
    finally:
        for module, mode in modes.items():  # Parents come first, and each call also sets all that is under it.
            if _is_training(module) != mode:
                set_training(module, mode)


@contextmanager
def buffers_kept(model: nn.Module) -> Iterator[None]:
    """Passes inside leave no trace in BatchNorm's statistics or any other buffer."""
    buffers = [buffer.data for buffer in model.buffers()]
    kept = [buffer.clone() for buffer in buffers]
    try:
        yield
    finally:
        if buffers:
            torch._foreach_copy_(buffers, kept)
