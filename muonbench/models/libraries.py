"""Architectures that timm and torchvision define. Each import is late, as timm takes seconds to load."""

import inspect
from typing import Any

from torch import nn

from muonbench.errors import MuonbenchError, brief, unknown
from muonbench.plugins import register_architecture
from muonbench.specs.manifest import Preprocessing

Shape = tuple[int, int, int]


def _check_timm_name(name: str) -> None:
    import timm

    # The pattern admits no `hf-hub:` or `local-dir:`, so a manifest can't send timm to fetch a configuration.
    if not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())


@register_architecture("timm:NAME", pattern=r"timm:(?P<name>[\w.]+)")
def timm_model(classes: int, shape: Shape, name: str, **options: Any) -> nn.Module:
    """Any timm model; options go to its constructor."""
    import timm

    _check_timm_name(name)
    for option in options:
        if option.startswith(("pretrained", "checkpoint", "cache")):
            raise MuonbenchError(f"timm's {option} is not an architecture option: use `muonbench import` and --init")
    size = {"img_size": shape[1:]} if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False) else {}
    return timm.create_model(name, num_classes=classes, in_chans=shape[0], **(size | options))


@register_architecture("vit-b")
def vit_b(classes: int, shape: Shape, patch_size: int = 16) -> nn.Module:
    """ViT-Base."""
    return timm_model(classes, shape, "vit_base_patch16_224", patch_size=patch_size)


@register_architecture("vit-l")
def vit_l(classes: int, shape: Shape, patch_size: int = 16) -> nn.Module:
    """ViT-Large."""
    return timm_model(classes, shape, "vit_large_patch16_224", patch_size=patch_size)


@register_architecture("resnet50")
def resnet50(classes: int, shape: Shape) -> nn.Module:
    """The ImageNet ResNet-50, with torchvision's parameter names."""
    return timm_model(classes, shape, "resnet50")


def torchvision_weights(name: str) -> Any:
    import torchvision.models

    names = torchvision.models.list_models(torchvision.models)
    if name.lower() not in names:
        raise unknown("torchvision model", name, names)
    return torchvision.models.get_model_weights(name).DEFAULT


@register_architecture("torchvision:NAME", pattern=r"torchvision:(?P<name>\w+)")
def torchvision_model(classes: int, shape: Shape, name: str) -> nn.Module:
    """Any torchvision classifier."""
    import torchvision.models

    torchvision_weights(name)
    builder = torchvision.models.get_model_builder(name)
    # The builders of GoogLeNet and Inception switch this on for their published weights alone.
    published = {"transform_input": True} if "transform_input" in inspect.getsource(builder) else {}
    return builder(num_classes=classes, **published)


def pretrained(architecture: str) -> nn.Module:
    """The network with the weights that its library publishes, from the library's cache or its hub."""
    library, _, name = architecture.partition(":")
    try:
        if library == "timm":
            import timm

            return timm.create_model(name, pretrained=True)
        import torchvision.models

        return torchvision.models.get_model(name, weights=torchvision_weights(name))
    except Exception as error:  # Each hub client has errors of its own.
        raise MuonbenchError(
            f"cannot get the weights of {architecture} ({brief(error)}). Download them by hand and pass --weights"
        ) from error


def own_preprocessing(architecture: str) -> Preprocessing | None:
    """The preprocessing that a library publishes for this architecture."""
    library, _, name = architecture.partition(":")
    if library == "timm":
        import timm

        _check_timm_name(name)
        try:
            config = timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise MuonbenchError(f"timm: {error}") from error
        return config and Preprocessing(
            shape=config.input_size,
            mean=config.mean,
            std=config.std,
            crop_fraction=config.crop_pct,
            interpolation=config.interpolation,
            resize="squash" if config.crop_mode == "squash" else "shorter-side",
        )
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
