"""What a checkpoint says about its images and its classes.

An entry is used if its key and its value leave no doubt. Any other that looks like such a setting is named.
"""

import re
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, get_args

from muonbench.data.class_names import in_output_order
from muonbench.errors import MuonbenchError
from muonbench.formats.manifest import MAX_SIDE, Interpolation
from muonbench.importing.entries import Entry
from muonbench.importing.layouts import WeightShapes
from muonbench.options import is_number

_OF_THE_TEST = r"(?:(?:val|valid|test|eval|data|dataset|model|default)_)*"
_SIZES = [
    re.compile(_OF_THE_TEST + pattern)
    for pattern in (
        r"(?:center_)?crop_size",
        r"input_(?:size|shape|res|resolution)",
        r"(?:img|image|im)_?(?:size|sz|shape|res|resolution)|resolution",
    )
]
"""Where two differ, the earlier one is nearer to what the network gets."""
_RESIZE = re.compile(_OF_THE_TEST + r"resize(?:_size)?")
_CHANNELS = re.compile(_OF_THE_TEST + r"in_chans|(?:in|input|img|image)_channels")
_CROP_FRACTION = re.compile(_OF_THE_TEST + r"crop_(?:pct|fraction)")
_INTERPOLATION = re.compile(_OF_THE_TEST + "interpolation")
_OF_PIXELS = r"(?:(?:img|image|pixel|input|channel|rgb|data|dataset|train|new|norm|normali[sz](?:e|ation))_)*"
_MEAN = re.compile(_OF_PIXELS + "means?")
_STD = re.compile(_OF_PIXELS + "stds?")
_CLASS_NAMES = re.compile(
    r"classes|(?:class|label|category)_?(?:names|list|map|mapping|indices|(?:to_|2_?)(?:idx|id|index))"
    r"|(?:idx|id|index)(?:_to_|_?2_?)(?:class|label|name)"
)
_PERHAPS_CLASS_NAMES = re.compile(r"labels|names|categories|vocab")
_NOT_OF_THE_IMAGES = re.compile(
    r"acc|accuracy|loss|metrics?|scores?|history|results?|noise|init|teacher|aug|augment\w*|features?|targets?|time"
)
"""What lies in a table with such a word in its key is never used."""

_FLAGS_BY_WORD = {
    "--mean and --std": r"means?|stds?|stdev|stddev|normali[sz]\w*|imagenet_default",
    "--bgr": r"bgr|rgb|colou?r_?(?:mode|space|order)|channel_order",
    "--image-size": r"(?:img|image|im|input|inp|in|pic|target)_?(?:size|sz|shape|res|dims?|height|width|side|h|w)"
    r"|resolution",
    "--resize and --crop-fraction": r"resize|crop|interpolation",
    "--class-names": r"class(?:es)?|labels?|categories|synsets?|targets?_names",
}
"""The flag that would apply an entry, by the words in its name."""
_VAGUE_WORDS = re.compile(r"size|sz|shape|res|height|side|px|pixels|mu|sigma|avg|var|rescale|transforms?|preprocess\w*")
_OTHER_QUANTITIES = re.compile(
    r"batch\w*|bs|patch|world|hidden|kernel|steps?|embed\w*|vocab|buffer|queue|window|pool|groups?|filters?|samples|"
    r"heads?|mlp|features?|latent|out|output|num|nb|n|layers?|blocks?|intermediate|epochs?|seed|iter\w*|workers|freq|"
    r"interval|every|running|weight|bias|gamma|beta|smoothing|channels|width|depth|dim|lr|loss|acc|noise|init|grad"
)
_USUAL_SIDES = {28, 227, 260, 299, 300, 331, 380, 518, *range(32, 641, 16)}
_SETTING_IN_TEXT = re.compile(r"(?i)(mean|std|(img|image|input|crop)_?size)\W{0,2}\s*[:=(]")
_CONSTRUCTOR_OPTIONS = {"global_pool", "act_layer", "activation", "norm_layer", "bn_eps", "transform_input"}


