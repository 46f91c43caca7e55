"""Reading an ONNX file, with any weights that it keeps in other files of its folder."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from muonbench.errors import MuonbenchError, brief, from_extra

MOST_BYTES = 2**31 - 2**20
"""The most bytes of a graph with its weights. It is about the most that protobuf holds in one message."""


class OnnxFile(NamedTuple):
    path: Path
    model: Any
    """A `ModelProto` that has all its weights inside."""
    contents: dict[str, bytes]
    """The contents of the file and of those that it names, by their paths from its folder."""


def onnx_library(name: str) -> Any:
    return from_extra(name, "onnx", "An ONNX file needs")


def is_onnx(path: str | Path) -> bool:
    return Path(path).suffix.lower() == ".onnx"


def tensors_in(message: Any) -> Iterator[Any]:
    """Every `TensorProto`, also those of constant nodes, inner graphs and functions."""
    for field, value in message.ListFields():
        if field.message_type:
            for part in [value] if hasattr(value, "ListFields") else value:
                yield from [part] if field.message_type.name == "TensorProto" else tensors_in(part)


def _too_large(path: Path) -> MuonbenchError:
    return MuonbenchError(
        f"{path} has over 2 GB of weights, which is the limit for an ONNX source. Attack the model that it was made"
        " from, or run it in a muonbench.BlackBox"
    )


def _read_within_limit(file: Path, path: Path, contents: dict[str, bytes]) -> bytes:
    if file.stat().st_size + sum(map(len, contents.values())) > MOST_BYTES:
        raise _too_large(path)
    return file.read_bytes()


def _weights_file(path: Path, location: str) -> Path:
    """A file may name any path, so none outside its own folder is opened, not through a link either."""
    folder = path.parent.resolve()
    is_plain = location.isprintable() and not (Path(location).is_absolute() or ".." in Path(location).parts)
    if not (is_plain and (folder / location).resolve().is_relative_to(folder)):
        raise MuonbenchError(
            f"{path} takes weights from {location!r}, which lies outside its folder or is a link that leads out of it."
            " Keep the weights in a plain file beside it"
        )
    if not (folder / location).is_file():
        raise MuonbenchError(f"{path} keeps weights in {location!r}, which is missing from its folder")
    return folder / location


def _take_in(tensor: Any, path: Path, contents: dict[str, bytes]) -> None:
    """Moves the values of `tensor` into the graph. `contents` gets each file that is read for the first time."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    location = place.get("location", "")
    name = Path(location).as_posix()
    if name not in contents:
        contents[name] = _read_within_limit(_weights_file(path, location), path, contents)
    content = contents[name]
    numbers = [place.get("offset", "0"), place.get("length", "0")]
    if not all(number.isdecimal() for number in numbers) or sum(map(int, numbers)) > len(content):
        raise MuonbenchError(f"{path} is damaged, or {location!r} is cut short: it lacks {tensor.name}")
    offset, length = map(int, numbers)
    tensor.raw_data = content[offset : offset + length] if length else content[offset:]
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def read_onnx(path: Path) -> OnnxFile:
    onnx = onnx_library("onnx")
    if not path.is_file():
        raise MuonbenchError(f"there is no file at {path}")
    contents = {path.name: _read_within_limit(path, path, {})}
    try:
        model = onnx.load_model_from_string(contents[path.name])
    except Exception as error:  # protobuf has its own kinds.
        raise MuonbenchError(f"{path} is damaged, or is not an ONNX file ({brief(error)}). Export it again") from error
    if not model.graph.node:
        raise MuonbenchError(f"{path} is damaged, or is not an ONNX file: it has no graph. Export it again")
    size = len(contents[path.name])
    for tensor in tensors_in(model):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            _take_in(tensor, path, contents)
            size += len(tensor.raw_data)
        if size > MOST_BYTES:
            raise _too_large(path)
    return OnnxFile(path, model, contents)
