"""From a user's options to everything that a run needs, with every refusal made before the work starts."""

import logging
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import nn

from muonbench.checkpoint import module_digest
from muonbench.data.catalog import PHOTOS, conventions, dataset_name, open_split, usual_class_names
from muonbench.data.extra import open_extra
from muonbench.data.fingerprints import MOST_KEPT, pack, unpack
from muonbench.data.images import Arrays, Images, Split
from muonbench.data.label_checks import require_fitting_labels
from muonbench.data.leaks import seen_in_training
from muonbench.data.masks import Masks, fitted_masks
from muonbench.errors import MuonbenchError, unknown
from muonbench.findings import IMBALANCE, Findings
from muonbench.formats.manifest import CODE, MANIFEST, Manifest, Preprocessing, RunInfo
from muonbench.formats.recipe import Recipe
from muonbench.formats.regions import Regions
from muonbench.formats.sizes import height_and_width
from muonbench.formats.threat import Threat, parse_threats
from muonbench.importing.libraries import own_preprocessing
from muonbench.models.adapter import materialise
from muonbench.models.classifier import Classifier, architecture_options, build_network
from muonbench.models.folder import model_folders, open_torch_model, storable_weights
from muonbench.models.head import replace_head
from muonbench.models.modes import set_training
from muonbench.models.user_code import OwnNetwork, require_trust, run_factory, split_factory
from muonbench.models.weights import load_strictly
from muonbench.objectives.base import make_objective, objective_options
from muonbench.optimizers.build import optimizer_options
from muonbench.plugins import ADVERSARIES, ARCHITECTURES, NORMS, OBJECTIVES, OPTIMIZERS, resolve_options
from muonbench.runtime.randomness import forked, generator
from muonbench.store import digest
from muonbench.threats.lookup import is_norm, resolve_threat, threat_name
from muonbench.training.initial import inherited_findings, warn_unless_exportable
from muonbench.training.initial_labels import TrainingData, check_initial, read_for_initial

log = logging.getLogger(__name__)

DEFAULT_ATTACK_STEPS = 10


@dataclass
class Plan:
    recipe: Recipe
    """With nothing left open."""
    training: Images
    validation: Images
    model: Classifier
    manifest: Manifest
    identity: RunInfo
    seen_by_init: set[bytes]
    """The fingerprints of the images that trained the initial weights."""
    code_files: dict[str, bytes]
    extra: Images | None = None
    training_masks: Masks | None = None
    validation_masks: Masks | None = None
    has_random_head: bool = False
    """Whether the model is that of --init, with a last layer that has learnt nothing."""

    @cached_property
    def streamed(self) -> Images:
        """What the batches come from: `training`, with any masks as one more channel."""
        if self.training_masks is None:
            return self.training
        from muonbench.data.mask_channel import with_mask_channel  # torchvision takes a second to load.

        return with_mask_channel(self.training, self.training_masks)

    @cached_property
    def _fingerprints(self) -> set[bytes]:
        parts = (self.training, self.validation, self.extra)
        return {each for part in parts if part for each in part.fingerprints()}

    @cached_property
    def seen_images(self) -> str:
        """As the manifest stores them."""
        return pack(self._fingerprints | self.seen_by_init)

    def require_images_of(self, folder: Path, stored: RunInfo) -> None:
        """A run before version 4 has no hash of its files' contents, but its last model knows the images it saw."""
        if stored.files_sha256 or not self.identity.files_sha256:
            return
        last = folder / "last" / MANIFEST
        if not last.is_file():
            return
        seen = unpack(Manifest.load(last).training_images or "")
        if not 0 < len(seen) < MOST_KEPT:
            log.warning(
                "%s knows its image files only by their names and sizes, so their pixels were not compared.", folder
            )
        elif not self._fingerprints <= seen:
            raise MuonbenchError(f"{folder} holds another run, with other training images. Use another --out")

    @property
    def threats(self) -> list[Threat]:
        return [Threat.parse(norm, self.recipe.eps[norm]) for norm in self.recipe.norms]

    @property
    def validation_threats(self) -> list[Threat]:
        """A norm that the run does not train in would favour an early epoch, so it counts only when asked for."""
        if self.recipe.select == "certified":
            return []
        return parse_threats({norm: self.recipe.eps[norm] for norm in (*self.recipe.norms, *self.recipe.val_norms)})

    @property
    def steps_per_epoch(self) -> int:
        """The last, partial batch is dropped: every step has one shape."""
        return len(self.training) // self.recipe.batch_size


