"""Architectures that timm and torchvision define. Each import is late, as timm takes seconds to load."""

import inspect
from collections.abc import Iterable
from typing import Any

from torch import nn

from muonbench.errors import MuonbenchError, unknown
from muonbench.plugins import register_architecture

Shape = tuple[int, int, int]


def check_timm_name(name: str) -> None:
    import timm

    # The pattern admits no `hf-hub:` or `local-dir:`, so a manifest can't send timm to fetch a configuration.
    if not timm.is_model(name):
        raise unknown("timm model", name, timm.list_models())


def refuse_options_that_load(library: str, options: Iterable[str]) -> None:
    """A manifest must not be able to make a library fetch or open a file."""
    for option in options:
        if option.startswith(("pretrained", "checkpoint", "cache", "weights")):
            raise MuonbenchError(
                f"{library}'s {option} is not an architecture option: use `muonbench import` and --init"
            )


@register_architecture("timm:NAME", pattern=r"timm:(?P<name>[\w.]+)")
def timm_model(classes: int, shape: Shape, name: str, **options: Any) -> nn.Module:
    """Any timm model; options go to its constructor."""
    import timm

    check_timm_name(name)
    refuse_options_that_load("timm", options)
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


@register_architecture("small-vit")
def small_vit(classes: int, shape: Shape, width: int = 96, depth: int = 4, patch_size: int = 4) -> nn.Module:
    """A transformer for a CPU: four blocks with three heads on patches of 4×4, and 0.3 million parameters."""
    sizes = {"embed_dim": width, "depth": depth, "patch_size": patch_size, "mlp_ratio": 2.0}
    return timm_model(classes, shape, "vit_tiny_patch16_224", global_pool="avg", class_token=False, **sizes)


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


def torchvision_takes(name: str, option: str) -> bool:
    """Its builders take any keyword, and mention those that they set for the published weights alone."""
    import torchvision.models

    torchvision_weights(name)
    return f'"{option}"' in inspect.getsource(torchvision.models.get_model_builder(name))


@register_architecture("torchvision:NAME", pattern=r"torchvision:(?P<name>\w+)")
def torchvision_model(classes: int, shape: Shape, name: str, **options: Any) -> nn.Module:
    """Any torchvision classifier; options go to its constructor."""
    import torchvision.models

    refuse_options_that_load("torchvision", options)
    # The builders of GoogLeNet and Inception switch this on for their published weights alone.
    usual: dict[str, Any] = {"transform_input": True} if torchvision_takes(name, "transform_input") else {}
    if name.lower().startswith("vit_"):
        usual["image_size"] = shape[1]
    return torchvision.models.get_model(name, num_classes=classes, **usual | options)
