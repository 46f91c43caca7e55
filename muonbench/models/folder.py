"""A model on disk: `model.safetensors` and `manifest.json`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from muonbench.checkpoint import load_tensors, module_digest, save_tensors
from muonbench.errors import MuonbenchError, some
from muonbench.formats.identity import same_behaviour
from muonbench.formats.manifest import CODE, MANIFEST, RUN, WEIGHTS, Manifest
from muonbench.models.adapter import materialise
from muonbench.models.behaviour import behaviour, fixed_images
from muonbench.models.black_box import BlackBox
from muonbench.models.classifier import Classifier, build_network
from muonbench.models.exported import load_exported
from muonbench.models.head import replace_head
from muonbench.models.onnx.files import is_onnx
from muonbench.models.onnx.network import OnnxNetwork
from muonbench.models.user_code import run_factory, split_factory
from muonbench.models.weights import load_strictly
from muonbench.outputs import FolderKind, writing
from muonbench.runtime.frozen import copy_of
from muonbench.runtime.randomness import all_forked
from muonbench.store import file_digest, write_atomic


def storable_weights(network: nn.Module) -> dict[str, Tensor]:
    state = network.state_dict()
    if others := [name for name, value in state.items() if not isinstance(value, Tensor) or value.is_quantized]:
        quantised = any("quant" in type(module).__module__ for module in network.modules())
        raise MuonbenchError(
            f"the model {'is quantised, so its state' if quantised else 'has a state that'} holds more than plain"
            " tensors"
            f" ({some(others)}), which a model folder can't store. Attack it in Python, with muonbench.evaluate"
            f"{' and its float original as gradients_from' if quantised else ''}"
        )
    return state


def _write(folder: Path, network: nn.Module, manifest: Manifest) -> None:
    save_tensors(folder / WEIGHTS, storable_weights(network))
    facts = {
        "weights_sha256": file_digest(folder / WEIGHTS),
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
    }
    manifest.model_copy(update=facts).save(folder / MANIFEST)


def _model_files(folder: Path) -> set[Path]:
    """The files of the model that is in `folder`. Its manifest may be too damaged to name its code."""
    files = {folder / MANIFEST, folder / WEIGHTS}
    with suppress(MuonbenchError):
        if code := Manifest.load(folder / MANIFEST).code:
            files |= {folder / CODE / name for name in code.files}
    return files


_MODEL_FOLDER = FolderKind("a part of the earlier model", _model_files, listed=False)


def save_model(
    folder: Path,
    model: Classifier,
    manifest: Manifest,
    code: Mapping[str, bytes] | None = None,
    require_free: Callable[[Path], None] | None = None,
) -> None:
    """The folder appears only once it has been opened again and has given the logits of `model`, which is in eval mode.

    `require_free` may refuse what is in the folder, and is called under its lock.
    """
    with writing() as output:
        staged = output.folder(folder, _MODEL_FOLDER)
        if require_free:
            require_free(folder)
        for name, content in (code or {}).items():
            write_atomic(staged / CODE / name, content)
        _write_proved(staged, model, manifest, folder)


def _write_proved(staged: Path, model: Classifier, manifest: Manifest, folder: Path) -> None:
    """A layer may change its weights with the mode. They are stored as they are in the mode in which it is built."""
    device = model.normalize.mean.device
    images = fixed_images(manifest.preprocessing.shape).to(device)
    expected = behaviour(model, images)
    for network in (lambda: model.network, lambda: copy_of(model).train().network):
        _write(staged, network(), manifest)
        try:
            reopened = open_model(staged, trust_code=True)[0].to(device)  # This process has run that code already.
        except MuonbenchError as error:
            raise MuonbenchError(f"{folder} would not open again: {error}.{_advice(manifest)}") from error
        if same_behaviour(expected, behaviour(reopened, images)):
            return
    raise MuonbenchError(
        f"{folder} would give other logits than the model that it is made from, as a part of that model is neither"
        f" in its state_dict() nor built the same way each time.{_advice(manifest)}"
    )


def _advice(manifest: Manifest) -> str:
    own_function = manifest.code and manifest.code.function
    return " Have the function only build the network, and give all its weights with --weights" if own_function else ""


def is_shipped(path: Path) -> bool:
    """Whether it names an ONNX file or a FILE.py:FUNCTION, which can be attacked without a model folder."""
    return not path.is_dir() and (is_onnx(path) or split_factory(str(path)) is not None)


def model_folders(path: str | Path) -> list[Path]:
    """The model at `path`, or the best and the last model of the run there. A shipped model stands for itself."""
    path = Path(path)
    if is_shipped(path):
        return [path]
    if path.name in (MANIFEST, WEIGHTS) and (path.parent / MANIFEST).is_file():
        path = path.parent
    if (path / MANIFEST).is_file():
        return [path]
    if found := [path / name for name in ("best", "last") if (path / name).is_dir()]:
        return found
    if (path / RUN).is_file():
        raise MuonbenchError(f"the run {path} has not finished an epoch, so it has no model yet")
    if not path.exists():
        advice = ". `muonbench import` makes a model folder from such a source" if ":" in str(path)[2:] else ""
        raise MuonbenchError(f"there is no model or run at {path}{advice}")
    raise MuonbenchError(f"{path} is not a model folder: it has no {MANIFEST}. `muonbench import` makes one")


def is_model_or_run(path: Path) -> bool:
    folder = path.parent if path.name in (MANIFEST, WEIGHTS) else path
    return any((folder / name).exists() for name in (MANIFEST, RUN, "best", "last"))


def check_model(folder: Path, trust_code: bool) -> Manifest:
    """The manifest, once the folder's files match it and the user has allowed any code that it names."""
    if is_shipped(folder):
        raise MuonbenchError(f"{folder} is not a model folder. `muonbench import` makes one of it")
    manifest = Manifest.load(folder / MANIFEST)
    hashes = {WEIGHTS: manifest.weights_sha256}
    if manifest.code:
        if not (trust_code or manifest.code.is_onnx):
            raise MuonbenchError(
                f"{folder} runs the code in {folder / CODE}. If you trust it, pass --trust-code"
                " (trust_code=True in Python)"
            )
        hashes |= {f"{CODE}/{name}": sha for name, sha in manifest.code.files.items()}
    for name, sha in hashes.items():
        if not (folder / name).is_file():
            raise MuonbenchError(f"{folder / name} is missing")
        if file_digest(folder / name) != sha:
            raise MuonbenchError(f"{folder / name} is damaged or was replaced: its hash is not the one in {MANIFEST}")
    return manifest


