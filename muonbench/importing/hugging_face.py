"""A published Hugging Face classifier, and its image processor as our preprocessing."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from torch import Tensor, nn

from muonbench.architectures.hugging_face import storable, transformers
from muonbench.errors import MuonbenchError, brief, unknown
from muonbench.formats.documents import validate
from muonbench.formats.manifest import Preprocessing

_INTERPOLATIONS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
"""By Pillow's numbers."""


class Published(NamedTuple):
    network: nn.Module
    config: str
    class_names: list[str] | None
    processor: Any
    """None if the model has none."""
    missing: list[str]
    """The weights that it was published without, as a bare backbone lacks those of a head."""

    def weights(self) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in self.network.state_dict().items() if name not in self.missing}

    def pixel_values(self, image: Image.Image) -> Tensor:
        return self.processor(image, return_tensors="pt")["pixel_values"][0]


def _has_processor(name: str) -> bool:
    find = transformers().utils.cached_file
    files = ("preprocessor_config.json", "processor_config.json")
    return any(find(name, file, _raise_exceptions_for_missing_entries=False) for file in files)


def _load_network(name: str, options: Mapping[str, Any]) -> tuple[Any, list[str]]:
    """With `options` in place of those of its configuration. Returns the names of the weights that it lacks, too."""
    library = transformers()
    try:
        config = library.AutoConfig.from_pretrained(name, trust_remote_code=False)
        known = storable(config.to_dict())
        for option in options:
            if option not in known:
                raise unknown(f"option of {name}", option, known)
        config.update(dict(options))
        network, report = library.AutoModelForImageClassification.from_pretrained(
            name, config=config, trust_remote_code=False, output_loading_info=True
        )
    except MuonbenchError:
        raise
    except Exception as error:  # The hub's client has errors of its own.
        raise MuonbenchError(
            f"cannot open the image classifier {name} ({brief(error)}). Check its name, or download it and give its"
            " folder. A model with code of its own needs a FILE.py:FUNCTION"
        ) from error
    return network, sorted(report["missing_keys"])


def load_published(name: str, options: Mapping[str, Any], needs_processor: bool = True) -> Published:
    """From the hub or its cache, or from the local folder `name`."""
    library = transformers()
    network, missing = _load_network(name, options)
    try:
        processor = library.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # Reading someone's configuration may raise anything.
        if needs_processor and _has_processor(name):
            raise MuonbenchError(
                f"{name} has an image processor that transformers can't read ({brief(error)}). Mend its"
                " preprocessor_config.json, or give --image-size, --mean and --std"
            ) from error
        processor = None
    names = [str(network.config.id2label[label]) for label in range(network.config.num_labels)]
    unnamed = len(names) < 2 or names == [f"LABEL_{label}" for label in range(len(names))]
    config = json.dumps(storable(network.config.to_dict()), sort_keys=True)
    return Published(network, config, None if unnamed else names, processor, missing)


def own_preprocessing(published: Published) -> Preprocessing | None:
    if published.processor is None:
        return None
    steps = published.processor.to_dict()
    channels = getattr(published.network.config, "num_channels", 3)

    def sides(size: dict[str, int] | None) -> list[int]:
        return [(size or {}).get(key) or (size or {}).get("shortest_edge") or 0 for key in ("height", "width")]

    resized = sides(steps.get("size"))
    shorter = "shortest_edge" in (steps.get("size") or {})
    cropped = sides(steps.get("crop_size")) if steps.get("do_center_crop") else resized
    fraction = cropped[0] / max(resized[0], 1)
    if steps.get("crop_pct") and shorter:  # ConvNeXt's processor, which from 384 pixels squashes instead.
        fraction, shorter = (steps["crop_pct"], True) if resized[0] < 384 else (1.0, False)
    # The processor multiplies bytes by `rescale_factor`, and our pixels are bytes divided by 255.
    scale = round(255 * steps.get("rescale_factor", 1 / 255), 9) if steps.get("do_rescale", True) else 255
    mean, std = (steps.get("image_mean") or 0, steps.get("image_std") or 1) if steps.get("do_normalize") else (0, 1)
    settings = {
        "shape": (channels, *cropped),
        "mean": (np.atleast_1d(mean) / scale).tolist(),
        "std": (np.atleast_1d(std) / scale).tolist(),
        "crop_fraction": fraction,
        "interpolation": _INTERPOLATIONS[int(steps.get("resample", 2))],
        "crop_rounds_down": True,
        "resize": "none" if not steps.get("do_resize", True) else "shorter-side" if shorter else "squash",
    }
    return validate(Preprocessing, settings, "the model's image processor")
