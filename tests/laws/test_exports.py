"""Laws 5 and 6 for `export`, `import` and `--init`: what is known of a model travels, and an output harms nothing."""

import errno
import json
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from muonbench import evaluate, load_model, outputs
from muonbench.formats.export import FORMAT
from muonbench.formats.manifest import Manifest
from muonbench.store import file_digest
from tests.importing.toys import ATTACK, IMPORT, TRAIN, bright_pixel, folders, percent, pixel_model, save
from tests.toys import ROOT, blobs, contents

pytestmark = pytest.mark.filterwarnings("ignore")

NAMES = ["good", "scratch", "dent"]
HOW_IT_IS_BUILT = {"name", "architecture", "architecture_options", "code", "single_output", "new_head", "parameters"}
HOW_IT_IS_BUILT |= {"weights_sha256", "environment", "exported_from", "preprocessing"}
"""Every other field of a manifest must travel, and so must any that is added later."""
INNER_GRAPHS = """
import torch
class Net(torch.nn.Linear):
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            logits = super().forward(x.flatten(1))
        return torch.cond(x.sum() > 0, lambda each: each.tanh(), lambda each: each.sin(), (logits,))
def build():
    return Net(48, 3)
"""


def manifest(folder):
    return Manifest.load(Path(folder, "manifest.json"))


def known(folder):
    return manifest(folder).model_dump(exclude=HOW_IT_IS_BUILT)


@pytest.fixture
def imported(cli):
    """The model `m`, with names that are not sorted, a crop, radii, a citation and a warning."""
    weights = pixel_model(3)
    torch.save({"model": weights, "ema": {name: 2 * tensor for name, tensor in weights.items()}}, "w.pt")
    for split, start in (("train", 0), ("test", 50)):
        for label, name in enumerate(NAMES):
            for number in range(start, start + 8):
                framed = np.pad(bright_pixel(label, number), ((2, 2), (2, 2), (0, 0)))
                save(framed, f"photos/{split}/{name}/{number}.png")
    flags = ["--image-size", 4, "--crop-fraction", 0.5, "--class-names", ",".join(NAMES), "--mean", 0.1, "--std", 0.5]
    result = cli(*IMPORT, *flags, "--dataset", "photos", "--extra-data", "--title", "Dents", "--out", "m")
    assert percent(result) == 100 and manifest("m").flags == ["weights"]
    return "m"


@pytest.fixture
def exported(imported, cli):
    """The run `run` from `m`, and its export, which has been moved without its side file."""
    cli("train", "--init", imported, *TRAIN, "--out", "run")
    cli("export", "run", "--trust-code", "--out", "e.pt2")
    return Path("e.pt2").rename("moved.pt2")


def test_what_is_known_travels_through_init_export_and_import(exported, cli):
    trained = manifest("run/best")
    assert (trained.flags, trained.warnings) == (["weights"], manifest("m").warnings)
    assert trained.extra_data and trained.class_names == NAMES and set(manifest("m").notes) <= set(trained.notes)
    for _ in range(2):
        result = cli("import", exported, "--trust-code", "--overwrite", "--out", "again")
    assert percent(result) == 100 and "Crop: from the export's description" in result.stdout
    assert known("again") == known("run/best")
    assert manifest("again").preprocessing == trained.preprocessing.model_copy(update={"mean": [0.0], "std": [1.0]})
    record = json.loads(cli("attack", "again", "--dataset", "photos/train", *ATTACK).stdout)
    assert {"leak", "weights"} <= set(record["flags"]) and record["clean_accuracy"] == 1


def test_evaluate_and_init_read_an_export(exported, cli):
    seen = np.stack([bright_pixel(label) for label in range(3)]).transpose(0, 3, 1, 2) / 255
    record = evaluate(exported, seen, [0, 1, 2], {"linf": 0.01}, attacks=["pgd:steps=1"], trust_code=True).record
    assert record.flags == ["weights"] and record.model.extra_data and record.data.class_names == NAMES
    shutil.copytree("photos/test", "fresh")
    cli("train", "--init", exported, "--dataset", "fresh", *TRAIN, "--out", "further")
    record = json.loads(cli("attack", "further/last", "--dataset", "photos/train", *ATTACK).stdout)
    assert {"leak", "weights"} <= set(record["flags"]) and record["clean_accuracy"] == 1