def _resolve_threats(recipe: Recipe, radii: dict[str, str]) -> None:
    recipe.eps = radii | recipe.eps
    steps = recipe.attack_steps
    for norm in (*recipe.norms, *recipe.val_norms, *recipe.eps, *(steps if isinstance(steps, dict) else ())):
        if not is_norm(threat_name(norm)):
            raise MuonbenchError(f"the threat {norm} is for evaluation only. Train on norms, such as linf, l2 and l1")
    for norm in (*recipe.norms, *recipe.val_norms):
        resolve_threat(norm, recipe.eps.get(norm), None)
    given = conventions(recipe.dataset).attack_steps | steps if isinstance(steps, dict) else {}
    fallback = steps if isinstance(steps, int) else DEFAULT_ATTACK_STEPS
    recipe.attack_steps = {norm: given.get(norm, fallback) for norm in recipe.norms}


def _resolve_selection(recipe: Recipe) -> None:
    usual = "certified" if recipe.objective == "certified" else "union"
    recipe.select = recipe.select or (usual if recipe.norms else "clean")
    metrics = ["clean", *recipe.eps, *(["union"] if recipe.eps else []), *(["certified"] if recipe.norms else [])]
    if recipe.select not in metrics:
        raise unknown("metric to select on", recipe.select, metrics)
    if recipe.select == "certified" and recipe.val_norms:
        raise MuonbenchError("a run that selects by certified accuracy validates with no attack: leave out --val-norms")
    validated = {*recipe.norms, *recipe.val_norms} | ({recipe.select} & set(recipe.eps))
    if recipe.select == "union" and not validated:
        validated = set(recipe.eps)
    recipe.val_norms = sorted(validated - set(recipe.norms))


