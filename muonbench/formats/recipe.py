"""Everything that decides the result of a training run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, field_validator, model_validator

from muonbench.errors import MuonbenchError, unknown
from muonbench.formats import migrate
from muonbench.formats.columns import Columns
from muonbench.formats.documents import parse_pairs, read_text, read_toml, validate
from muonbench.formats.sizes import ImageSize
from muonbench.formats.threat import format_radius, norm_name, parse_norms, parse_threats, split_radii
from muonbench.options import Flag, Options

_BUILT_IN = Path(__file__).parents[1] / "recipes"
MAX_DEPTH = 8
_TABLES = ("opt", "arch_opt", "objective_opt", "adversary_opt")
_OPTIONS_OF = {
    "optimizer": ("lr", "batch_norm_lr", "opt"),
    "objective": ("objective_opt",),
    "adversary": ("adversary_opt",),
}
log = logging.getLogger(__name__)
Steps = Annotated[int, Field(ge=1, le=10_000)]
Pairs = Annotated[dict[str, Any], Flag("KEY=VALUE", repeats=True)]


class Recipe(Options):
    """A field that is None or empty here is filled in from the data set or the optimizer when the run is planned."""

    dataset: str
    """A name from `muonbench list datasets`, a folder of class folders, a .csv or an .npz."""
    columns: Columns = {}
    """A table's headings. split=NAME:VALUE tests on the rows with that value; first=1 counts the classes from 1."""
    arch: str
    """The architecture. See `muonbench list archs`, or give FILE.py:FUNCTION with --trust-code."""
    arch_opt: Pairs = {}
    """An option of the architecture."""
    image_size: ImageSize = None
    """The size that image files are resized and cropped to."""
    optimizer: str
    """The optimizer. See `muonbench list optimizers`."""
    opt: Pairs = {}
    """An option of the optimizer."""
    decay_vectors: bool = True
    """Give weight decay to biases and the gains of BatchNorm too.  [default: on]"""
    lr: float | None = Field(None, gt=0)
    """The peak learning rate.  [default: the optimizer's]"""
    batch_norm_lr: float | None = Field(None, gt=0)
    """The peak learning rate if the model of --init has BatchNorm. --lr overrides a recipe's."""
    schedule: Literal["cosine", "piecewise", "late-drop", "linear", "constant"] = "cosine"
    """How the learning rate falls over the run."""
    warmup: float = Field(0.05, ge=0, lt=1)
    """The share of the steps over which the rate rises."""
    epochs: int = Field(30, ge=1)
    """The number of passes over the training images."""
    batch_size: int = Field(128, ge=1)
    """The images of one step, over all ranks and accumulation steps."""
    accumulate: int = Field(1, ge=1)
    """Take each batch in this many parts."""
    norms: list[str] = ["linf", "l1"]
    """Some of linf,l2,l1, or none for normal training."""
    eps: Annotated[dict[str, str], Flag("NORM=RADIUS", repeats=True)] = {}
    """The radius to train at in a norm.  [default: the data set's]"""
    mask: Annotated[str | None, Flag("FILE|FOLDER")] = None
    """Only the pixels that are white in this picture may change. A folder has one for each image, under its name."""
    strength: float = Field(1.0, gt=0, le=4)
    """Scales the training attack's changes. Under 1, the model keeps more clean accuracy and gains less robustness."""
    radius_warmup: float = Field(0.0, ge=0, le=1)
    """The share of the steps over which the attack's changes grow from nothing to the radius."""
    adversary: Annotated[str, Flag("apgd|apgd-dense-l1|single-step|few-step")] = "apgd"
    """The attack that makes the training examples."""
    adversary_opt: Pairs = {}
    """An option of the adversary."""
    collapse_guard: bool = True
    """Step in when a single-step run's validation score falls far under its best.  [default: on]"""
    apgd_epochs: int = Field(0, ge=0)
    """So many last epochs take APGD, whatever the adversary."""
    attack_steps: Annotated[Steps | dict[str, Steps], Flag("N|NORM=N,...")] = {}
    """The number of APGD steps.  [default: 10; on ImageNet 5, 10, 15]"""
    norm_choice: Literal["error", "uniform", "max"] = "error"
    """Draw a norm by its running error (E-AT) or evenly, or train on the worst of all norms."""
    objective: Annotated[str, Flag("NAME")] = "cross-entropy"
    """The training loss; see `muonbench list objectives`."""
    objective_opt: Pairs = {}
    """An option of the objective."""
    clip_norm: float | None = Field(None, gt=0)
    """Scale each step's gradient down to at most this L2 norm."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """The share of each label that is spread evenly over all classes."""
    awp: float = Field(0.0, ge=0)
    """Adversarial weight perturbation's gamma, such as 0.005."""
    gradient_projection: float = Field(0.0, ge=0, lt=1)
    """RAMP's share of a normal epoch in each epoch's change of the weights, such as 0.5."""
    ema: float = Field(0.0, ge=0, lt=1)
    """Decay of the weight average that is validated and saved, such as 0.999."""
    balance: bool | None = None
    """Weigh the classes evenly, in batches and for best/.  [default: if one has twice the images of another]"""
    augment: bool = True
    """Crop and flip at random."""
    flip: bool = True
    """Mirror images at random. Turn it off if one class is the mirror image of another.  [default: on]"""
    crop_padding: int = Field(4, ge=0, le=64)
    """The pixels by which a crop may shift an image that is held in memory."""
    crop_area: float = Field(0.08, gt=0, le=1)
    """The least share of an image file that a random crop keeps."""
    extra_data: Annotated[str | None, Flag("DATA")] = None
    """More training images, such as generated ones: an .npz of `image` and `label`, a folder or a .csv."""
    extra_share: float = Field(0.7, gt=0, lt=1)
    """The share of each batch that comes from --extra-data."""
    train_samples: int | None = Field(None, ge=2)
    """Train on this many images."""
    val_samples: int | None = Field(None, ge=1)
    """The number of training images that are held out for validation.  [default: a tenth, at most 1000]"""
    val_every: int = Field(1, ge=1)
    """Epochs between validations, and so between updates of best/ and last/. The last epoch is always validated."""
    val_steps: Steps = 10
    """Raise this for a more thorough validation."""
    val_norms: list[str] = []
    """Norms to validate in beside those that the run trains in. They join the union."""
    select: str | None = None
    """What picks best/: clean, a norm, certified, or the union of the validated norms.  [default: union]"""
    patience: int | None = Field(None, ge=1)
    """Stop after this many epochs without a new best."""
    diagnostics_every: int = Field(1, ge=0)
    """Epochs between spectra; 0 for none."""
    init: Annotated[str | None, Flag("MODEL")] = None
    """Fine-tune this model: a model folder, a source that `import` takes, or the weights of --arch."""
    anchor: float = Field(0.0, ge=0)
    """The first weight of a loss that holds the features near those of --init. It falls to 0 over the run."""
    smooth_stem: float = Field(0.0, ge=0)
    """Before training, filter the first conv of --init against noise of this many radii."""
    fit_head: bool = False
    """Before training, fit a new last layer of --init to the features of clean images."""
    seed: int = Field(0, ge=0)
    """The seed of all the run's random numbers."""
    _inherits_arch: bool = PrivateAttr(False)

    @field_validator("schedule", "norm_choice", "optimizer", "objective", "adversary", mode="before")
    @classmethod
    def _any_case(cls, value: Any) -> Any:
        return value.strip().lower() if isinstance(value, str) else value

    @field_validator("arch")
    @classmethod
    def _family_in_any_case(cls, value: str) -> str:
        family, colon, name = value.strip().partition(":")
        return value.strip() if ".py:" in value.lower() else family.lower() + colon + name

    @field_validator("select")
    @classmethod
    def _metric(cls, value: str | None) -> str | None:
        return value and norm_name(value)

    @field_validator("norms", "val_norms", mode="before")
    @classmethod
    def _norms(cls, value: Any) -> Any:
        return parse_norms(value) if isinstance(value, str | list | tuple) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.objective == "logit-pairing" and len(self.norms) < 2:
            raise ValueError("logit-pairing needs at least two norms")
        if self.objective == "trades" and not self.norms:
            raise ValueError("trades needs at least one norm")
        if self.gradient_projection and not self.norms:
            raise ValueError("gradient_projection needs at least one norm")
        if self.extra_share != Recipe.model_fields["extra_share"].default and not self.extra_data:
            raise ValueError("extra_share needs extra_data")
        if self.mask is not None and not self.norms:
            raise ValueError("a mask limits the training attack, so it needs at least one norm")
        if self.mask is not None and self.extra_data:
            raise ValueError("extra_data has no masks: leave out one of the two")
        if self.mask is not None and "certified" in (self.objective, self.select):
            raise ValueError("certified training bounds the whole ball, so it takes no mask")
        return self

    @property
    def inherits_arch(self) -> bool:
        """Whether `arch` was not given, and is that of `init`."""
        return self._inherits_arch

    def steps_for(self, norm: str) -> int:
        return self.attack_steps if isinstance(self.attack_steps, int) else self.attack_steps[norm]


