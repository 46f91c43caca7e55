"""The weights and the preprocessing that timm and torchvision publish."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from muonbench.architectures.libraries import (
    check_timm_name,
    refuse_options_that_load,
    torchvision_takes,
    torchvision_weights,
)
from muonbench.errors import MuonbenchError, brief
from muonbench.formats.documents import validate
from muonbench.formats.manifest import Preprocessing
from muonbench.importing.pipeline import Pipeline


def pretrained(architecture: str, options: Mapping[str, Any]) -> nn.Module:
    """The network with the weights that its library publishes, from the library's cache or its hub."""
    library, _, name = architecture.partition(":")
    refuse_options_that_load(library, options)
    try:
        if library == "timm":
            import timm

            return timm.create_model(name, pretrained=True, **options)
        import torchvision.models

        return torchvision.models.get_model(name, weights=torchvision_weights(name), **options)
    except TypeError as error:
        raise MuonbenchError(f"cannot build {architecture} ({brief(error)}). Check its --arch-opt") from error
    except Exception as error:  # Each hub client has errors of its own.
        raise MuonbenchError(
            f"cannot get the weights of {architecture} ({brief(error)}). Download them by hand and pass --weights"
        ) from error


def _timm_config(name: str) -> dict[str, Any]:
    import timm

    check_timm_name(name)
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        raise MuonbenchError(f"timm: {error}") from error
    return config.to_dict() if config else {}


def _timm_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    from timm.data import resolve_data_config

    return resolve_data_config(pretrained_cfg=dict(config))


def timm_preprocessing(config: Mapping[str, Any]) -> Preprocessing:
    published = _timm_settings(config)
    settings = {name: published[name] for name in ("mean", "std", "interpolation")}
    settings |= {"shape": published["input_size"], "crop_fraction": published["crop_pct"]}
    resize = "squash" if published["crop_mode"] == "squash" else "shorter-side"
    return validate(Preprocessing, settings | {"resize": resize}, "the model's timm configuration")


def timm_pipeline(config: Mapping[str, Any]) -> Pipeline:
    from timm.data import create_transform

    return create_transform(**_timm_settings(config))


def library_origin(architecture: str) -> str:
    """The published weights whose preprocessing an architecture gets."""
    library, _, name = architecture.partition(":")
    if library == "timm":
        config = _timm_config(name)
        return f"timm's configuration of {name.partition('.')[0]}.{config.get('tag') or ''}".rstrip(".")
    return f"torchvision's {torchvision_weights(name)}" if library == "torchvision" else architecture


def chosen_options(architecture: str, weight_names: Collection[str] | None) -> dict[str, Any]:
    """The options that torchvision sets for its published weights alone. `weight_names` are those of a user's."""
    library, _, name = architecture.partition(":")
    if library != "torchvision" or not torchvision_takes(name, "transform_input"):
        return {}
    if weight_names is None:
        return {"transform_input": True, "aux_logits": name.lower() != "googlenet"}
    return {"transform_input": True, "aux_logits": any("aux" in each.lower() for each in weight_names)}


def published_classes(architecture: str) -> int:
    library, _, name = architecture.partition(":")
    return _timm_config(name).get("num_classes", 1000) if library == "timm" else 1000


def own_pipeline(architecture: str) -> Pipeline | None:
    library, _, name = architecture.partition(":")
    if library == "timm":
        return timm_pipeline(config) if (config := _timm_config(name)) else None
    return torchvision_weights(name).transforms() if library == "torchvision" else None


def own_preprocessing(architecture: str) -> Preprocessing | None:
    """The preprocessing that a library publishes for this architecture."""
    library, _, name = architecture.partition(":")
    if library == "timm":
        return timm_preprocessing(config) if (config := _timm_config(name)) else None
    if library == "torchvision":
        transform = torchvision_weights(name).transforms()
        side = transform.crop_size[0]
        return Preprocessing(
            shape=(3, side, side),
            mean=transform.mean,
            std=transform.std,
            crop_fraction=side / transform.resize_size[0],
            interpolation=transform.interpolation.value,
        )
    return None