class Unused(NamedTuple):
    entry: Entry
    flag: str
    """Empty if only its value, or a vague word, makes it look like a setting."""


def _numbers(value: Any) -> list[float]:
    """Empty unless `value` is a number or a list of numbers."""
    values = value if isinstance(value, list) else [value]
    return values if all(map(is_number, values)) else []


def _as_shape(value: Any) -> tuple[int | None, list[int]] | None:
    """The channels, if `value` has them, and the height and width."""
    sides: list[Any] = _numbers(value)
    sides = sides[1:] if len(sides) == 4 else sides
    if not sides or not all(type(side) is int and 1 <= side <= MAX_SIDE for side in sides):
        return None
    if len(sides) <= 2:
        return None, [sides[0], sides[-1]]
    if len(sides) == 3 and sides[0] <= 4:
        return sides[0], sides[1:]
    return (sides[2], sides[:2]) if len(sides) == 3 and sides[2] <= 4 else None


def _as_names(value: Any) -> list[str] | None:
    with suppress(MuonbenchError):
        names = in_output_order(value)
        if len(names) > 1 and len(set(names)) > len(names) / 2:
            return names
    return None


def _has_value_of_a_setting(value: Any) -> bool:
    """Whether it is a usual size of image, a number for each of three channels, or two lists of those."""
    numbers = _numbers(value)
    if numbers and all(type(number) is int for number in numbers):
        return len(numbers) <= 3 and max(numbers) > 3 and set(numbers) - {1, 3} <= _USUAL_SIDES
    lists = [_numbers(each) for each in value] if isinstance(value, list) and not numbers else [numbers]
    return all(len(each) == 3 and all(0 < number <= 255 for number in each) for each in lists)


def _flag_for(entry: Entry, options: Mapping[str, Any]) -> str | None:
    """The flag that would apply `entry`. It is empty for a faint likeness to a setting, and None for no likeness."""
    name = entry.name
    words = set(name.split("_"))
    text = entry.value if isinstance(entry.value, str) else ""
    if entry.option in options or entry.option in _CONSTRUCTOR_OPTIONS or {"model", "kwargs"} <= entry.context:
        return None if options.get(entry.option) == entry.value else "--arch-opt"
    if _SETTING_IN_TEXT.search(text):
        return "--image-size, --mean and --std"
    flags = (flag for flag, pattern in _FLAGS_BY_WORD.items() if re.search(f"_(?:{pattern})_", f"_{name}_"))
    flag = next(flags, None)
    if flag == "--class-names":
        is_file = "." in text
        return flag if is_file or (isinstance(entry.value, list | dict) and not _numbers(entry.value)) else None
    if flag and "running" not in words:
        around = words | entry.context
        is_aside = around & {"train", "training"} or any(map(_NOT_OF_THE_IMAGES.fullmatch, around))
        return "" if is_aside else flag
    if any(map(_OTHER_QUANTITIES.fullmatch, words)):
        return None
    return "" if any(map(_VAGUE_WORDS.fullmatch, words)) or _has_value_of_a_setting(entry.value) else None