class RecipeOptions(Recipe):
    """What a user may write: a recipe, with two shorthands that are resolved on reading."""

    logit_pairing: float = Field(0.0, ge=0)
    """Short for the objective logit-pairing with this weight."""
    trades: float = Field(0.0, ge=0)
    """Short for the objective trades with this beta, such as 6."""

    @model_validator(mode="after")
    def _one_objective(self) -> Self:
        if self.logit_pairing and (self.norm_choice != "max" or len(self.norms) < 2):
            raise ValueError("logit_pairing needs norm_choice max and at least two norms")
        if (self.trades or self.logit_pairing) and (self.objective != "cross-entropy" or self.objective_opt):
            raise ValueError("trades and logit_pairing each choose an objective: give its weight with objective_opt")
        return self


RECIPE_DEFAULTS = {name: field.default for name, field in Recipe.model_fields.items() if not field.is_required()}


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _BUILT_IN.glob("*.toml"))


def recipe_summaries() -> dict[str, str]:
    """The comment that each built-in recipe starts with."""
    return {name: read_text(_BUILT_IN / f"{name}.toml").partition("\n")[0].lstrip("# ") for name in recipe_names()}


def normalise(options: Mapping[str, Any]) -> dict[str, Any]:
    """One spelling for what flags, keywords and TOML write in several."""
    out: dict[str, Any] = {
        key.strip().lower().replace("-", "_"): str(value) if isinstance(value, Path) else value
        for key, value in options.items()
        if value is not None and (value != () or key == "norms")
    }
    for key in _TABLES:
        if isinstance(out.get(key), list | tuple):
            out[key] = parse_pairs(map(str, out[key]))
        elif isinstance(out.get(key), dict):
            out[key] = {name.lower().replace("-", "_"): value for name, value in out[key].items()}
    for key in [key for key in out if "." in key and key.partition(".")[0] in _TABLES]:  # As in a study's grid.
        table, _, name = key.partition(".")
        out[table] = out.get(table, {}) | {name: out.pop(key)}
    if isinstance(out.get("opt"), dict) and "lr" in out["opt"]:
        rate = out["opt"].pop("lr")
        if out.setdefault("lr", rate) != rate:
            raise MuonbenchError(f"the learning rate is given twice: lr {out['lr']} and opt lr={rate}")
    if "eps" in out:
        threats = parse_threats(out["eps"] if isinstance(out["eps"], dict | list | tuple) else str(out["eps"]))
        out["eps"] = {threat.norm: format_radius(threat.radius) for threat in threats}
        if len(out["eps"]) < len(threats):
            raise MuonbenchError("training takes one radius for each norm")
    steps = out.get("attack_steps")
    if isinstance(steps, str) and "=" in steps:
        out["attack_steps"] = {norm: ",".join(counts) for norm, counts in split_radii(steps).items()}
    elif isinstance(steps, dict):
        out["attack_steps"] = {norm_name(norm): count for norm, count in steps.items()}
    return out


