"""ONNX files as other tools make them, for the benchmark of shipped models and for the tests."""

import logging
from pathlib import Path

import onnx
from onnxruntime import quantization
from torch import Tensor

INT8_FORMS = ("qdq", "qoperator", "dynamic")


class _Calibration(quantization.CalibrationDataReader):
    def __init__(self, name: str, inputs: Tensor) -> None:
        self.batches = ({name: each.numpy()} for each in inputs.split(1))

    def get_next(self) -> dict | None:
        return next(self.batches, None)


def quantised(source: Path, form: str, inputs: Tensor, per_channel: bool = True) -> Path:
    """The int8 version of a float file, by onnxruntime's own tool, which calibrates it on `inputs`."""
    out = source.with_suffix(f".{form}.onnx")
    model = onnx.load(source)
    del model.graph.value_info[:]  # The tool infers the shapes again, and stops at any that it would write otherwise.
    logging.disable(logging.WARNING)
    try:
        if form == "dynamic":
            quantization.quantize_dynamic(model, out, weight_type=quantization.QuantType.QUInt8)
        else:
            quantization.quantize_static(
                model,
                out,
                _Calibration(model.graph.input[0].name, inputs),
                quantization.QuantFormat.QDQ if form == "qdq" else quantization.QuantFormat.QOperator,
                per_channel=per_channel,
                reduce_range=True,  # Without it, sums overflow on an x86 processor that lacks VNNI.
                activation_type=quantization.QuantType.QInt8 if form == "qdq" else quantization.QuantType.QUInt8,
            )
    finally:
        logging.disable(logging.NOTSET)
    return out
