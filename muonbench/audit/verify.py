"""`muonbench verify`: is a record that someone else made true of this model?"""

import secrets
from collections.abc import Collection
from pathlib import Path

from muonbench.audit.curves import check_curves
from muonbench.audit.options import VerifyOptions
from muonbench.audit.reopened import Reopened
from muonbench.audit.replay import check_averages, check_certificates, check_clean_images, check_counterexamples
from muonbench.audit.statements import check_statements
from muonbench.audit.survivors import check_survivors
from muonbench.errors import Contradictory, MuonbenchError
from muonbench.evaluation.engine import REVISION
from muonbench.findings import Findings
from muonbench.formats.outcomes import Average
from muonbench.formats.record import UNRELIABLE, Record
from muonbench.gate.verdicts import Check, Verdict
from muonbench.runtime.device import Runtime

_LEAST_EOT = 20


def _probe(reopened: Reopened) -> tuple[int, Findings, list[Average]]:
    """The model's number of outputs, what the checks on it find, and its averages.

    This also settles whether the model gets any allowance for randomness.
    """
    evaluation = reopened.evaluation
    with evaluation.prepared() as (runner, classes, findings):
        evaluation.classify(runner, classes, findings)
        averages = [evaluation.average(runner, threat)[0] for threat in evaluation.versions]
    behaviour = reopened.subject.info.behaviour
    is_randomised = bool(behaviour and behaviour.spread)
    reopened.eot = max(reopened.eot, _LEAST_EOT) if is_randomised and reopened.eot else None
    return classes, findings, averages


def _check_flags(record: Record, findings: Findings, probed: Collection[str]) -> Check:
    """`probed` are the flags from before the attacks. A sample of the survivors is too small to settle any other."""
    lacking = UNRELIABLE.intersection(findings.flags) - set(record.flags)
    if not lacking:
        return Check("flags", "pass", "The record has every flag that these attacks raise.")
    message = f"These attacks raise the flags {', '.join(sorted(lacking))}, which the record lacks."
    if lacking.isdisjoint(probed):
        return Check("flags", "inconclusive", f"{message} A larger --samples may settle it.")
    return Check("flags", "fail", message)


def _checks(reopened: Reopened, options: VerifyOptions) -> list[Check]:
    record = reopened.record
    classes, findings, averages = _probe(reopened)
    probed = list(findings.flags)
    same = f"The model and the {record.samples:,} images are the record's. Seed: {options.seed}."
    checks = [
        Check("identity", "pass", same),
        check_statements(reopened, classes),
        check_clean_images(reopened),
        *check_counterexamples(reopened),
        *check_averages(reopened, averages),
        *check_certificates(reopened),
        *check_survivors(reopened, options, findings),
        *check_curves(reopened, options),
    ]
    if record.protocol.gradients_from and not reopened.twin:
        advice = "The record took its gradients from a twin, and these attacks had none. Give --gradients-from."
        return [*checks, Check("gradients", "inconclusive", advice)]
    return [*checks, _check_flags(record, findings, probed)]


def verify(path: Path, options: VerifyOptions, runtime: Runtime) -> Verdict:
    try:
        record = Record.load(path)
    except Contradictory as error:
        contradiction = Check("record", "fail", f"The record contradicts itself: {error}.")
        return Verdict(path.name, [contradiction], command="verify")
    if not record.complete:
        raise MuonbenchError(f"{path} is incomplete: some samples errored or were not tried. Attack again")
    if options.seed is None:
        options = options.model_copy(update={"seed": secrets.randbits(32)})
    checks = _checks(Reopened(path, record, options, runtime), options)
    warnings = list(record.warnings)
    if record.protocol.revision < REVISION:
        warnings.append("The attacks have got stronger since the record was made, so a failure may be an honest one.")
    return Verdict(record.model.name, checks, warnings=warnings, command="verify")
