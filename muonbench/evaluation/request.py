"""What was asked of an evaluation. `attack`, `evaluate`, `sweep`, `show` and `verify` all resolve it here."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic_core import to_jsonable_python
from torch import fx, nn

from muonbench.arena.probe import probed_images
from muonbench.attacks.fast.schedule import Schedule
from muonbench.data.catalog import (
    conventions,
    dataset_name,
    first_samples,
    relocated,
)
from muonbench.data.for_model import in_models_order, open_for_model
from muonbench.data.images import Split
from muonbench.data.leaks import check_for_leak
from muonbench.errors import MuonbenchError, blaming_user_code, brief
from muonbench.evaluation.access import access_to, known_by_its_boundaries, with_gradients
from muonbench.evaluation.blocks import TimeLimit
from muonbench.evaluation.curve_range import curve_range
from muonbench.evaluation.engine import REVISION, Evaluation
from muonbench.evaluation.narrowing import narrowed
from muonbench.evaluation.options import AttackOptions
from muonbench.evaluation.suites import WHITE_BOX, Sight, Suite, build_suite
from muonbench.findings import Findings
from muonbench.formats.manifest import MANIFEST, Manifest
from muonbench.formats.record import MAX_SAMPLES, Protocol
from muonbench.formats.threat import STANDARD_NORMS, Threat, format_radius, in_order, parse_norms, parse_threats
from muonbench.importing.importer import open_shipped, open_source
from muonbench.importing.options import ImportOptions
from muonbench.models.adapter import Model, as_module
from muonbench.models.black_box import BlackBox
from muonbench.models.exported import with_graphs_on
from muonbench.models.fingerprint import Subject
from muonbench.models.folder import check_model, is_shipped, model_folders
from muonbench.plugins import ATTACKS, CERTIFIERS, NORMS, THREATS
from muonbench.runtime import ranks
from muonbench.runtime.device import Runtime, first_float
from muonbench.store import CHECKPOINTS, digest
from muonbench.threats.lookup import is_norm, resolve_threat, threat_model, threat_name
from muonbench.threats.norm import get_norm

log = logging.getLogger(__name__)

Source = Model | str | os.PathLike[str]
"""A module, a function, a model folder, or a source that `muonbench import` takes."""


class Resolved(NamedTuple):
    """What a request says before any model is opened."""

    threats: list[Threat]
    suite: Suite
    protocol: Protocol


def _find_surrogate(own: Manifest, dataset: str) -> Path | None:
    """The first finished, normally trained model of this data set under `checkpoints/`, other than the target."""
    for path in sorted(CHECKPOINTS.glob(f"**/last/{MANIFEST}")):
        try:
            other = Manifest.load(path)
        except MuonbenchError as error:
            log.warning("%s", error)
            continue
        fits = (other.dataset, other.classes, other.preprocessing.shape) == (
            dataset,
            own.classes,
            own.preprocessing.shape,
        )
        normal = other.training and not other.training.norms and other.training.status == "finished"
        if fits and normal and other.name != own.name:
            return path.parent
    return None


def _default_options(threat: Threat, usual: Mapping[str, Any]) -> dict[str, Any]:
    """Those options of a threat that is no ball which need not be given. `usual` are the data set's."""
    fields = type(threat_model(threat)).model_fields
    optional = {key: field for key, field in fields.items() if not field.is_required()}
    defaults = {key: field.get_default(call_default_factory=True) for key, field in optional.items()}
    return to_jsonable_python(defaults | dict(usual))


def _placed(model: Model, device: torch.device) -> nn.Module:
    """The model on `device`; a copy if the caller's would have to move, or was made in inference mode."""
    module = as_module(model)
    weight = first_float(module)
    in_inference_mode = weight is not None and not nn.parameter.is_lazy(weight) and weight.is_inference()
    # A frozen module shows no weights, and so no device.
    elsewhere = (
        isinstance(module, torch.jit.ScriptModule | fx.GraphModule) if weight is None else weight.device != device
    )
    if in_inference_mode or elsewhere:
        try:
            return with_graphs_on(copy.deepcopy(module).to(device), device)
        except Exception as error:  # Any object may be among a module's attributes.
            advice = f"Build it outside inference mode, and move it to {device} yourself"
            raise MuonbenchError(f"the model cannot be copied ({brief(error)}). {advice}") from error
    return module


def _with_curve_ranges(evaluation: Evaluation) -> Evaluation:
    """A norm keeps its usual radius for its accuracy. One that has none takes the end of its curve, at which few images
    stand: a radius that was chosen to leave half of them would let any model pass a floor."""
    with evaluation.prepared() as (runner, *_):
        ends = ranks.on_first(lambda: {norm: curve_range(runner, norm) for norm in evaluation.protocol.curve_radii})
    threats = [Threat(t.norm, t.radius or ends[t.norm]) if t.norm in ends else t for t in evaluation.threats]
    radii = {t.norm: format_radius(max(t.radius, ends[t.norm])) for t in threats if t.norm in ends}
    return replace(evaluation, threats=threats, protocol=evaluation.protocol.model_copy(update={"curve_radii": radii}))


