"""What a study expects to find in its folders, so that it never takes another experiment's results for its own."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

from muonbench.data.catalog import at_hand, dataset_name, first_samples, open_split
from muonbench.errors import MuonbenchError
from muonbench.evaluation.engine import describe_protocol
from muonbench.evaluation.job import threats_to_attack
from muonbench.evaluation.options import AttackOptions
from muonbench.evaluation.suites import build_suite
from muonbench.formats import identity
from muonbench.formats.manifest import RunInfo, Training
from muonbench.formats.record import Record
from muonbench.models.folder import open_model
from muonbench.models.user_code import split_factory
from muonbench.store import digest
from muonbench.training.plan import complete_recipe, identify_run, make_plan
from muonbench.training.run import resolve_recipe


def refuse(where: Path, differences: list[str]) -> None:
    if differences:
        raise MuonbenchError(f"{where} is from another experiment: it has {'; '.join(differences)}. Use another --out")


class Expected:
    """Images are compared when they are at hand. A finished study can be reported without them."""

    def __init__(self, data_dir: Path | None, trust_code: bool) -> None:
        self.data_dir, self.trust_code = data_dir, trust_code
        self._runs: dict[str, RunInfo] = {}
        self._images = cache(self._read_images)

    def _read_images(
        self, dataset: str, data_dir: Path | None, split: str, samples: int | None = None
    ) -> tuple[int, str] | None:
        """Their number and their hash."""
        if not at_hand(dataset, data_dir):
            return None
        images = first_samples(open_split(dataset, data_dir, split), samples).images
        return len(images), images.digest(quick=split == "train")

    def run_differences(
        self, stored: RunInfo | Training, options: dict[str, Any], ignored: Iterable[str] = ()
    ) -> list[str]:
        """How `stored` differs from the run that these recipe `options` ask for."""
        size = stored.recipe.get("train_samples", 0) + stored.recipe.get("val_samples", 0)
        key = digest([repr(options), size, stored.data_sha256])
        if key not in self._runs:
            recipe = complete_recipe(resolve_recipe(None, options, self.data_dir, self.trust_code), self.data_dir)
            count, sha = self._images(recipe.dataset, self.data_dir, "train") or (size, stored.data_sha256)
            initial = open_model(recipe.init, self.trust_code)[0] if recipe.init else None
            own_code = split_factory(recipe.arch) or (initial and initial.manifest and initial.manifest.code)
            # Only running the user's code shows which files it reads, and only a plan opens the extra data.
            self._runs[key] = (
                make_plan(recipe, self.data_dir, self.trust_code).identity
                if own_code or recipe.extra_data
                else identify_run(recipe, count, sha, initial)
            )
        return identity.run_differences(stored, self._runs[key], ignored)

    def record_differences(
        self, record: Record, options: dict[str, Any], checkpoint: str, attack: AttackOptions
    ) -> list[str]:
        """How `record` differs from the result of `attack` on that checkpoint of the run with these `options`."""
        if not record.training:
            return ["a model that was not trained here"]
        if differences := self.run_differences(record.training, options):
            return differences
        recipe, suite = (
            record.training.recipe,
            build_suite(attack, bool(attack.surrogates or record.protocol.surrogates)),
        )
        dataset = dataset_name(attack.dataset or recipe["dataset"], attack.data_dir)
        threats = threats_to_attack(attack, suite, dataset, recipe["eps"])
        protocol = describe_protocol(suite, attack, threats).model_copy(
            update={"surrogates": record.protocol.surrogates}
        )
        count, sha = self._images(dataset, attack.data_dir, "test", attack.samples) or (
            attack.samples,
            record.data.sha256,
        )
        same = {
            f"the checkpoint {record.model.checkpoint}": record.model.checkpoint == checkpoint,
            "other test images": record.data.sha256 == sha and count in (None, record.samples),
            "other threats": [entry.threat for entry in record.outcomes] == threats,
            "other attacks": identity.protocol_key(record.protocol) == identity.protocol_key(protocol),
            "another --curve": record.protocol.curve == attack.curve,
            "another --gradients-from": bool(record.protocol.gradients_from) == bool(attack.gradients_from),
            "another attack seed": record.protocol.seed == protocol.seed,
        }
        return [difference for difference, holds in same.items() if not holds]
