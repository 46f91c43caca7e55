"""The options of optimizers, objectives, architectures and adversaries go by their annotations."""

from typing import Literal

import pytest
import torch
from pydantic import PositiveFloat

from muonbench import MuonbenchError
from muonbench.plugins import resolve_options
from muonbench.training.plan import complete_recipe
from muonbench.training.run import resolve_recipe


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"objective": "trades", "objective_opt": {"beta": -1}}, "beta of trades cannot be -1"),
        ({"objective": "mart", "objective_opt": {"beta": float("nan")}}, "beta of mart cannot be nan"),
        ({"arch_opt": {"width": 2.5}}, "width of small-cnn cannot be 2.5"),
        ({"arch_opt": {"width": True}}, "takes a number"),
        ({"optimizer": "adamw", "opt": {"betas": 0.9}}, "betas of adamw"),
        ({"optimizer": "sam", "opt": {"nesterov": 0.5}}, "nesterov of sgd"),
        ({"opt": {"ns_steps": "many"}}, "ns_steps of muon"),
        ({"opt": {"ns_steps": "5"}}, "takes a number"),
        ({"adversary": "single-step", "adversary_opt": {"shares": [1, 0]}}, "shares of single-step"),
        ({"adversary": "few-step", "adversary_opt": {"l1_steps": 0}}, "l1_steps of few-step"),
    ],
)
def test_a_value_that_does_not_fit_is_refused_without_any_data(options, cause):
    with pytest.raises(MuonbenchError, match=cause):
        complete_recipe(resolve_recipe("demo", options))


def plug_in(
    count: int = 1,
    rate: PositiveFloat = 0.5,
    kind: Literal["a", "b"] = "a",
    sizes: tuple[int, ...] = (),
    name: str = "x",
    mislabelled: int = 0.5,
    tensor: torch.Tensor | None = None,
    plain=None,
):
    pass


def test_a_plug_in_gets_its_values_as_they_were_given():
    given = {"count": 1e3, "rate": 2, "kind": "b", "sizes": 3, "name": 5, "mislabelled": 0.7, "tensor": 1, "plain": "p"}
    resolved = resolve_options(plug_in, given, "mine")
    assert resolved == given and type(resolved["count"]) is type(resolved["rate"]) is int


@pytest.mark.parametrize("given", [{"rate": 0}, {"kind": "c"}, {"sizes": [1, 2.5]}, {"mislabelled": "high"}])
def test_a_plug_ins_annotations_are_held_to(given):
    with pytest.raises(MuonbenchError, match=f"{next(iter(given))} of mine"):
        resolve_options(plug_in, given, "mine")