def open_model(path: str | Path, trust_code: bool = False) -> tuple[Classifier, Manifest]:
    folder = model_folders(path)[0]
    manifest = check_model(folder, trust_code)
    with all_forked(torch.device("cpu"), "load"):
        code = manifest.code
        shape = manifest.preprocessing.network_shape
        if code and code.function:
            built = run_factory(folder / CODE / code.entry, code.function, code.arguments, may_be_black_box=True)
            network = built.for_classes(manifest.classes).network
            materialise(network, shape)
        elif code and code.is_onnx:
            network = OnnxNetwork(folder / CODE / code.entry, manifest.architecture_options)
        elif code:
            network = load_exported(folder / CODE / code.entry)
        else:
            network = build_network(manifest.architecture, manifest.architecture_options, manifest.outputs, shape)
        if manifest.new_head:
            replace_head(network, manifest.outputs, shape)
    load_strictly(network, load_tensors(folder / WEIGHTS)[0], folder / WEIGHTS)
    model = Classifier(network, manifest.preprocessing, manifest).eval()
    model.folder, model.loaded_sha256 = folder, module_digest(model)
    return model, manifest


def open_torch_model(path: str | Path, trust_code: bool, purpose: str) -> tuple[Classifier, Manifest]:
    """`open_model`, for work that needs the network's own weights. `purpose` is a verb, such as "train"."""
    model, manifest = open_model(path, trust_code)
    if isinstance(model.network, OnnxNetwork | BlackBox):
        kind = "an ONNX file" if isinstance(model.network, OnnxNetwork) else "a black box"
        raise MuonbenchError(
            f"cannot {purpose} {manifest.name}: it is {kind}, which can only be measured. Give the PyTorch model that"
            " it was made from"
        )
    return model, manifest
