"""RobustBench's model zoo. This is the only file that imports robustbench."""

import sys
import tempfile
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from muonbench.errors import MuonbenchError, brief, from_extra, unknown
from muonbench.formats.manifest import Preprocessing
from muonbench.formats.threat import norm_name
from muonbench.models.weights import bare, read_checkpoint
from muonbench.plugins import register_architecture

_CONSTANTS = ("mu", "sigma", "mean", "std")
_CLASSES = {"cifar10": 10, "cifar100": 100, "imagenet": 1000}
_PREPROCESSING: dict[str | None, dict[str, Any]] = {
    None: {"shape": (3, 32, 32)},
    "Res256Crop224": {"shape": (3, 224, 224), "crop_fraction": 0.875},
    "BicubicRes256Crop224": {"shape": (3, 224, 224), "crop_fraction": 0.875, "interpolation": "bicubic"},
    "Res224": {"shape": (3, 224, 224), "resize": "squash"},
    "Crop288": {"shape": (3, 288, 288), "resize": "none"},
}


def _robustbench(module: str) -> Any:
    # robustbench 1.1.1 installs pyautoattack, but imports it under its old name.
    for suffix in ("", ".state"):
        sys.modules.setdefault(f"autoattack{suffix}", import_module(f"pyautoattack{suffix}"))
    return from_extra(f"robustbench.{module}", "zoo", "RobustBench models need")


class Entry:
    """One model of the zoo."""

    def __init__(self, name: str, dataset: str, threat: str) -> None:
        zoo = {key.value: threats for key, threats in _robustbench("model_zoo").model_dicts.items()}
        if dataset not in zoo:
            raise unknown("RobustBench data set", dataset, zoo)
        threats = {norm_name(key.value): (key.value, models) for key, models in zoo[dataset].items()}
        if norm_name(threat) not in threats:
            raise unknown(f"RobustBench threat model for {dataset}", threat, threats)
        folder, models = threats[norm_name(threat)]
        names = {known.lower(): known for known in models}
        if name.lower() not in names:
            raise unknown(f"RobustBench model for {dataset} {folder}", name, names)
        self.name = names[name.lower()]
        self.facts = models[self.name]
        self.checkpoint = Path(dataset, folder, f"{self.name}.pt")
        if not isinstance(self.facts["gdrive_id"], str | None):
            raise MuonbenchError(f"{name} is an ensemble of several checkpoints; import it through a file.py:function")
        if not (self.facts["gdrive_id"] or self._timm_name() or self.name == "Standard_R50"):
            raise MuonbenchError(f"robustbench has no weights for {name}; import it through a file.py:function")

    @property
    def preprocessing(self) -> Preprocessing:
        """Normalisation is inside RobustBench's models."""
        if self.checkpoint.parts[0] == "imagenet" and (name := self._timm_name()):
            import timm

            own = timm.get_pretrained_cfg(name)
            return Preprocessing(shape=own.input_size, crop_fraction=own.crop_pct, interpolation=own.interpolation)
        default = "Res256Crop224" if self.checkpoint.parts[0] == "imagenet" else None
        return Preprocessing(**_PREPROCESSING[self.facts.get("preprocessing", default)])

    @property
    def weights_key(self) -> str | None:
        """These checkpoints hold `best` and `last`, and RobustBench scores the last."""
        return "last" if self.name.startswith(("Andriushchenko2020Understanding", "Kireev2021Effectiveness")) else None

    def _timm_name(self) -> str | None:
        """The entries without a Google Drive id are mostly registered with timm, under this name."""
        import timm

        dataset, threat, _ = self.checkpoint.parts
        name = f"{self.name}_{dataset}_{threat}".lower().replace("-", "_")
        return name if timm.is_model(name) else None

    def build(self) -> nn.Module:
        """With random weights. The zoo's own builders of timm and torchvision entries would download theirs."""
        if name := self._timm_name():
            import timm

            return timm.create_model(name, num_classes=_CLASSES[self.checkpoint.parts[0]])
        if self.name == "Standard_R50":
            from torchvision.models import resnet50

            zoo = _robustbench("model_zoo.imagenet")
            return zoo.normalize_model(resnet50(), zoo.mu, zoo.sigma)
        return self.facts["model"]()

    def convert(self, network: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """timm has moved the layers of its Swin transformers since these were trained."""
        if self.checkpoint.parts[0] != "imagenet" or "Swin" not in self.name or "MIMIR" in self.name:
            return weights
        from timm.models.swin_transformer import checkpoint_filter_fn

        try:
            return checkpoint_filter_fn({bare(name): tensor for name, tensor in weights.items()}, network.model)
        except (AttributeError, KeyError):  # These are not its weights, and will be refused as such.
            return weights

    def _download(self, path: Path) -> None:
        if self.facts["gdrive_id"]:
            return _robustbench("utils").download_gdrive_new(self.facts["gdrive_id"], path)
        import timm
        from torchvision.models import ResNet50_Weights

        name = self._timm_name()
        url = timm.get_pretrained_cfg(name).url if name else ResNet50_Weights.IMAGENET1K_V1.url
        torch.hub.download_url_to_file(url, str(path))

    def fetch(self, model_dir: Path) -> Path:
        path = model_dir / self.checkpoint
        if not path.is_file():
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                with (
                    tempfile.TemporaryDirectory(prefix=".download-", dir=path.parent) as scratch,
                    redirect_stdout(sys.stderr),
                ):
                    self._download(Path(scratch, path.name))
                    read_checkpoint(Path(scratch, path.name))
                    Path(scratch, path.name).rename(path)
            except Exception as error:  # Its downloader has errors of its own.
                raise MuonbenchError(
                    f"cannot download {path.stem} ({brief(error)}). Put it at {path} by hand"
                ) from error
        return path


def normalisation_constants(network: nn.Module) -> dict[str, Tensor]:
    """The zoo's code sets these buffers, and many of its checkpoints leave them out."""
    stored = network.state_dict()
    return {k: v for k, v in network.named_buffers() if k in stored and k.rpartition(".")[2] in _CONSTANTS}


@register_architecture("robustbench:NAME", pattern=r"robustbench:(?P<name>[\w.+-]+)")
def robustbench_model(
    classes: int, shape: tuple[int, int, int], name: str, dataset: str = "cifar10", threat: str = "linf"
) -> nn.Module:
    """An architecture of RobustBench's zoo; needs the extra `zoo`."""
    return Entry(name, dataset, threat).build()
