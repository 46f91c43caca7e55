"""Tiny models whose answers are exact under any small threat, as model folders, and their records.

Class 1 is bright and class 0 dark. `sturdy` goes by the mean, with so wide a margin that no small threat fools it.
`brittle` gets every image right too, by a margin that the least change undoes. `misleading` is `brittle` with its
gradients reversed.
"""

import shutil
from pathlib import Path
from unittest import mock
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from click.testing import CliRunner

from muonbench import MuonbenchError, Record, assert_robust
from muonbench.cli import main
from muonbench.errors import printable
from muonbench.formats.documents import validate
from muonbench.gate.thresholds import Thresholds
from tests.laws.features import SHAPE, is_worst_case, questions, size_of

IMAGES = 12
NETWORKS = """
import torch

class Misleading(torch.nn.Sequential):
    def forward(self, images):
        with torch.no_grad():
            twice = 2 * images
        return super().forward(twice - images)

def sound():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 2))

def misleading():
    return Misleading(*sound())
"""
PLUG_IN = """
from typing import ClassVar
import muonbench
from muonbench.data.images import Arrays
from muonbench.threats.base import Versions

@muonbench.register_threat("dimmed")
class Dimmed(muonbench.ThreatModel):
    worst_case: ClassVar[bool] = False

    def versions(self, data, data_dir):
        import torch
        pixels = data.images.take(torch.arange(len(data.images)))
        parts = {f"by/{step}": Arrays((pixels + step / 50).clamp(0, 1), data.images.labels) for step in (-1, 1)}
        return Versions("dimmed", parts)
"""


def over_questions(test):
    """Runs a test for each single feature and some pairs, and under -m slow for all the other pairs."""
    quick, others = questions()
    cases = [*quick, *(pytest.param(question, marks=pytest.mark.slow) for question in others)]
    return pytest.mark.parametrize("question", cases, ids=str)(test)


def run(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


def _images_and_weights():
    random = np.random.default_rng(0)
    labels = np.arange(IMAGES) % 2
    signs = 2.0 * labels[:, None] - 1
    direction = random.normal(0, 1, 64)
    direction += 0.005 - direction.mean()  # Nearly blind to the brightness, which a shift or a turn keeps.
    change = 0.3 * signs + random.uniform(-0.05, 0.05, (IMAGES, 64))
    change += (0.01 * signs - change @ direction[:, None]) * direction / (direction @ direction)
    weights = {"sturdy": (np.full(64, 10 / 64), 0.37), "brittle": (direction, 0.5)}
    return (0.5 + change).reshape(-1, *SHAPE).astype(np.float32), labels, weights


class World:
    def __init__(self, home):
        self.home = home
        self._records = {}
        self.images, self.labels, weights = _images_and_weights()
        np.savez(home / "images.npz", x=self.images, y=self.labels)
        (home / "networks.py").write_text(NETWORKS)
        (home / "plug_in.py").write_text(PLUG_IN)
        for name, (weight, level) in (weights | {"misleading": weights["brittle"]}).items():
            rows = torch.tensor(np.stack([0 * weight, weight]), dtype=torch.float32)
            torch.save({"1.weight": rows, "1.bias": -level * rows.sum(1)}, home / f"{name}.pt")
            source = f"{home / 'networks.py'}:{'misleading' if name == 'misleading' else 'sound'}"
            given = ["--weights", home / f"{name}.pt", "--dataset", home / "images.npz", "--trust-code"]
            radii = f"linf={size_of('linf')},l2={size_of('l2')}"
            result = run("import", source, *given, "--eps", radii, "--out", home / name)
            assert result.exit_code == 0, result.output

    def twin_of(self, model):
        return self.home / model.replace("misleading", "brittle")

    def attack(self, model, *flags, out):
        return run(
            "attack", self.home / model, "--trust-code", "--plugin", self.home / "plug_in.py", *flags, "--out", out
        )

    def record(self, model, question):
        """The path of the model's record, which a test must not change."""
        if (model, question) not in self._records:
            path = self.home / "records" / f"{len(self._records)}.json"
            result = self.attack(model, *question.attack_flags(self.twin_of(model)), "--save-adversarial", out=path)
            if result.exit_code == 2 and not is_worst_case(question.threat):
                pytest.skip(f"there are no such versions of these images: {result.stderr}")
            assert result.exit_code == 0, result.output
            self._records[model, question] = path
        return self._records[model, question]

    def copy(self, model, question, name):
        return Path(shutil.copy(self.record(model, question), name))

    def page(self, record, *flags):
        """The text of the verdict that the page opens with."""
        given = ["--trust-code", "--plugin", self.home / "plug_in.py", "--limit", 1]
        with mock.patch("muonbench.audit.show._examples_by_radius", _no_examples):
            result = run("show", record, *given, *flags, "--out", "page")
        if result.exit_code:
            return f"The gate refuses this record: {result.stderr}"
        return Path("page/index.html").read_text("utf-8").split('<p class="verdict">')[1].split("</p>")[0]


def _no_examples(reopened):
    """They take a search for each radius, and no law is about them."""
    from muonbench.audit.model_page import fooled_by_radius

    return [(threat, None) for norm in reopened.record.headline for threat in fooled_by_radius(reopened.record, norm)]


def _by_assertion(record, flags):
    options = main.commands["check"].make_context("check", [str(record), *map(str, flags)]).params
    given = {
        name: value for name, value in options.items() if name in Thresholds.model_fields and value not in (None, ())
    }
    thresholds = validate(Thresholds, given, "flags").model_dump(exclude_unset=True)
    floors = {name: f"{floor}%" for name, floor in thresholds.pop("min", {}).items()}
    try:
        assert_robust(record, thresholds.pop("baseline", None), **thresholds, **floors)
    except AssertionError:
        return "fail"
    except MuonbenchError:
        return "refused"
    return "pass"


def verdict(record, *flags, world=None):
    """`pass`, `fail` or `refused`, on which `check`, JUnit, `assert_robust` and any world's page must agree."""
    result = run("check", record, *flags, "--junit", "junit.xml")
    outcome = ("pass", "fail", "refused")[result.exit_code]
    assert _by_assertion(record, flags) == outcome, printable(result.output)
    assert (ElementTree.parse("junit.xml").find(".//failure") is None) == (outcome == "pass")
    if world:
        opening = world.page(record, *flags)
        said = {
            "fail": ["fails the gate"],
            "refused": ["gate refuses"],
            "pass": ["passes the gate", "meets its floors"],
        }
        assert [name for name, words in said.items() if any(each in opening for each in words)] == [outcome], opening
    return outcome


def edited(path, change, name="edited.json"):
    """A copy of the record at `path`, after `change` has had it."""
    record = Record.load(path)
    change(record)
    record.save(name)
    return Path(name)
