"""Law 5: what is known of a model goes into every record. `test_exports.py` follows it through export and import."""

import shutil

from muonbench import Record
from muonbench.formats.manifest import MANIFEST, Manifest
from tests.laws.world import over_questions, verdict


def check_law_5(world, question):
    path = world.record("misleading", question)
    record = Record.load(path)
    assert Record.load(world.record("sturdy", question)).unreliable_flags == []
    if "twin" in question.options:  # The twin's gradients are true, and so is the figure.
        assert all(entry.survived == 0 for entry in record.outcomes)
    else:
        assert "masking" in record.flags
        assert verdict(path, "--min", "clean=1", *question.gate_flags()) == "fail"


@over_questions
def test_wrong_gradients_are_flagged_and_sound_ones_are_not(question, world):
    check_law_5(world, question)


@over_questions
def test_what_the_manifest_knows_is_in_the_record(question, world, tmp_path):
    world.record("brittle", question)  # Skips a threat that these images can't have.
    folder = shutil.copytree(world.home / "brittle", tmp_path / "doubted")
    known = {"flags": ["untrained"], "warnings": ["A doubt."], "notes": ["A choice."], "class_names": ["0", "1"]}
    Manifest.load(folder / MANIFEST).model_copy(update=known | {"extra_data": True}).save(folder / MANIFEST)
    assert world.attack(folder, *question.attack_flags(folder), "--samples", 1, out="r.json").exit_code == 0
    record = Record.load("r.json")
    assert "untrained" in record.flags and "A doubt." in record.warnings and "A choice." in record.notes
    assert record.model.extra_data and record.data.class_names == ["0", "1"]
