"""The weights and the preprocessing that timm and torchvision publish."""

from torch import nn

from muonbench.architectures.libraries import check_timm_name, torchvision_weights
from muonbench.errors import MuonbenchError, brief
from muonbench.formats.manifest import Preprocessing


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

        check_timm_name(name)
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