def _resolve_sizes(recipe: Recipe, images: int) -> None:
    recipe.val_samples = recipe.val_samples or max(1, min(1000, images // 10))
    available = images - recipe.val_samples
    recipe.train_samples = recipe.train_samples or available
    if not 2 <= recipe.train_samples <= available:
        raise MuonbenchError(
            f"{recipe.dataset} has {images:,} training images: too few for {max(recipe.train_samples, 2):,}"
            f" to train on and {recipe.val_samples:,} to validate on"
        )
    recipe.batch_size = min(recipe.batch_size, recipe.train_samples)


def _hold_out(recipe: Recipe, split: Split) -> tuple[Split, Split]:
    """The split ignores the seed, so that every run of a study is validated on the same images."""
    order = torch.randperm(len(split.images), generator=generator("split"))
    return split.subset(order[: recipe.train_samples]), split.subset(order[-(recipe.val_samples or 1) :])


def _preprocessing(recipe: Recipe, initial: Manifest | None) -> Preprocessing:
    chosen = initial.preprocessing if initial else conventions(recipe.dataset).preprocessing or PHOTOS
    if not initial and chosen is PHOTOS:
        chosen = own_preprocessing(recipe.arch) or PHOTOS
    found = ARCHITECTURES.find(recipe.arch)
    if not initial and found and getattr(found[0], "isotropic", False):  # Its bound would go by the smallest std.
        chosen = chosen.model_copy(update={"std": [fmean(chosen.std)]})
    size = recipe.image_size
    return chosen.model_copy(update={"shape": (chosen.shape[0], *height_and_width(size))}) if size else chosen


def _fit_to_arrays(preprocessing: Preprocessing, images: Arrays, recipe: Recipe) -> Preprocessing:
    if preprocessing.shape == images.shape:
        return preprocessing
    if recipe.image_size or recipe.init:
        raise MuonbenchError(
            f"the images of {recipe.dataset} have the shape {images.shape}, not the {preprocessing.shape} of"
            f" {'--init' if recipe.init else '--image-size'}; only image folders are resized"
        )
    return Preprocessing(shape=images.shape, mean=[0.5], std=[0.25])


def complete_recipe(recipe: Recipe) -> Recipe:
    """All that can be checked and filled in without the data."""
    recipe = recipe.model_copy(deep=True)
    recipe.dataset = dataset_name(recipe.dataset)
    recipe.opt = optimizer_options(recipe.optimizer, recipe.opt | ({} if recipe.lr is None else {"lr": recipe.lr}))
    recipe.lr = recipe.opt.pop("lr", None)
    if recipe.optimizer == "schedule-free" and "schedule" not in recipe.model_fields_set:
        recipe.schedule = "constant"
    recipe.objective_opt = objective_options(recipe.objective, recipe.objective_opt)
    make_objective(recipe.objective, recipe.objective_opt, recipe.label_smoothing)
    attack = ADVERSARIES.get(recipe.adversary)[0]
    recipe.adversary_opt = resolve_options(attack, recipe.adversary_opt, recipe.adversary, supplied=("setting",))
    if not _is_own_code(recipe.arch):
        architecture_options(recipe.arch, recipe.arch_opt)
    if not recipe.init and (recipe.anchor or recipe.smooth_stem or recipe.fit_head):
        log.warning("--anchor, --smooth-stem and --fit-head act on the model of --init, so this run goes without them.")
        recipe.anchor = 0.0
        recipe.smooth_stem = 0.0
        recipe.fit_head = False
    _resolve_threats(recipe, conventions(recipe.dataset).radii)
    _resolve_selection(recipe)
    return recipe


def _is_own_code(arch: str) -> bool:
    return arch.startswith(("exported:", "onnx:")) or split_factory(arch) is not None


def _plugins(recipe: Recipe) -> dict[str, str]:
    parts = {
        "optimizer": OPTIMIZERS.code(recipe.optimizer),
        "base optimizer": OPTIMIZERS.code(str(recipe.opt.get("base"))),
        "objective": OBJECTIVES.code(recipe.objective),
        "adversary": ADVERSARIES.code(recipe.adversary),
        "arch": ARCHITECTURES.code(recipe.arch),
    }
    return {
        part: sha for part, sha in (parts | {f"norm {norm}": NORMS.code(norm) for norm in recipe.eps}).items() if sha
    }


class DataFacts(NamedTuple):
    """What a run's identity takes from its training split."""

    images: int
    sha256: str
    imbalanced: bool
    files_sha256: str | None = None
    """The hash of the contents of the image files, where `sha256` has only their names and sizes."""

    @classmethod
    def of(cls, images: Images, quick: bool = True) -> "DataFacts":
        counts = images.labels.unique(return_counts=True)[1]
        imbalanced = bool(counts.max() >= IMBALANCE * counts.min())
        contents = images.digest() if quick and images.are_files else None
        return cls(len(images), images.digest(quick=quick), imbalanced, contents)


def identify_run(recipe: Recipe, data: DataFacts, initial: Classifier | None) -> RunInfo:
    """The identity of the run of a completed `recipe`. It fills in what was left open for the data."""
    if initial and initial.manifest and initial.manifest.architecture == recipe.arch:
        recipe.arch_opt = initial.manifest.architecture_options | recipe.arch_opt
    if not _is_own_code(recipe.arch):
        recipe.arch_opt = architecture_options(recipe.arch, recipe.arch_opt)
    layers = initial.modules() if initial else ()
    if recipe.batch_norm_lr and any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in layers):
        recipe.lr = recipe.batch_norm_lr
    recipe.batch_norm_lr = None
    _resolve_sizes(recipe, data.images)
    recipe.balance = data.imbalanced if recipe.balance is None else recipe.balance
    return RunInfo(
        recipe=recipe.model_dump(mode="json"),
        data_sha256=data.sha256,
        files_sha256=data.files_sha256,
        init_sha256=module_digest(initial) if initial else None,
        plugins=_plugins(recipe),
    )


def _network(
    recipe: Recipe, classes: int, shape: tuple[int, int, int], initial: Classifier | None, trust_code: bool
) -> OwnNetwork:
    """With the user's code that builds it, which the run's models take along. It has the outputs of `initial`."""
    source = initial.manifest if initial else None
    classes = source.outputs if source else classes
    factory = split_factory(recipe.arch)
    arguments = recipe.arch_opt
    copied = source.code if source and source.architecture == recipe.arch else None
    # The copy in the folder of --init serves, unless --arch names a file that is here.
    if initial and copied and not arguments and (recipe.inherits_arch or not (factory and factory[0].is_file())):
        home = model_folders(str(recipe.init))[0] / CODE
        return OwnNetwork(initial.network, copied, {name: (home / name).read_bytes() for name in copied.files})
    with forked(torch.device("cpu"), recipe.seed, "initialisation"):
        if factory:
            require_trust(recipe.arch, trust_code)
            offered = {} if copied else {"classes": classes, "shape": list(shape)}
            built = run_factory(*factory, (copied.arguments if copied else {}) | arguments, offered)
            materialise(built.network, shape)
        else:
            built = OwnNetwork(build_network(recipe.arch, recipe.arch_opt, classes, shape), None, {})
        if source and source.new_head:
            replace_head(built.network, classes, shape)
    if initial:
        set_training(built.network, False)  # As `initial` is.
        load_strictly(built.network, initial.network.state_dict(), f"--init {recipe.init}")
    return built


def _training_data(
    recipe: Recipe, data_dir: str | Path | None, preprocessing: Preprocessing, initial: Classifier | None
) -> tuple[TrainingData, Findings]:
    """With what is known of the initial model, and of how it fits these labels."""
    findings = Findings()
    if initial and initial.manifest:
        data = read_for_initial(recipe, data_dir, preprocessing, initial.manifest)
        findings.adopt(inherited_findings(initial.manifest))
        findings.adopt(check_initial(initial, data))
    else:
        split = open_split(recipe.dataset, data_dir, "train", preprocessing, None, recipe.columns)
        data = TrainingData(split, needs_new_head=False)
    if data.split.account:
        log.info("%s", data.split.summary())
    for warning in findings.warnings:
        log.warning("%s", warning)
    if data.split.classes < 2:
        raise MuonbenchError(f"{recipe.dataset} has one class; a classifier needs two")
    return data, findings


def _open_extra(
    recipe: Recipe, split: Split, preprocessing: Preprocessing, data_dir: str | Path | None, identity: RunInfo
) -> Images | None:
    """The --extra-data, whose hashes it adds to `identity`."""
    if not recipe.extra_data:
        return None
    names = split.class_names or usual_class_names(recipe.dataset)
    extra = open_extra(recipe.extra_data, split, names, preprocessing, data_dir)
    identity.extra_sha256 = extra.digest(quick=True)
    if extra.are_files:
        identity.files_sha256 = digest([identity.files_sha256, extra.digest()])
    return extra


def make_plan(recipe: Recipe, data_dir: str | Path | None = None, trust_code: bool = False) -> Plan:
    recipe = complete_recipe(recipe)
    initial, source = open_torch_model(recipe.init, trust_code, "train") if recipe.init else (None, None)
    preprocessing = _preprocessing(recipe, source)
    (split, new_head), findings = _training_data(recipe, data_dir, preprocessing, initial)
    if isinstance(split.images, Arrays):
        preprocessing = _fit_to_arrays(preprocessing, split.images, recipe)
    identity = identify_run(recipe, DataFacts.of(split.images), initial)
    if recipe.mask is not None:
        count = len(split.images)
        regions = Regions.of(recipe.mask, split.images.names, range(count), count, split.split)
        split.masks = fitted_masks(regions, split.images)
        identity.mask_sha256 = split.masks.sha256
        findings.note("The model was trained only against changes inside a mask.")
    training, validation = _hold_out(recipe, split)
    if recipe.balance:
        log.info("The classes are weighed evenly, in the batches and in the choice of best/.")
    extra = _open_extra(recipe, split, preprocessing, data_dir, identity)
    network, code, files, _ = _network(recipe, split.classes, preprocessing.network_shape, initial, trust_code)
    if new_head and source:
        log.info(
            "The data's %d classes are not the %d of --init, so it gets a new last layer.",
            split.classes,
            source.classes,
        )
        with forked(torch.device("cpu"), recipe.seed, "head"):
            replace_head(network, split.classes, preprocessing.network_shape)
    storable_weights(network)
    model = Classifier(network, preprocessing)
    require_fitting_labels(split, model.classes)
    identity.code_sha256 = digest(code.files) if code else None
    manifest = Manifest(
        name="",
        architecture=f"{code.entry}:{code.function}" if code and code.function else recipe.arch,
        architecture_options={} if code else recipe.arch_opt,
        code=code,
        classes=model.classes if code else split.classes,
        single_output=model.convention.single_output is not None,
        class_names=split.class_names,
        new_head=new_head or bool(source and source.new_head),
        preprocessing=preprocessing,
        dataset=recipe.dataset,
        columns=recipe.columns,
        radii=recipe.eps,
        extra_data=bool(extra or (source and (source.extra_data or source.dataset != recipe.dataset))),
        **vars(findings),
    )
    if source:
        warn_unless_exportable(model, source)
    inherited = seen_in_training(source, data_dir) if source else set()
    return Plan(
        recipe,
        training.images,
        validation.images,
        model,
        manifest,
        identity,
        inherited,
        files,
        extra,
        training.masks,
        validation.masks,
        has_random_head=bool(source and (new_head or "untrained" in source.flags)),
    )
