"""When bf16 is chosen, and that it costs no verdict. Processors without the instructions emulate it here."""

import pytest
import torch

from muonbench import Attack, Record, evaluate
from muonbench.arena.losses import margin
from muonbench.runtime.device import Runtime
from tests.toys import RADII, exactly_robust, labelled, linear


@pytest.fixture
def processor(monkeypatch):
    def set_bf16(native):
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})

    return set_bf16


@pytest.mark.parametrize(("native", "precision"), [(True, "bf16"), (False, "fp32")])
def test_auto_follows_the_processor(native, precision, processor):
    processor(native)
    assert Runtime.choose("cpu").precision == precision
    assert Runtime.choose("cpu", "fp32").precision == "fp32"


@pytest.mark.parametrize("norm", RADII)
@pytest.mark.parametrize("offset", [0.0, 10.0])
def test_close_calls_get_the_exact_verdict_in_bf16(norm, offset):
    """Each radius lies just beyond the nearest counterexample of one image. An offset makes the logits coarser."""
    model = linear()
    model[1].bias.data += offset
    x, y = labelled(model, 16)
    for image in range(4):
        low, high = 0.0, 10 * RADII[norm]
        while high - low > 1e-4 * high:
            middle = (low + high) / 2
            low, high = (middle, high) if exactly_robust(model, x[[image]], y[[image]], norm, middle) else (low, middle)
        result = evaluate(model, x, y, {norm: 1.001 * high}, attacks=["race"], precision="bf16")
        assert result.record.environment["precision"] == "bf16" and not result.robust[norm][image]


@pytest.mark.parametrize("norm", RADII)
def test_the_lowest_margins_of_a_search_in_bf16_are_those_of_fp32(norm):
    """Rounding would put some of them below what any point in the ball has."""
    model, seen = linear(2), []

    class Reader(Attack):
        def run(self, arena):
            away = (model[1].weight[1 - arena.labels] - model[1].weight[arena.labels]).detach()
            worst = arena.norm.vertex(arena.x, away, arena.radius)
            seen.append((arena.lowest_margin.clone(), margin(arena.model.true_logits(worst), arena.labels)))
            return worst

    evaluate(model, *labelled(model, 40), {norm: RADII[norm] / 4}, attacks=["race", Reader()], precision="bf16")
    lowest, exact = (torch.cat(each) for each in zip(*seen, strict=True))
    lowest, exact = lowest[exact > 0], exact[exact > 0]
    assert len(exact) > 10 and (lowest >= exact - 1e-5).all() and (lowest <= exact + 0.01).all()


def test_only_an_attack_that_tolerates_bf16_searches_in_it():
    errors = {}

    class Plain(Attack):
        def run(self, arena):
            errors[self.tolerates_bf16] = (arena.clean_logits() - arena.model.true_logits(arena.x)).abs().max()
            return arena.x

    class Tolerant(Plain):
        tolerates_bf16 = True

    evaluate(linear(), *labelled(linear(), 8), {"linf": 0.01}, attacks=[Plain(), Tolerant()], precision="bf16")
    assert errors[False] < 1e-5 < errors[True]


@pytest.mark.parametrize("first", [True, False])
def test_a_record_is_done_on_every_processor(first, processor, cli, toy_run):
    words = ("attack", toy_run.best, "--attack", "race", "--samples", 8, "--out", "r.json")
    processor(first)
    cli(*words)
    processor(not first)
    assert "already done" in cli(*words).stderr


def test_a_bf16_record_does_not_answer_a_demand_for_fp32(processor, cli, refused, toy_run):
    words = ("attack", toy_run.best, "--attack", "race", "--samples", 8, "--out", "r.json")
    processor(True)
    cli(*words)
    refused("a search in bf16", *words, "--precision", "fp32")
    cli(*words, "--precision", "fp32", "--overwrite")
    assert Record.load("r.json").environment["precision"] == "fp32"