def test_an_export_knows_its_training_images_in_evaluate(toy_run, cli):
    cli("export", toy_run.path, "--out", "e.pt2")
    x, y = blobs(288, 0)
    result = evaluate("e.pt2", x[:9] / 255, y[:9], {"linf": 0.01}, attacks=["pgd:steps=1"], trust_code=True)
    assert result.record.flags == ["leak"]


def test_training_ends_only_the_flag_for_random_weights(cli):
    pixel_model(3)
    cli("import", "net.py:build", "--trust-code", "--image-size", 4, "--out", "m")
    cli("export", "m", "--trust-code", "--out", "e.pt2")
    cli("import", "e.pt2", "--trust-code", "--out", "again")
    cli("train", "--init", "again", "--dataset", folders("p", NAMES), *TRAIN, "--out", "run")
    assert manifest("again").flags == ["untrained"] and "untrained" not in manifest("run/best").flags
    assert manifest("run/best").warnings[0].startswith("Before it was trained: ")


def as_before_version_4(path):
    """Takes the description out of an export, and gives its side file the new hash."""
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist() if not name.endswith(FORMAT)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    side = Path(f"{path}.json")
    side.write_text(json.dumps(json.loads(side.read_text()) | {"file_sha256": file_digest(Path(path))}))


def test_an_older_export_is_read_as_far_as_its_side_file_goes_and_can_be_replaced(imported, cli):
    cli("export", imported, "--trust-code", "--out", "e.pt2")
    as_before_version_4("e.pt2")
    words = ["import", "e.pt2", "--trust-code", "--dataset", "photos", "--overwrite", "--out", "again"]
    result = cli(*words)
    assert percent(result) == 100 and "a leak can't be found" in result.stdout
    side = Path("e.pt2.json")
    original = side.read_text()
    side.write_text(json.dumps(json.loads(original) | {"file_sha256": "0"}))
    assert "describes another file" in cli(*words).stderr and manifest("again").flags == ["preprocessing"]
    side.write_text(original)
    cli("export", imported, "--trust-code", "--out", "e.pt2")


@pytest.mark.parametrize("out", ["e.pt2", "e.onnx"])
def test_no_part_of_an_export_names_a_private_folder(out, cli, tmp_path):
    pytest.importorskip("onnxscript")
    weights = pixel_model(3)
    torch.save({name[2:]: tensor for name, tensor in weights.items()}, "w.pt")
    Path("net.py").write_text(INNER_GRAPHS)
    data = folders(tmp_path / "Ada Lovelace" / "p", NAMES)
    cli(*IMPORT, "--weights", tmp_path / "w.pt", "--dataset", data, "--class-names", ",".join(NAMES), "--out", "m")
    cli("export", tmp_path / "m", "--trust-code", "--out", out)
    for private in (tmp_path, ROOT, sys.prefix, "Ada Lovelace"):
        assert str(private).encode() not in Path(out).read_bytes() + Path(f"{out}.json").read_bytes()
    if out.endswith(".onnx"):
        (entry,) = pytest.importorskip("onnx").load(out).metadata_props
        assert entry.key == FORMAT and json.loads(entry.value)["manifest"]["class_names"] == NAMES


def test_a_path_that_the_model_puts_into_its_graph_is_refused(cli, refused):
    pixel_model(3)
    check = "lambda _, inputs: torch._assert_async(inputs[0].sum() > -1, __file__)"
    Path("net.py").write_text(
        Path("net.py").read_text().replace("def build", "def plain")
        + f"import torch\ndef build():\n    network = plain()\n    network.register_forward_pre_hook({check})\n"
        + "    return network"
    )
    cli(*IMPORT, "--image-size", 4, "--out", "m")
    refused("would name your folder", "export", "m", "--trust-code", "--out", "e.pt2")
    assert not Path("e.pt2").exists()


