"""Image classifiers of Hugging Face's transformers."""

import json
from typing import Any

from torch import nn

from muonbench.errors import MuonbenchError, from_extra
from muonbench.plugins import register_architecture

_NOT_STORED = ("id2label", "label2id", "num_labels", "auto_map", "dtype", "torch_dtype", "attn_implementation")


def transformers() -> Any:
    return from_extra("transformers", "hf", "Hugging Face models need")


def storable(config: dict[str, Any]) -> dict[str, Any]:
    """Without the class names, and without any key that could make transformers fetch or run something."""
    if config.get("model_type") == "timm_wrapper":
        raise MuonbenchError("this is a timm model: import it as timm:NAME")
    own = {key: value for key, value in config.items() if not key.startswith("_") and key not in _NOT_STORED}
    return {key: storable(value) if isinstance(value, dict) else value for key, value in own.items()}


@register_architecture("hf:NAME", pattern=r"hf:(?P<name>.+)")
def hugging_face_model(classes: int, shape: tuple[int, int, int], name: str, config: str = "") -> nn.Module:
    """An image classifier of transformers, from `muonbench import hf:NAME`; needs the extra `hf`."""
    if not config:
        raise MuonbenchError(f"start from this model's own weights and configuration: give --init hf:{name}")
    library = transformers()
    settings = library.AutoConfig.for_model(**storable(json.loads(config)), num_labels=classes)
    return library.AutoModelForImageClassification.from_config(settings, trust_remote_code=False)
