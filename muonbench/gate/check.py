"""The gate: does a record meet its floors, and is it as robust as its baseline?"""

import logging
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from muonbench.errors import MuonbenchError, printable
from muonbench.formats.documents import validate
from muonbench.formats.record import Record
from muonbench.formats.superseded import require_current
from muonbench.gate import baselines
from muonbench.gate.comparison import compare
from muonbench.gate.floors import Floors
from muonbench.gate.thresholds import ALLOWANCES, Thresholds, project_thresholds
from muonbench.gate.verdicts import Check, Verdict

log = logging.getLogger(__name__)


def _trust(record: Record, accepted: list[str]) -> Check:
    if flags := baselines.unaccepted_flags(record, accepted):
        message = f"The evaluation is unreliable ({', '.join(flags)}). {' '.join(record.warnings)}"
        return Check("trust", "fail", message, topic="trust")
    if record.unreliable:
        doubt = f"It is unreliable ({', '.join(record.unreliable_flags)}), which you have accepted."
    elif record.tested_for_masking:
        doubt = "No sign of gradient masking."
    else:
        doubt = "Gradient masking was not tested by an attack without gradients."
    threats = ", ".join([*map(str, record.all_threats), *record.restrictions])
    return Check("trust", "pass", f"The evaluation is complete, under {threats}. {doubt}", topic="trust")


def _require_complete(record: Record, role: str) -> None:
    if not record.complete:
        raise MuonbenchError(f"the {role} is incomplete: some samples errored or were not tried. Attack again")


def _require_thresholds(thresholds: Thresholds, has_baseline: bool) -> None:
    if not has_baseline and thresholds.model_fields_set & ALLOWANCES:
        raise MuonbenchError("an allowed drop needs a baseline to compare with: give --baseline")
    if not (has_baseline or thresholds.has_floors):
        raise MuonbenchError(
            "there is no threshold to hold the record to. Give a floor, as in --min union=35, or a --baseline, or set"
            " them under [tool.muonbench] in pyproject.toml"
        )


def judge(record: Record, baseline: Record | None, thresholds: Thresholds) -> Verdict:
    """The one verdict of `check`, `assert_robust` and the model's page."""
    _require_complete(record, "record")
    _require_thresholds(thresholds, has_baseline=baseline is not None)
    floors = Floors(record, thresholds, has_baseline=baseline is not None)
    trust = _trust(record, thresholds.accept)
    checks = [trust, *floors.checks()]
    warnings = [*(record.warnings if trust.status == "pass" else ()), *floors.warnings()]
    flags = record.unreliable_flags
    if baseline:
        _require_complete(baseline, "baseline")
        baselines.require_usable(record, baseline, thresholds)
        checks += [difference.as_check(record) for difference in compare(record, baseline, thresholds)]
        warnings += baselines.warnings_about(baseline, record)
        flags += baseline.unreliable_flags
    accepted = sorted(set(flags).intersection(thresholds.accept))
    return Verdict(record.model.name, checks, thresholds.strict, warnings, accepted=accepted)


def _next_step(verdict: Verdict, path: Path | None, baseline: Path | None, flags: list[str]) -> str:
    """`flags` give the page the thresholds that it would not find in pyproject.toml."""
    if any(check.topic == "trust" for check in verdict.failures):
        return "Follow the warning above, and attack again with --overwrite. To gate it as it is, give --accept FLAG."
    record = str(path or "RECORD")
    earlier = str(baseline or "BASELINE")
    against = ["--baseline", earlier] if any(check.topic == "baseline" for check in verdict.checks) else []
    advice = f"See what broke: `{shlex.join(['muonbench', 'show', record, *against, *flags, '--out', 'broken'])}`."
    if any(check.topic == "baseline" for check in verdict.failures):
        advice += f" To accept this result as the new baseline, copy {shlex.quote(record)} over {shlex.quote(earlier)}."
    return advice


def _opened(source: Any) -> Record:
    return Record.load(source) if isinstance(source, str | Path) else getattr(source, "record", source)


def run_gate(result: Any, given: Thresholds, baseline: Any = None, project: bool = True) -> Verdict:
    """`result` is a record, its path, or what `evaluate` returned. `baseline` is one that has no path."""
    path = Path(result) if isinstance(result, str | Path) else None
    if path:
        require_current(path)
    thresholds = given.over(project_thresholds(path)) if project else given
    baseline_path = None if baseline else thresholds.baseline
    source = baseline or baseline_path
    verdict = judge(_opened(result), _opened(source) if source else None, thresholds)
    if not verdict.failures:
        return verdict
    return replace(verdict, next_step=_next_step(verdict, path, baseline_path, given.as_flags()))


def assert_robust(
    result: Any,
    baseline: Any = None,
    *,
    max_drop: float | None = None,
    max_shrink: float | None = None,
    strict: bool | None = None,
    eps: Mapping[str, Any] | None = None,
    min_distance: Mapping[str, Any] | None = None,
    suite: str | None = None,
    queries: int | None = None,
    mask: Any = None,
    errors: Any = None,
    accept: str | Iterable[str] | None = None,
    project: bool = True,
    **floors: float,
) -> None:
    """`muonbench check` for a test: `assert_robust(result, "baseline.json", union=35)`, with floors in percent.

    `result` and `baseline` are each what `evaluate` returned, a record, or a record's path. The keywords are the
    options of `check`. Those that are not given come from `[tool.muonbench]` in pyproject.toml, unless `project` is
    False. What `check` prints as a warning goes to the `muonbench` logger.
    """
    __tracebackhide__ = True
    given: dict[str, object] = {
        "min": floors,
        "strict": strict,
        "eps": eps,
        "min_distance": min_distance,
        "max_drop": max_drop,
        "max_shrink": max_shrink,
        "suite": suite,
        "queries": queries,
        "errors": errors,
        "accept": accept,
    }
    if isinstance(baseline, str | Path):
        given["baseline"] = baseline or None  # An unset variable gives an empty text.
        baseline = None
    given = {name: value for name, value in given.items() if value not in (None, {})}
    if mask is not None:
        given["mask"] = mask
    verdict = run_gate(result, validate(Thresholds, given, "assert_robust"), baseline, project)
    for warning in verdict.warnings:
        log.warning("%s", printable(warning))
    if verdict.accepted:
        log.warning("%s", printable(f"{verdict.model}: {verdict.result}."))
    if verdict.failures:
        lines = [*(check.text for check in verdict.failures), *verdict.warnings, verdict.next_step]
        raise AssertionError("\n".join(map(printable, lines)))