@dataclass
class StoredSettings:
    entries: list[Entry]
    weights: WeightShapes
    used: set[str] = field(default_factory=set)
    """The keys of the entries that count, and of those that say the same."""

    def _named(self, pattern: re.Pattern[str]) -> list[Entry]:
        """What is for testing comes first, then what lies nearest to the top."""
        fitting = (entry for entry in self.entries if pattern.fullmatch(entry.name))
        plain = (entry for entry in fitting if not any(map(_NOT_OF_THE_IMAGES.fullmatch, entry.context)))
        return sorted(plain, key=lambda entry: (not re.search("val|test", entry.key.lower()), len(entry.path)))

    def _take(self, entries: list[Entry], read: Callable[[Any], Any]) -> tuple[Any, str] | None:
        """The first value that `read` accepts, with its key. What is for training images alone does not count."""
        values = [
            (read(entry.value), entry.key) for entry in entries if not (entry.is_tensor or "train" in entry.context)
        ]
        accepted = [(value, key) for value, key in values if value]
        self.used |= {key for value, key in accepted if value == accepted[0][0]}
        return accepted[0] if accepted else None

    def _may_count_features(self, entry: Entry) -> bool:
        """An `input_size` may be the number of a linear layer's inputs, unless it is a flag that trained a conv net."""
        is_flag_for_images = self.weights.has_convs and "args" in entry.context
        return "input" in entry.name and entry.value in self.weights.inputs and not is_flag_for_images

    def shape(self) -> tuple[tuple[int | None, list[int]], str] | None:
        entries = [entry for pattern in _SIZES for entry in self._named(pattern) if not self._may_count_features(entry)]
        taken = self._take(entries, _as_shape)
        if taken:
            self.used |= {entry.key for entry in entries if _as_shape(entry.value) == (None, taken[0][1])}
        return taken

    def channels(self) -> tuple[int, str] | None:
        return self._take(self._named(_CHANNELS), lambda value: type(value) is int and value in (1, 3) and value)

    def crop_fraction(self, side: int) -> tuple[float, str] | None:
        """`side` is the shorter one of the crop."""
        fraction = self._take(self._named(_CROP_FRACTION), lambda value: is_number(value) and 0 < value <= 2 and value)
        return fraction or self._take(
            self._named(_RESIZE), lambda value: type(value) is int and side <= value <= MAX_SIDE and side / value
        )

    def interpolation(self) -> tuple[str, str] | None:
        return self._take(self._named(_INTERPOLATION), lambda value: value in get_args(Interpolation) and value)

    def class_names(self) -> tuple[list[str], str] | None:
        """A key such as `labels` counts only if it has as many names as some weight matrix has outputs."""
        entries = self._named(_CLASS_NAMES)
        for entry in self._named(_PERHAPS_CLASS_NAMES):
            if not _numbers(entry.value) and len(_as_names(entry.value) or ()) in self.weights.outputs:
                entries.append(entry)
        tables_first = sorted(entries, key=lambda entry: not isinstance(entry.value, dict))
        return self._take(tables_first, _as_names)

    def normalisation(self, channels: int) -> tuple[dict[str, list[float]], str] | None:
        """A mean and a std that lie side by side, for pixels in [0,1].

        Two bare numbers at the top of a checkpoint may as well be those of its accuracy.
        """
        found = []
        for mean in self._named(_MEAN):
            for std in self._named(_STD):
                values = {"mean": _numbers(mean.value), "std": _numbers(std.value)}
                together = mean.key.rpartition(".")[0] == std.key.rpartition(".")[0]
                is_bare = mean.key == "mean" and is_number(mean.value)
                if together and not is_bare and {len(each) for each in values.values()} <= {1, channels}:
                    scale = 255 if max(values["mean"]) > 1 or min(values["std"]) > 2 else 1
                    scaled = {name: [value / scale for value in each] for name, each in values.items()}
                    if min(scaled["std"]) > 0:
                        found.append((scaled, mean.key, std.key))
        if not found:
            return None
        values, mean_key, std_key = found[0]
        self.used |= {key for other, *keys in found if other == values for key in keys}
        return values, f"{mean_key} and {std_key}"

    def leave_out_weights(self, names: Collection[str]) -> None:
        """A tensor of the network is no setting, even if the network calls it `mean`."""
        endings = tuple(f".{name}" for name in names)
        self.entries = [entry for entry in self.entries if not (entry.is_tensor and f".{entry.key}".endswith(endings))]

    def unused(self, options: Mapping[str, Any], classes: int | None = None) -> list[Unused]:
        """`options` are those that the network was built with. Under any key, `classes` names may be the classes."""
        found = []
        for entry in self.entries:
            flag = _flag_for(entry, options)
            if not flag and not _numbers(entry.value) and len(_as_names(entry.value) or ()) == classes:
                flag = "--class-names"
            if flag is not None and entry.key not in self.used:
                found.append(Unused(entry, flag))
        return found
