"""`muonbench attack`: model folders in, records out, with locks, default paths and resume."""

import glob
import logging
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from muonbench.checkpoint import save_tensors
from muonbench.errors import MuonbenchError
from muonbench.evaluation.engine import REVISION, Evaluation
from muonbench.evaluation.request import Request
from muonbench.evaluation.shards import ShardStore
from muonbench.formats import counterexamples, identity, migrate
from muonbench.formats.record import Behaviour, Record
from muonbench.formats.superseded import mark_current, mark_superseded
from muonbench.models.folder import check_model, is_shipped, model_folders
from muonbench.outputs import writing
from muonbench.runtime import ranks
from muonbench.store import RESULTS, WORK, digest, slug, write_atomic

log = logging.getLogger(__name__)

_RECORDED = "recorded"
"""An empty file among shards that have gone into a record."""


def chosen_folders(models: Sequence[Path], out: Path | None) -> list[Path]:
    """A file holds one record, so with a file as `out` a run stands for its best model alone."""
    if not (out and out.suffix.lower() == ".json"):
        return list(dict.fromkeys(folder for model in models for folder in model_folders(model)))
    if len(folders := list(dict.fromkeys(model_folders(model)[0] for model in models))) > 1:
        raise MuonbenchError(f"{out} can hold the record of only one model: give a folder as --out")
    return folders


def attack_all(request: Request, models: Sequence[Path], out: Path | None) -> list[tuple[Path, Record]]:
    """`out` is a folder, or the file of the one record."""
    if out and request.options.overwrite:  # From here on, whatever stops the attack leaves an outdated record.
        mark_superseded(out)
    folders = chosen_folders(models, out)
    for folder in folders:
        if not is_shipped(folder):
            check_model(folder, request.options.trust_code)
    with ranks.joined(request.runtime.device):
        return [_attack(request.of_folder(folder), folder, out or RESULTS) for folder in folders]


def _differences(record: Record, evaluation: Evaluation) -> list[str]:
    """Why `record` is not the result of `evaluation`."""
    found, ours = identity.differences(record.settings, evaluation.settings), evaluation.subject.info
    if record.model.behaviour:
        found += [] if identity.same_model(record.model, ours) else ["model"]
    elif not found:
        contents = [str(each.info.content_sha256) for each in evaluation.surrogates]
        if evaluation.protocol.plugin_code:
            found.append("plug-in code, which a record of its version does not hold")
        elif not migrate.is_older_record_of(record, str(ours.content_sha256), contents):
            found.append("model, as far as a record of its version can show")
    if evaluation.demands_fp32 and record.environment.get("precision") == "bf16":
        found.append("precision, as it is from a search in bf16")
    return found


def _default_path(evaluation: Evaluation, home: Path) -> Path:
    """That of an earlier record of this evaluation, or else a new one."""
    model = evaluation.subject.info
    stem = f"{slug('-'.join(filter(None, (model.name, model.checkpoint))))}-{evaluation.suite.name}-"
    new = home / f"{stem}{evaluation.identity[:8]}.json"
    for path in () if new.exists() else sorted(home.glob(f"{glob.escape(stem)}????????.json")):
        with suppress(MuonbenchError):
            if not _differences(Record.load(path), evaluation):
                return path
    return new


def _attack(evaluation: Evaluation, folder: Path, out: Path) -> tuple[Path, Record]:
    path = out if out.suffix.lower() == ".json" else ranks.on_first(lambda: _default_path(evaluation, out))
    work, data = path.parent / WORK, evaluation.data
    shards = evaluation.shard_folder(work)
    with (
        ranks.exclusive(work / f"{digest(path.name)[:20]}.lock", path),
        ranks.exclusive(work / f"{shards.name}.lock", folder),
    ):
        if done := ranks.on_first(lambda: _finished(path, evaluation)):
            log.info("%s is already done.", path)
            if done.protocol.revision < REVISION:
                log.warning(
                    "An older revision of the attacks made it, so it may be too high. --overwrite attacks again."
                )
            return path, done
        ranks.on_first(lambda: mark_superseded(path))
        ranks.on_first(lambda: prepare_shards(evaluation, shards))
        log.debug("Attacking %s: %s on %d images of %s.", folder, evaluation.suite.name, len(data.images), data.name)
        record = evaluation.run(work)
        ranks.on_first(lambda: _save(record, evaluation, path))
        ranks.on_first(lambda: write_atomic(shards / _RECORDED, ""))
    return path, record


def prepare_shards(evaluation: Evaluation, folder: Path) -> None:
    """Shards stay only if the model behaves as it did. --overwrite keeps only unfinished ones, without plug-ins."""
    store, ours = ShardStore(folder), evaluation.subject.info.behaviour or Behaviour(logits=[])
    earlier = store.get("model", "behaviour")
    afresh = evaluation.options.overwrite and ((folder / _RECORDED).exists() or evaluation.protocol.plugin_code)
    if afresh or not (earlier and identity.same_behaviour(Behaviour(**earlier), ours)):
        shutil.rmtree(folder, ignore_errors=True)
        store.put("model", "behaviour", ours.model_dump())


def _finished(path: Path, evaluation: Evaluation) -> Record | None:
    Record.file_kind().require_replaceable(path)
    if evaluation.options.save_adversarial:
        counterexamples.folder_for(path)
    if not path.exists() or evaluation.options.overwrite:
        return None
    try:
        record = Record.load(path)
    except MuonbenchError as error:
        raise MuonbenchError(f"{error}. Pass --overwrite to replace it, or use another --out") from None
    causes = _differences(record, evaluation)
    if causes and (record.complete or causes != [identity.PLUGIN_CODE]):  # A plug-in that crashed may have been mended.
        raise MuonbenchError(
            f"{path} holds another record, which differs in its {'; '.join(causes)}. Pass --overwrite, or use another"
            " --out"
        )
    has_points = counterexamples.saved_folder(path, record) is not None
    if not record.complete or (evaluation.options.save_adversarial and not has_points):
        return None
    mark_current(path)
    return record


def _write_counterexamples(record: Record, evaluation: Evaluation, folder: Path) -> None:
    images = evaluation.data.images
    write_atomic(folder / counterexamples.OWNER, record.identity)
    for number, (threat, ids, points) in enumerate(evaluation.counterexamples()):
        content = {"ids": ids, "labels": images.labels[ids], "clean": images.take(ids), "adversarial": points}
        save_tensors(folder / f"{slug(threat.name)}-{number:05d}.safetensors", content, threat.to_header())


def _save(record: Record, evaluation: Evaluation, path: Path) -> None:
    with writing() as output:
        if evaluation.options.save_adversarial:
            folder = counterexamples.folder_for(path)
            record.counterexamples = folder.name
            _write_counterexamples(record, evaluation, output.folder(folder, counterexamples.COUNTEREXAMPLES))
        output.file(path, record.to_text(), Record.file_kind())
    mark_current(path)
