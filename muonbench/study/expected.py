"""What a study expects to find in its folders, so that it never takes another experiment's results for its own."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from muonbench.data.catalog import at_hand, first_samples, open_split
from muonbench.errors import MuonbenchError
from muonbench.evaluation.request import Request
from muonbench.formats import identity
from muonbench.formats.criterion import numbered_mistakes
from muonbench.formats.manifest import RunInfo, RunSettings
from muonbench.formats.places import revealed
from muonbench.formats.record import MaskInfo, Record
from muonbench.formats.regions import digest_for
from muonbench.models.folder import open_model
from muonbench.models.user_code import split_factory
from muonbench.store import digest
from muonbench.training.plan import DataFacts, complete_recipe, identify_run, make_plan
from muonbench.training.run import resolve_recipe

_PLENTY = 10**9
"""A number of training images, for where that does not matter."""


def refuse(where: Path, differences: list[str]) -> None:
    if differences:
        raise MuonbenchError(f"{where} is from another experiment: it has {'; '.join(differences)}. Use another --out")


def _mask_of(mask: Any, record: Record) -> MaskInfo | None:
    """Like the images, a mask is compared when it is at hand."""
    if mask is None:
        return None
    if record.protocol.mask and not Path(mask).expanduser().exists():
        return record.protocol.mask
    return MaskInfo(sha256=digest_for(mask, record.data))


class Expected:
    """Images are compared when they are at hand. A finished study can be reported without them."""

    def __init__(self, data_dir: Path | None, trust_code: bool) -> None:
        self.data_dir, self.trust_code = data_dir, trust_code
        self._runs: dict[str, RunInfo] = {}
        self._images = cache(self._read_images)

    def _read_images(
        self,
        dataset: str,
        data_dir: Path | None,
        split: str,
        columns: tuple[tuple[str, str], ...],
        samples: int | None = None,
    ) -> DataFacts | None:
        if not at_hand(dataset, data_dir):
            return None
        images = first_samples(open_split(dataset, data_dir, split, columns=dict(columns)), samples).images
        return DataFacts.of(images, quick=split == "train")

    def _run(self, options: dict[str, Any], fallback: DataFacts) -> RunInfo:
        """The run that these recipe `options` ask for. `fallback` serves if its images are not at hand."""
        key = digest([repr(options), *fallback])
        if key not in self._runs:
            recipe = complete_recipe(resolve_recipe(None, options, self.data_dir, self.trust_code))
            data = self._images(recipe.dataset, self.data_dir, "train", (*recipe.columns.items(),)) or fallback
            initial = open_model(recipe.init, self.trust_code)[0] if recipe.init else None
            own_code = split_factory(recipe.arch) or (initial and initial.manifest and initial.manifest.code)
            # Only running the user's code shows which files it reads, and only a plan matches labels by name.
            self._runs[key] = (
                make_plan(recipe, self.data_dir, self.trust_code).identity
                if own_code
                or recipe.extra_data
                or ((initial or recipe.mask) and at_hand(recipe.dataset, self.data_dir))
                else identify_run(recipe, data, initial)
            )
        return self._runs[key]

    def code(self, options: dict[str, Any]) -> dict[str, str]:
        """The hashes of the user's code in the run with these `options`."""
        return identity.code_hashes(self._run(options, DataFacts(_PLENTY, "", False)))

    def run_differences(self, stored: RunSettings, options: dict[str, Any], ignored: Iterable[str] = ()) -> list[str]:
        """How `stored` differs from the run that these recipe `options` ask for."""
        size = stored.recipe.get("train_samples", 0) + stored.recipe.get("val_samples", 0)
        data = DataFacts(size, stored.data_sha256, stored.recipe.get("balance", False))
        wanted = self._run(options, data)
        unread = ["mask_sha256"] if wanted.mask_sha256 is None else []  # Without its images, only its name is compared.
        return identity.run_differences(stored, wanted, [*ignored, *unread])

    def record_differences(
        self, record: Record, options: dict[str, Any], checkpoint: str, request: Request
    ) -> list[str]:
        """How `record` differs from the result of `request` on that checkpoint of the run with these `options`."""
        if not record.training:
            return ["a model that was not trained here"]
        if differences := self.run_differences(record.training, options):
            return differences
        attack, run = request.options, record.training.recipe
        own = options.get("dataset") or revealed(run["dataset"])
        dataset, has_surrogates = request.dataset(own), bool(attack.surrogates or record.protocol.surrogates)
        threats, _, protocol = request.resolve(dataset, run["eps"], has_surrogates)
        # What only the models could tell is taken from the record.
        protocol.surrogates, protocol.curve_radii = record.protocol.surrogates, record.protocol.curve_radii
        found_radii = {t.norm: t for t in record.threats if t.norm in protocol.curve_radii}
        threats = [t if t.radius else found_radii.get(t.norm, t) for t in threats]
        protocol.gradients_from = (record.protocol.gradients_from or "a twin") if attack.gradients_from else None
        protocol.errors = numbered_mistakes(attack.errors, record.data.class_names)
        protocol.mask = _mask_of(attack.mask, record)
        count, sha, *_ = self._images(
            dataset, attack.data_dir, "test", (*record.data.columns.items(),), attack.samples
        ) or (
            attack.samples,
            record.data.sha256,
        )
        images = identity.ImagesKey(sha if count in (None, record.data.given) else "", None, None)
        found = identity.differences(record.settings, identity.evaluation_settings(images, threats, protocol))
        if record.model.checkpoint != checkpoint:
            found.append("checkpoint")
        if not record.complete and found == ["plug-in code"]:  # A plug-in that crashed may have been mended.
            return []
        return [f"a difference in its {name}" for name in found]
