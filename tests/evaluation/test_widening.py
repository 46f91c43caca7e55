"""When the search goes further, and when it reports gradient masking."""

import pytest

from muonbench import evaluate
from muonbench.attacks.sentinel import Sentinel
from muonbench.evaluation.threat_ledger import ThreatLedger
from tests.evaluation.helpers import MODEL, Backward, X, Y
from tests.toys import RADII, Wrapped, exactly_robust

pytestmark = pytest.mark.usefixtures("brief")


@pytest.mark.parametrize(
    "options",
    [
        {"suite": "fast"},
        {"attacks": ["pgd:steps=10", "square"]},
        {"attacks": ["pgd:steps=10"], "surrogates": [MODEL]},
    ],
)
def test_misleading_gradients_are_reported_as_masking(options):
    result = evaluate(Wrapped(MODEL, lambda x: Backward.apply(x, -1.0)), X, Y, {"linf": 0.06}, **options)
    assert "masking" in result.record.flags and "masking" in result.warnings[0]
    assert result.robust["linf"].sum() <= exactly_robust(MODEL, X, Y, "linf", 0.06).sum() + 1


def test_misleading_gradients_are_reported_as_masking_in_l1():
    result = evaluate(Wrapped(MODEL, lambda x: Backward.apply(x, -1.0)), X, Y, {"l1": RADII["l1"]})
    assert "masking" in result.record.flags


def test_a_lone_lead_warns_once_square_breaks_what_apgd_left(monkeypatch):
    monkeypatch.setattr(Sentinel, "run", lambda self, arena: arena.masked[:1].fill_(True))
    record = evaluate(Wrapped(MODEL, lambda x: Backward.apply(x, -1.0)), X, Y, {"linf": 0.03}).record
    assert "1 of the 16" in record.notes[0] and record.flags == ["masking"] and "square broke" in record.warnings[0]


@pytest.mark.parametrize(
    ("samples", "leads", "falls", "warns"),
    [(20, 1, False, False), (20, 1, True, True), (20, 2, False, True), (4, 1, False, True)],
)
def test_any_lead_of_the_sentinel_escalates_and_only_a_lone_one_is_excused(samples, leads, falls, warns, monkeypatch):
    def lead(self, arena):
        arena.masked[:leads], arena.fooled[:leads] = True, falls

    escalated = []
    monkeypatch.setattr(Sentinel, "run", lead)
    monkeypatch.setattr(ThreatLedger, "top_up", lambda self, name, attack, among: escalated.append(name))
    record = evaluate(MODEL, X[:samples], Y[:samples], {"linf": 1e-4}).record
    assert escalated == ["apgd", "square", "reference-square"]
    assert record.unreliable == warns and "escalated" in (record.warnings if warns else record.notes)[0]
