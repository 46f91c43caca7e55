"""Whole models in one file, from `torch.export` or TorchScript. Both can carry code, so callers check `trust_code`."""

import io
import re
import warnings
import zipfile
from pathlib import Path
from typing import IO

import torch
from torch import Tensor, fx, nn

from muonbench.errors import MuonbenchError, brief

_DEVICE = re.compile(rb'\{"type": "\w+", "index": (?:\d+|null)\}')
"""As the JSON files in a `torch.export` archive write one."""


def export_format(path: Path) -> str | None:
    """`TorchScript` or `torch.export`, by what the file holds; None for any other file."""
    if not zipfile.is_zipfile(path):
        return "torch.export" if path.suffix.lower() == ".pt2" else None
    with zipfile.ZipFile(path) as archive:
        names = {Path(name).name for name in archive.namelist()}
    if "constants.pkl" in names:
        return "TorchScript"
    return "torch.export" if names & {"archive_format", "serialized_exported_program.json"} else None


def _for_the_cpu(path: Path) -> IO[bytes]:
    """A `torch.export` archive that names no other device. Its loader, unlike torch's others, has no map_location."""
    copy = io.BytesIO()
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(copy, "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith(".json"):
                content = _DEVICE.sub(b'{"type": "cpu", "index": null}', content)
            elif "/sample_inputs/" in name and content:
                torch.save(torch.load(io.BytesIO(content), "cpu", weights_only=False), inputs := io.BytesIO())
                content = inputs.getvalue()
            target.writestr(name, content)
    copy.seek(0)
    return copy


def load_exported(path: Path) -> nn.Module:
    """On the CPU, wherever it was made."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of the format's deprecation, and of read-only buffers.
            if export_format(path) == "TorchScript":
                network = _load_script(io.BytesIO(path.read_bytes()), torch.device("cpu"))
            else:
                network = torch.export.load(_for_the_cpu(path)).module()
    except Exception as error:  # A damaged archive can raise anything.
        raise MuonbenchError(
            f"{path} is damaged, or is from another version of torch ({brief(error)}). Export it again with this one"
        ) from error
    parameters = [parameter for parameter in network.parameters() if parameter.is_floating_point()]
    if not any(parameter.requires_grad for parameter in parameters):  # Frozen for inference, which --init must undo.
        for parameter in parameters:
            parameter.requires_grad_()
    return network


def _load_script(file: IO[bytes], device: torch.device) -> nn.Module:
    """Tracing and freezing turn devices into constants of the code, which `map_location` leaves as they are."""
    script = torch.jit.load(file, map_location=device)
    for module in script.modules():
        for method in module._c._method_names():
            for node in module._c._get_method(method).graph.findAllNodes("prim::Constant"):
                if str(node.output().type()) == "Device" and node.hasAttribute("value"):
                    node.s_("value", str(device))
    return script


def _retarget(module: fx.GraphModule, device: torch.device) -> None:
    """What `move_to_device_pass` does for an exported program, for the module that was made of one."""
    for node in module.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate(  # type: ignore[misc]
            (node.args, node.kwargs), lambda value: device if isinstance(value, torch.device) else value
        )
    for owner in module.modules():
        vars(owner).update({name: value.to(device) for name, value in vars(owner).items() if isinstance(value, Tensor)})
    module.recompile()


def with_graphs_on(network: nn.Module, device: torch.device) -> nn.Module:
    """`Module.to` moves weights. This moves the devices and constants that exporting or freezing put into a graph.

    TorchScript's code is shared among the copies of a module, so such a module is replaced and not changed.
    """
    if isinstance(network, torch.jit.ScriptModule):
        with warnings.catch_warnings(action="ignore"):
            torch.jit.save(network, file := io.BytesIO())
            return _load_script(io.BytesIO(file.getvalue()), device)
    if isinstance(network, fx.GraphModule):
        _retarget(network, device)
    for name, child in network.named_children():
        if (moved := with_graphs_on(child, device)) is not child:
            setattr(network, name, moved)
    return network


def has_torchscript(network: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in network.modules())


def example_inputs(network: nn.Module) -> list[Tensor]:
    """The inputs that the graphs in `network` were exported for. A side that may vary is not an int."""
    graphs = (module.graph for module in network.modules() if isinstance(module, fx.GraphModule))
    inputs = (node.meta.get("val") for graph in graphs for node in graph.find_nodes(op="placeholder"))
    return [each for each in inputs if isinstance(each, Tensor) and each.ndim == 4]