def _replaced(base: Mapping[str, Any], top: Mapping[str, Any]) -> list[str]:
    """The options of one optimizer, objective or adversary mean nothing to another."""
    changed = (part for part in _OPTIONS_OF if part in base and part in top and _plain(top[part]) != _plain(base[part]))
    return [name for part in changed for name in _OPTIONS_OF[part] if name in base]


def _plain(name: Any) -> str:
    return str(name).strip().lower()


def override(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    """Tables merge key by key; all else is replaced."""
    replaced = _replaced(base, top)
    if "lr" in top:
        replaced.append("batch_norm_lr")
    base = {name: value for name, value in base.items() if name not in replaced}
    tables = {k: base[k] | v for k, v in top.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | top | tables


def _read_recipe(source: str | Path, home: Path, depth: int) -> dict[str, Any]:
    if str(source).lower() in recipe_names():
        path = _BUILT_IN / f"{str(source).lower()}.toml"
    elif Path(source).suffix.lower() == ".toml" or (home / source).exists():
        path = home / source
    else:
        raise unknown("recipe", str(source), recipe_names())
    if depth > MAX_DEPTH:
        raise MuonbenchError(f"{path}: recipes extend one another more than {MAX_DEPTH} deep, or in a circle")
    content = read_toml(path)
    try:
        options = normalise(content)
    except MuonbenchError as error:
        raise MuonbenchError(f"{path}: {error}") from None
    return gather_options(options.pop("extends", None), options, path.parent, depth + 1)


def gather_options(source: Any, overrides: Mapping[str, Any], home: Path = Path(), depth: int = 0) -> dict[str, Any]:
    """The options of a built-in recipe, or of a TOML file relative to `home`, under the caller's own."""
    base, top = _read_recipe(str(source), home, depth) if source else {}, normalise(overrides)
    if dropped := [f"{name} = {base[name]}" for name in _replaced(base, top) if name == "opt" or name not in top]:
        log.warning("Dropped from the recipe %s, as they belong to what you replaced: %s.", source, "; ".join(dropped))
    return override(base, top)


def make_recipe(options: Mapping[str, Any], source: object = "recipe") -> Recipe:
    missing = [f"--{name}" for name in ("dataset", "arch", "optimizer") if name not in options]
    if missing and not set(options) - set(RecipeOptions.model_fields):
        raise MuonbenchError(f"give {' and '.join(missing)}, or a --recipe that does")
    given = validate(RecipeOptions, options, source).model_dump(exclude_unset=True)
    return validate(Recipe, migrate.with_objective(given), source)
