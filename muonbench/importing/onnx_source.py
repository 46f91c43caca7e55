"""An ONNX file as a source. What its graph does not show must come from its description or from the user."""

from pathlib import Path

import numpy as np

from muonbench.errors import MuonbenchError
from muonbench.formats.manifest import MAX_SIDE
from muonbench.importing.descriptions import read_description
from muonbench.importing.options import ImportOptions
from muonbench.importing.source import Shape, Source
from muonbench.models.onnx.network import OnnxNetwork
from muonbench.models.user_code import OwnNetwork, listed_code

_UNSTATED_PIXELS = (
    "The ONNX file does not say what pixels it takes, so it gets them in [0,1]. If it was trained on others, import it"
    " with --mean and --std."
)


def _require_known_pixels(path: Path, network: OnnxNetwork, options: ImportOptions) -> None:
    dtype = network.ports.dtype
    if network.ports.takes_integers and dtype != np.uint8 and not (options.mean or options.std):
        raise MuonbenchError(
            f"{path} takes {dtype}, and does not say how pixels become that. Import it with --mean and --std: for"
            " pixels from 0 to 255 less 128, they are --mean 128/255 --std 1/255"
        )


def onnx_source(path: Path, options: ImportOptions) -> Source:
    if options.weights:
        raise MuonbenchError(f"{path} has its own weights, so it takes no --weights")
    network = OnnxNetwork(path, options.arch_opt)
    _require_known_pixels(path, network, options)
    contents = network.file.contents

    def build(classes: int | None, shape: Shape) -> OwnNetwork:
        if len(network.ports.sides) == 1 and shape[0] > 1 and "layout" not in options.arch_opt:
            raise MuonbenchError(
                f"{path} takes each image as one row, which does not show where the channels are: import it with"
                " --arch-opt layout=nchw or --arch-opt layout=nhwc"
            )
        return OwnNetwork(network, listed_code(path.name, "", {}, contents), contents)

    source = Source(f"onnx:{path.name}", build, dict(options.arch_opt), origin="the ONNX file")
    source.takes_bytes = network.ports.dtype == np.uint8
    channels, height, width = network.ports.image_sides
    if channels and height and width:
        if max(channels, height, width) > MAX_SIDE:
            raise MuonbenchError(f"{path} takes images past the limit of {MAX_SIDE:,} pixels a side")
        source.shape = (channels, height, width)
    inside = {entry.key: entry.value for entry in network.file.model.metadata_props}
    source.take_description(read_description(path, source.findings, inside), path)
    if not (source.preprocessing or source.takes_bytes or options.mean or options.std):
        source.unstated_pixels = True
        source.findings.note(_UNSTATED_PIXELS)
    return source
