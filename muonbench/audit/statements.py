"""What a record says about its own protocol, model and data, held against what `verify` finds itself."""

from collections.abc import Iterator

from muonbench.attacks.autoattack import AutoAttack
from muonbench.audit.reopened import Reopened
from muonbench.data.catalog import DATASETS
from muonbench.evaluation.engine import REVISION
from muonbench.evaluation.suites import SUITES
from muonbench.formats.record import Record
from muonbench.gate.verdicts import Check


def _about_the_protocol(record: Record) -> Iterator[str]:
    protocol = record.protocol
    if protocol.revision > REVISION:
        yield f"its attacks are of revision {protocol.revision}, which this muonbench does not have"
    if protocol.suite not in (*SUITES, "custom"):
        yield f"there is no suite {protocol.suite!r}"
    elif protocol.suite != "custom" and protocol.access != "gradients":
        if protocol.attacks.get(f"{protocol.access}-only", {}).get("queries") != protocol.queries:
            yield f"it lacks the attack {protocol.access}-only with its budget of queries"
    elif protocol.suite != "custom":
        for name, options in SUITES[protocol.suite].describe().items():
            if name not in protocol.attacks or (protocol.revision == REVISION and protocol.attacks[name] != options):
                yield f"the suite {protocol.suite} has the attack {name}, which the record lacks"
    searched = (each for each in record.outcomes if each.survived and (each.threat.radius or each.options is not None))
    for entry in searched:
        ran = {(stage.attack, stage.name) for stage in entry.stages if stage.status == "ran"}
        if not ran:
            yield f"no attack ran under {entry.threat}"
        if unknown := set(entry.attacks) - set(protocol.attacks):
            yield f"it has survivors of {min(unknown)}, which is not among its attacks"
        whole = {("autoattack", stage.name) for stage in AutoAttack().stages()} <= ran and "autoattack" in entry.attacks
        if protocol.autoattack and entry.threat.is_ball and not whole:
            yield f"it claims AutoAttack, whose four attacks did not all run under {entry.threat}"


def _about_the_subject(reopened: Reopened) -> Iterator[str]:
    record = reopened.record
    data = reopened.data
    ours = reopened.subject.info
    if record.data.labels not in (None, data.images.labels.tolist()):
        yield "its labels are not those of the images"
    if record.data.name != data.name and {record.data.name, data.name} <= set(DATASETS):
        yield f"its images are of {data.name}, not of {record.data.name}"
    if record.protocol.access != (access := reopened.evaluation.protocol.access):
        yield f"the model gives {access}, and not {record.protocol.access}"
    if ours.extra_data and not record.model.extra_data:
        yield "the model's manifest says that it was trained with extra data"
    if record.model.parameters not in (0, ours.parameters):
        yield f"the model has {ours.parameters:,} parameters"


def _about_the_predicted_classes(reopened: Reopened, classes: int) -> Iterator[str]:
    """This needs no counterexamples: each class must be an answer of the model that counts as a break."""
    record = reopened.record
    criterion = record.protocol.criterion
    labels = reopened.data.images.labels.tolist()
    for entry in record.outcomes:
        if entry.predicted is not None and len(entry.predicted) != entry.fooled.bit_count():
            yield f"it has not one predicted class for each fooled image under {entry.threat}"
        stated = entry.predicted_by_sample.items()
        if not all(answer < classes and criterion.counts(labels[sample], answer) for sample, answer in stated):
            yield f"a predicted class under {entry.threat} is no mistake that the model can make"


def check_statements(reopened: Reopened, classes: int) -> Check:
    """`classes` is the number of the model's outputs."""
    found = [
        *_about_the_protocol(reopened.record),
        *_about_the_subject(reopened),
        *_about_the_predicted_classes(reopened, classes),
    ]
    if false := list(dict.fromkeys(found)):
        return Check("statements", "fail", f"The record misstates what was done: {'; '.join(false)}.")
    return Check("statements", "pass", "The record's suite, attacks and labels are what it says.")
