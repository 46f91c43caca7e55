"""How an imported model's images are prepared, and where each part of that came from.

A flag counts before the checkpoint, that before the data's own shape, that before the model's library, and that before
what is usual for the data set.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from muonbench.data.catalog import conventions
from muonbench.errors import MuonbenchError
from muonbench.formats.documents import validate
from muonbench.formats.manifest import MAX_SIDE, Preprocessing
from muonbench.formats.sizes import height_and_width
from muonbench.importing.options import ImportOptions
from muonbench.importing.source import Source
from muonbench.importing.stored_settings import StoredSettings

_TITLES = {
    "Size": ("size", "channels", "network_size"),
    "Crop": ("crop_fraction", "resize", "interpolation"),
    "Mean": ("mean",),
    "Std": ("std",),
    "Channel order": ("bgr",),
}
_DEFAULTS = {
    "Crop": "none, as nothing gives one (--resize, --crop-fraction)",
    "Mean": "0, as nothing gives one (--mean)",
    "Std": "1, as nothing gives one (--std)",
}


class DataShape(NamedTuple):
    shape: tuple[int, ...]
    is_fixed: bool
    """Only image files can be read at another size."""


@dataclass
class Preparation:
    options: ImportOptions
    stored: StoredSettings
    values: dict[str, Any] = field(default_factory=lambda: {"channels": 3})
    """The fields of `Preprocessing`, but with `channels` and `size` for its shape."""
    origins: dict[str, str] = field(default_factory=dict)

    def _set(self, values: Mapping[str, Any], origin: str) -> None:
        values = dict(values)
        if "shape" in values:
            self.values["channels"], *values["size"] = values.pop("shape")
        self.values |= values
        self.origins |= dict.fromkeys(values, origin)

    def _set_flag(self, name: str, value: Any, flag: str | None = None) -> None:
        self._set({name: value}, flag or f"--{name.replace('_', '-')}")

    def take_usual(self, source: Source, dataset: str | None, data: DataShape | None) -> None:
        usual = conventions(dataset).preprocessing
        if source.preprocessing:
            self._set(source.preprocessing.model_dump(exclude_defaults=True), source.origin)
            self.origins |= dict.fromkeys(("crop_fraction", "mean", "std"), source.origin)
        elif usual:
            without = set() if source.normalised_like_the_data else {"mean", "std"}
            self._set(usual.model_dump(exclude_defaults=True, exclude=without), f"what is usual for {dataset}")
        if source.takes_bytes:
            self._set({"mean": [0.0], "std": [1 / 255]}, "the type of the model's input, uint8")
        if source.shape:
            self._set({"shape": source.shape}, source.origin)
        elif data and (data.is_fixed or not source.preprocessing):  # A library's model has files resized for it.
            self._set({"shape": data.shape}, "the data's images")

    def take_size(self, data: DataShape | None) -> None:
        is_fixed = bool(data and data.is_fixed)
        if self.options.image_size:
            self._set_flag("size", list(height_and_width(self.options.image_size)), "--image-size")
        elif not self.options.network_size and (found := self.stored.shape()):
            (channels, size), key = found
            if data and not is_fixed and list(data.shape[1:]) == size != self.values["size"]:
                # The library's crop is for its own size, and these files were made for this one.
                self._set({"crop_fraction": 1.0}, "the data's images, which have that size already")
            if not is_fixed:
                self._set({"size": size} | ({"channels": channels} if channels else {}), f"the checkpoint's {key}")
            elif size != self.values["size"]:
                self._set({"network_size": size}, f"the checkpoint's {key} inside the model")
            else:
                self._set({"size": size}, f"the checkpoint's {key}")
        if self.options.network_size:
            self._set_flag("network_size", height_and_width(self.options.network_size))
        if self.options.channels:
            self._set_flag("channels", self.options.channels)
        elif not is_fixed and (stored_channels := self.stored.channels()):
            self._set({"channels": stored_channels[0]}, f"the checkpoint's {stored_channels[1]}")

    def take_crop(self) -> None:
        options = self.options
        side = min(self.values["size"])
        if isinstance(options.resize, int):
            if options.crop_fraction or options.resize < 1:
                raise MuonbenchError("give --resize a side of at least 1 pixel, or give --crop-fraction, but not both")
            self._set({"resize": "shorter-side", "crop_fraction": side / options.resize}, "--resize")
        elif options.crop_fraction:
            self._set_flag("crop_fraction", options.crop_fraction)
        elif fraction := self.stored.crop_fraction(side):
            self._set({"crop_fraction": fraction[0]}, f"the checkpoint's {fraction[1]}")
        if isinstance(options.resize, str):
            self._set_flag("resize", options.resize)
        if options.interpolation:
            self._set_flag("interpolation", options.interpolation)
        elif interpolation := self.stored.interpolation():
            self._set({"interpolation": interpolation[0]}, f"the checkpoint's {interpolation[1]}")
        if (options.resize or options.crop_fraction) and side / self.values.get("crop_fraction", 1) > MAX_SIDE + 0.5:
            raise MuonbenchError(f"images would be resized past the limit of {MAX_SIDE:,} pixels a side")

    def take_normalisation_flags(self) -> None:
        options = self.options
        if max(options.mean, default=0) > 1 and max(options.std, default=1) > 1:
            raise MuonbenchError("--mean and --std apply to pixels in [0,1]: divide them by 255")
        for name in ("mean", "std"):
            if getattr(options, name):
                self._set_flag(name, getattr(options, name))
        if options.bgr is not None:
            self._set_flag("bgr", options.bgr, "--bgr" if options.bgr else "--no-bgr")

    def take_stored_normalisation(self) -> None:
        """Call it once the checkpoint's other tensors can be told from the network's."""
        wanted = [name for name in ("mean", "std") if not getattr(self.options, name)]
        if wanted and (found := self.stored.normalisation(self.values["channels"])):
            self._set({name: found[0][name] for name in wanted}, f"the checkpoint's {found[1]}")

    @property
    def of_the_images(self) -> Preprocessing:
        """Without the normalisation, which the checkpoint may yet give."""
        return self._validated({"mean": [0.0], "std": [1.0]})

    @property
    def preprocessing(self) -> Preprocessing:
        for name in ("mean", "std"):
            count = len(self.values.get(name, [0]))
            if count not in (1, self.values["channels"]):
                raise MuonbenchError(
                    f"the {name} from {self.origins[name]} is for {count} channels, but the model takes"
                    f" {self.values['channels']}: give --mean and --std with one value, or one for each channel"
                )
        return self._validated({})

    def _validated(self, changes: dict[str, Any]) -> Preprocessing:
        shape = (self.values["channels"], *self.values["size"])
        return validate(Preprocessing, self.values | changes | {"shape": shape}, "preprocessing")

    def origins_by_title(self) -> dict[str, str]:
        found = {}
        for title, names in _TITLES.items():
            origins = dict.fromkeys(self.origins[name] for name in names if name in self.origins)
            if origins:
                found[title] = "from " + ", and ".join(origins)
            elif title in _DEFAULTS:
                found[title] = _DEFAULTS[title]
        return found