@pytest.mark.parametrize("room", [0, 1])
def test_a_disk_that_fills_changes_nothing_and_the_rerun_works(room, toy_run, cli, refused, monkeypatch):
    write, written = outputs.write_synced, []

    def fills(path, content):
        written.append(path)
        if len(written) > room:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, content)

    for _ in range(2):
        before = contents(".")
        written.clear()
        with monkeypatch.context() as patch:
            patch.setattr(outputs, "write_synced", fills)
            refused("No space left", "export", toy_run.path, "--out", "e.pt2")
        assert contents(".") == before
        cli("export", toy_run.path, "--out", "e.pt2")


def test_an_export_whose_side_file_is_gone_or_stale_is_replaced(toy_run, cli):
    for lose in (lambda side: None, Path.unlink, lambda side: side.write_text(f'{{"format": "{FORMAT}"}}')):
        lose(Path("e.pt2.json"))
        cli("export", toy_run.path, "--out", "e.pt2")
    assert json.loads(Path("e.pt2.json").read_text())["classes"] == 4


@pytest.mark.parametrize("changed", ["p", "more"])
@pytest.mark.parametrize("version", [3, 4])
def test_other_pixels_under_the_same_names_and_sizes_are_another_run(changed, version, cli, refused):
    pixel_model(3)
    for root in ("p", "more"):
        folders(root, NAMES, suffix="bmp", start=len(root) * 10)
    words = ["train", "--arch", "net.py:build", "--image-size", 4, "--dataset", "p", "--extra-data", "more", *TRAIN]
    cli(*words, "--out", "run")
    if version == 3:
        stored = json.loads(Path("run/run.json").read_text())
        del stored["files_sha256"]
        Path("run/run.json").write_text(json.dumps(stored | {"version": 3}))
    assert "already done" in cli(*words, "--out", "run").stderr
    save(bright_pixel(0, 99), next(Path(changed, "good").iterdir()))
    refused("other training images", *words, "--out", "run")


@pytest.mark.parametrize("out", ["e.pt2", pytest.param("e.onnx", marks=pytest.mark.slow)])
@pytest.mark.parametrize("convert", [torch.jit.script, lambda net: torch.jit.trace(net, torch.rand(2, 3, 4, 4))])
def test_a_torchscript_model_is_hardened_and_exported(convert, out, cli):
    layers = [torch.nn.Conv2d(3, 2, 3), torch.nn.BatchNorm2d(2), torch.nn.Flatten(), torch.nn.Linear(8, 3)]
    torch.jit.save(convert(torch.nn.Sequential(*layers).eval()), "script.pt")
    trained = cli("train", "--init", "script.pt", "--dataset", folders("p", NAMES), *TRAIN, "--out", "run")
    assert "will refuse" not in trained.stderr
    cli("export", "run", "--trust-code", "--out", out)
    if out.endswith(".pt2"):
        x = torch.rand(7, 3, 4, 4)
        assert torch.allclose(torch.export.load(out).module()(x), load_model("run", trust_code=True)(x), atol=1e-5)


def test_torchscript_that_cannot_be_converted_is_named_before_the_training(cli, refused):
    class Loops(torch.nn.Linear):
        def forward(self, x):
            while bool(x.max() > 0.5):
                x = x / 2
            return torch.nn.functional.linear(x.flatten(1), self.weight, self.bias)

    torch.jit.save(torch.jit.script(Loops(48, 3)), "script.pt")
    said = cli("train", "--init", "script.pt", "--dataset", folders("p", NAMES), *TRAIN, "--out", "run").stderr
    assert said.index("is TorchScript that torch can't convert") < said.index("Epoch 1")
    refused("is TorchScript", "export", "run", "--trust-code", "--out", "e.pt2")