@dataclass
class Request:
    options: AttackOptions
    runtime: Runtime
    time_limit: TimeLimit = field(default_factory=TimeLimit)

    def dataset(self, own: str | None) -> str:
        """`own` is the model's."""
        if not (self.options.dataset or own):
            raise MuonbenchError("the model's manifest names no data set: give --dataset")
        return dataset_name(self.options.dataset or relocated(str(own), self.options.data_dir))

    def _sizes(self, radii: Mapping[str, str], has_surrogates: bool, sight: Sight) -> dict[str, Any]:
        """By the name of each threat, the size that was given for it, or None."""
        options = self.options
        given: dict[str, list[Any]] = {}
        for threat in parse_threats(options.eps):
            given.setdefault(threat_name(threat.name), []).append(threat.radius)
        named = {threat_name(name): size for name, size in options.threats.items()}
        if options.norms is not None:
            norms = [threat_name(name) for name in parse_norms(options.norms)]
            if stray := [name for name in given if name not in {*norms, *named}]:
                listed = ",".join(norms)
                raise MuonbenchError(f"a radius was given for {stray[0]}, which is not among the norms {listed}")
        elif named:
            norms = []
        else:
            suite = build_suite(options, has_surrogates, sight=sight)
            norms = [*(norm for norm in radii if suite.covers(Threat(norm))), *given] or list(STANDARD_NORMS)
        if twice := [name for name in given if named.get(name) is not None]:
            raise MuonbenchError(f"the size of {twice[0]} is given twice, by --threat and by --eps")
        return dict.fromkeys(norms) | named | given

    def resolve(
        self, dataset: str | None, radii: Mapping[str, str], has_surrogates: bool, sight: Sight = WHITE_BOX
    ) -> Resolved:
        """Sizes come from the options, else from the model's `radii`, else from the data set."""
        options, usual = self.options, conventions(dataset)
        radii = usual.radii | dict(radii)
        sizes = self._sizes(radii, has_surrogates, sight)
        # Until `of_model` has found how far each of these curves goes.
        open_ended = {name: "0" for name, size in sizes.items() if options.curve and size is None and is_norm(name)}
        radii = open_ended | radii
        threats = [
            threat
            for name in in_order(sizes)
            for threat in resolve_threat(name, sizes[name], (radii if is_norm(name) else usual.threats).get(name))
        ]
        if not threats:
            raise MuonbenchError("there is no threat to attack under: give at least one norm and radius")
        threats.sort(key=lambda threat: not threat_model(threat).worst_case)
        suite = build_suite(options, has_surrogates, threats, sight)
        for threat in threats:
            if threat.is_ball and options.curve and not get_norm(threat.norm).radius_by_row:
                raise MuonbenchError(f"a curve needs a norm with `radius_by_row`, which {threat.norm} is not")
            if threat_model(threat).worst_case and not suite.covers(threat):
                if sight.access == "labels":
                    raise MuonbenchError(
                        f"there is no attack for {threat.name} on a model that gives only labels. Have it give scores,"
                        " or give a twin to --gradients-from"
                    )
                advice = "" if threat.is_ball else ". The suites fast and full have attacks for it"
                raise MuonbenchError(
                    f"none of the attacks {', '.join(suite.describe())} works in {threat.name}{advice}"
                )
        if options.curve and not any(threat.is_ball for threat in threats):
            raise MuonbenchError("a curve is over the radius of a norm: add one with --norms")
        if options.certify and not any(threat.is_ball for threat in threats):
            raise MuonbenchError("a certificate is for the ball of a norm: add one with --norms")
        certifiers = CERTIFIERS.names() if options.certify else []
        kinds = dict.fromkeys(type(entry.attack) for entry in suite.entries)
        code = [*map(ATTACKS.code_of, kinds), *(NORMS.code(t.name) or THREATS.code(t.name) for t in threats)]
        code += map(CERTIFIERS.code, certifiers)
        protocol = Protocol(
            default_options={
                threat.name: _default_options(threat, usual.threats.get(threat.name, {}))
                for threat in threats
                if not threat.is_ball
            },
            curve_radii=open_ended,
            certifiers=certifiers,
            suite=suite.name,
            attacks=suite.describe(),
            search=Schedule().model_dump() if suite.adapts else {},
            revision=REVISION,
            access=sight.access,
            queries=sight.queries,
            plugin_code=digest(sorted(set(code) - {""})) if any(code) else "",
            **options.model_dump(include={"seed", "eot", "reject_class", "curve"}),
        )
        return Resolved(threats, suite, protocol)

    def data(self, manifest: Manifest) -> Split:
        dataset = self.dataset(manifest.dataset)
        split = open_for_model(manifest, dataset, self.options.data_dir, "test", self.options.columns)
        return replace(first_samples(split, self.options.samples), source=dataset)

    def _subject(self, source: Source, data: Split, name: str | None = None) -> Subject:
        labels = int(data.images.labels.max()) + 1
        if isinstance(source, str | os.PathLike):
            source = open_source(os.fspath(source), data.images.shape, self.options.trust_code, labels)
        elif isinstance(source, BlackBox):
            source = source.for_classes(labels, are_all=False)
        image = data.images.take(torch.arange(1)).to(self.runtime.device)
        with blaming_user_code("the model"):
            return Subject.identify(_placed(source, self.runtime.device), image, name)

    def _default_surrogates(self, manifest: Manifest, notices: Findings) -> list[Path]:
        dataset = self.dataset(manifest.dataset)
        if found := _find_surrogate(manifest, dataset):
            log.info("Transferring from %s.", found)
            return [found]
        where = " --data-dir DIR" if self.options.data_dir else ""
        notices.warn(
            "no transfer",
            f"Transfer was not run: {CHECKPOINTS}/ has no normally trained {dataset} model. Train one with"
            f" `muonbench train --dataset {dataset}{where} --arch preact-resnet18 --optimizer sgd --norms none`.",
        )
        return []

    def _open(self, path: Path) -> tuple[Source, Manifest]:
        """A model folder is only checked here, and loaded once all else is known to be in order."""
        if not is_shipped(path):
            return path, check_model(path, self.options.trust_code)
        given = self.options.model_dump(include={"dataset", "data_dir", "columns", "trust_code"})
        return open_shipped(path, ImportOptions(**given))

    def of_folder(self, folder: Path) -> Evaluation:
        """The evaluation of a model folder or a shipped model, with the data and helpers that the options name."""
        options = self.options
        notices = Findings()
        model, manifest = self._open(folder)
        surrogates = options.surrogates
        if not surrogates and options.suite == "full":
            surrogates = self._default_surrogates(manifest, notices)
        for other in (*surrogates, *filter(None, [options.gradients_from])):
            model_folders(other)
        self.resolve(self.dataset(manifest.dataset), manifest.radii, bool(surrogates))  # Refuses before any is loaded.
        evaluation = self.of_model(model, self.data(manifest), surrogates, options.gradients_from)
        evaluation.notices.adopt(notices)
        return evaluation

    def of_model(
        self,
        model: Source,
        data: Split,
        surrogates: Sequence[Source] = (),
        twin: Source | None = None,
        name: str | None = None,
    ) -> Evaluation:
        """`twin` gives the gradients."""
        if len(data.images) > MAX_SAMPLES:
            raise MuonbenchError(f"a record holds at most {MAX_SAMPLES:,} samples: attack a part of them")
        subject, notices = self._subject(model, data, name), Findings()
        if manifest := subject.manifest:
            data = in_models_order(data, manifest)
            notices.adopt(Findings(manifest.warnings, manifest.flags, manifest.notes))
            check_for_leak(manifest, data, self.options.data_dir, notices)
        dataset = data.source or dataset_name(data.name)
        first = probed_images(data.images, self.runtime.device)
        access = access_to(subject.model, first, has_twin=twin is not None)
        if access.cause:
            log.info("%s", access.cause)
            notices.note(access.cause)
        sight = access.sight(self.options, has_twin=twin is not None)
        threats, suite, protocol = self.resolve(dataset, manifest.radii if manifest else {}, bool(surrogates), sight)
        if access.kind == "labels":
            subject = known_by_its_boundaries(subject, first)
        if manifest:
            subject.info.radii = conventions(dataset).radii | manifest.radii
        others = [with_gradients(self._subject(each, data), first) for each in surrogates]
        helper = None if twin is None else with_gradients(self._subject(twin, data), first)
        protocol.surrogates = sorted(each.info.weights_sha256 or str(each.info.identity) for each in others)
        protocol.surrogate_identities = sorted(str(each.info.identity) for each in others)
        protocol.gradients_from = helper.info.identity if helper else None
        question = narrowed(data, self.options, manifest)
        protocol.errors = question.errors
        protocol.mask = question.mask
        evaluation = access.evaluation(
            subject,
            question,
            threats,
            suite,
            protocol,
            self.options,
            self.runtime,
            others,
            helper,
            notices,
            self.time_limit,
        )
        return _with_curve_ranges(evaluation) if protocol.curve_radii else evaluation
