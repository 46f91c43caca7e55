"""How images go into an ONNX graph, and which of its outputs holds the scores of the classes."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from torch import Tensor

from muonbench.errors import MuonbenchError, some, unknown
from muonbench.models.onnx.files import OnnxFile, onnx_library
from muonbench.options import Options

_USUAL_CHANNELS = (1, 3, 4)
_WRAP_IT = "Run it in a function of your own, as a muonbench.BlackBox"

Sides = list[int | None]
"""None is a side that may vary."""


class OnnxOptions(Options):
    """The --arch-opt of an ONNX file, for what its graph leaves open."""

    layout: Literal["nchw", "nhwc"] | None = None
    output: str | int | None = None


@dataclass(frozen=True)
class Ports:
    input: str
    dtype: np.dtype
    sides: Sides
    """The shape of the input, after the batch."""
    batch: int | None
    """The one size that the graph takes, if it has one."""
    channels_last: bool
    output: str

    @property
    def takes_integers(self) -> bool:
        return self.dtype.kind in "iu"

    @property
    def image_sides(self) -> Sides:
        """The channels, the height and the width."""
        if len(self.sides) == 3:
            return [self.sides[2], *self.sides[:2]] if self.channels_last else self.sides
        return [1, *self.sides] if len(self.sides) == 2 else [None, None, None]

    def arranged(self, images: Tensor) -> Tensor:
        """A batch with its channels first, as the graph takes it."""
        images = images.permute(0, 2, 3, 1) if self.channels_last else images
        if len(self.sides) == 3:
            return images
        return images.flatten(1) if len(self.sides) == 1 else images.squeeze(1)


def _sides(value: Any) -> Sides:
    return [side.dim_value if side.dim_value > 0 else None for side in value.type.tensor_type.shape.dim]


def _has_channels_last(file: OnnxFile, sides: Sides, layout: str | None) -> bool:
    if len(sides) == 2:
        return False
    if layout or len(sides) == 1:
        return layout == "nhwc"
    first = sides[0] in _USUAL_CHANNELS
    last = sides[2] in _USUAL_CHANNELS
    if first == last:
        shown = "×".join(str(side or "?") for side in sides)
        raise MuonbenchError(
            f"{file.path} takes images of {shown}, which does not show where the channels are: import it with"
            " --arch-opt layout=nchw or --arch-opt layout=nhwc"
        )
    return last


def _could_be_scores(value: Any) -> bool:
    onnx = onnx_library("onnx")
    kinds = ("FLOAT", "FLOAT16", "DOUBLE", "UINT8", "INT8")
    has_kind = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type) in kinds
    return has_kind and all(side in (1, None) for side in _sides(value)[2:])


def _output(file: OnnxFile, chosen: str | int | None) -> str:
    outputs = file.model.graph.output
    if chosen is not None:
        if str(chosen) not in (names := [each.name for each in outputs]):
            raise unknown(f"output of {file.path}", str(chosen), names)
        return str(chosen)
    names = [each.name for each in outputs if _could_be_scores(each)]
    if not names:
        raise MuonbenchError(f"{file.path} has no output with a score for each class. {_WRAP_IT}")
    if len(names) > 1:
        raise MuonbenchError(
            f"{file.path} has several outputs that could be the scores of the classes ({some(names)}): import it with"
            " --arch-opt output=NAME"
        )
    return names[0]


def read_ports(file: OnnxFile, options: OnnxOptions) -> Ports:
    graph = file.model.graph
    weights = {tensor.name for tensor in graph.initializer}
    inputs = [each for each in graph.input if each.name not in weights]
    if len(inputs) != 1:
        names = some([each.name for each in inputs])
        raise MuonbenchError(f"{file.path} takes {len(inputs)} inputs ({names}), and not just images. {_WRAP_IT}")
    (images,) = inputs
    batch, *sides = _sides(images) or [None] * 4
    kind = images.type.tensor_type.elem_type
    dtype = np.dtype(onnx_library("onnx").helper.tensor_dtype_to_np_dtype(kind) if kind else object)
    if dtype.kind not in "fiu" or not 1 <= len(sides) <= 3:
        raise MuonbenchError(f"the input {images.name} of {file.path} is not a batch of images. {_WRAP_IT}")
    channels_last = _has_channels_last(file, sides, options.layout)
    return Ports(images.name, dtype, sides, batch, channels_last, _output(file, options.output))
