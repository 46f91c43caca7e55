"""Law 6: an output replaces only what that command wrote, takes a lock, appears whole, and holds no private path."""

import errno
import os
import re
import shutil
import threading
from contextlib import suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

from muonbench import outputs
from muonbench.cli import main
from tests.laws.features import Question
from tests.laws.world import World, over_questions, run
from tests.toys import contents

PRIVATE = "Secret Client/Project [X] & Co"


def writers(world, model="brittle", record="r.json"):
    """By name: the words of a command, and the path that it writes in the folder `out`."""
    folder = world.home / model
    figures = ["report", record, "--figures", "out", "--figure-format"]
    weights = ["--weights", world.home / f"{model}.pt", "--dataset", world.home / "images.npz", "--overwrite"]
    return {
        "attack": (
            ["attack", folder, "--trust-code", "--save-adversarial", "--overwrite", "--out", "out/a.json"],
            "a.json",
        ),
        "check": (["check", record, "--min", "clean=1", "--junit", "out/junit.xml"], "junit.xml"),
        "show": (["show", record, "--trust-code", "--limit", 2, "--out", "out"], "index.html"),
        "export": (["export", folder, "--trust-code", "--out", "out/m.pt2"], "m.pt2"),
        "import": (["import", f"{world.home}/networks.py:sound", "--trust-code", *weights, "--out", "out/m"], "m"),
        **{
            f"report {name}": (["report", record, "--out", f"out/{name}"], name)
            for name in ("r.md", "r.html", "r.tex", "r.csv", "r.json")
        },
        **{f"report {form}": ([*figures, form], f"counterexamples-1.{form}") for form in ("png", "pdf", "svg")},
    }


WRITERS = [
    *("attack", "check", "show", "export", "import"),
    *(f"report {name}" for name in ("r.md", "r.html", "r.tex", "r.csv", "r.json", "png", "pdf", "svg")),
]
WITH_A_FOLDER_OF_THEIR_OWN = {"train", "sweep", "demo"}
"""They hold its lock for hours and resume in it; `test_store.py` and the tests of training cover that."""
WRITING_NOTHING = {"verify", "inspect", "list", "doctor"}


def test_every_command_is_accounted_for():
    assert {name.split()[0] for name in WRITERS} | WITH_A_FOLDER_OF_THEIR_OWN | WRITING_NOTHING == set(main.commands)


@pytest.fixture
def record(world):
    source = world.record("brittle", Question())
    shutil.copytree(source.with_suffix(".adversarial"), source.with_suffix(".adversarial").name)
    Path("out").mkdir()
    return shutil.copy(source, "r.json")


def users_file(path):
    """Of the same format as ours, and as like ours as a user's may well be."""
    if path.suffix in (".png", ".pdf", ".svg"):
        Figure((1, 1)).savefig(path, dpi=150)
        return
    texts = {
        ".md": "![badge](badge.svg)\n\n## Results\n\n| A |\n|:--|\n",
        ".tex": "\\begin{table}\n\\centering\\small\n\\caption{Mine}\n\\label{tab:mine}\n",
        ".html": '<link rel="icon" href="data:,"><h1>Mine</h1>',
        ".xml": '<testsuites><testsuite name="pytest"><testcase classname="muonbench"/></testsuite></testsuites>',
    }
    path.write_text(texts.get(path.suffix, '{"name": "mine"}'))


def check_users_file_is_kept(world, writer):
    words, name = writers(world)[writer]
    users_file(Path("out", name))
    before = contents("out")
    assert run(*words).exit_code == 2
    assert contents("out") == before


@pytest.mark.parametrize("writer", WRITERS)
def test_a_users_file_is_kept_and_our_own_is_replaced(writer, world, record):
    check_users_file_is_kept(world, writer)
    words, name = writers(world)[writer]
    Path("out", name).unlink()
    assert [run(*words).exit_code for _ in range(2)] == [0, 0]
    assert not [path for path in Path("out").rglob("*") if path.suffix in (".partial", ".old")]


def test_a_report_does_not_replace_a_models_page(world, record):
    run(*writers(world)["show"][0])
    assert run("report", record, "--out", "out/index.html").exit_code == 2


def check_users_files_inside_are_kept(world, writer):
    words, _ = writers(world)[writer]
    assert run(*words).exit_code == 0
    folders = [path for path in Path("out").iterdir() if path.is_dir() and not path.name.startswith(".")]
    mine = [folder / name for folder in folders for name in ("notes.txt", "3-mine-linf.png", "deeper/notes.txt")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    assert run(*words).exit_code == (2 if writer == "attack" else 0)
    assert mine and all(path.is_file() and path.read_text() == "mine" for path in mine)


@pytest.mark.parametrize("writer", ["attack", "show", "import"])
def test_a_users_files_inside_our_folder_are_kept(writer, world, record):
    check_users_files_inside_are_kept(world, writer)


def test_an_image_of_ours_that_the_user_has_drawn_on_is_kept(world, record):
    words, _ = writers(world)["show"]
    run(*words)
    first, second = sorted(Path("out/counterexamples").glob("*.png"))
    second.write_bytes(b"annotated")
    assert run(*words).exit_code == 2
    assert run(*words, "--limit", 1).exit_code == 0
    assert second.read_bytes() == b"annotated" and first.is_file()


class Killed(BaseException):
    pass


def page_and_images():
    """The page, if there is one, must link to exactly the images that are there."""
    images = {path.relative_to("out").as_posix() for path in Path("out/counterexamples").glob("*.png")}
    if Path("out/index.html").exists():
        assert set(re.findall(r'href="(counterexamples/.*?)"', Path("out/index.html").read_text("utf-8"))) == images
    return images


@pytest.mark.parametrize("writer", ["attack", "check", "show", "export", "import", "report r.md"])
def test_a_full_disk_at_any_write_changes_nothing_and_the_rerun_works(writer, world, record, monkeypatch):
    words, name = writers(world)[writer]
    assert run(*words).exit_code == 0
    visible = lambda: {path: data for path, data in contents("out").items() if ".muonbench-work" not in path.parts}  # noqa: E731
    writes = count()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: next(writes))
        run(*words)
    total = next(writes)
    before = visible()
    for room in range(total)[-4:]:
        written = count()

        def fsync(_, written=written, room=room):
            if next(written) >= room:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", fsync)
            result = run(*words)
        if result.exit_code == 0:  # It resumed, and so had less to write.
            break
        assert result.exit_code == 2
        # `check` first replaces an earlier pass, and `attack` last notes that its shards have served.
        assert visible().keys() == before.keys() and (writer in ("check", "attack") or visible() == before)
    assert run(*words).exit_code == 0 and Path("out", name).exists()


@pytest.mark.parametrize("renames", range(3))
def test_a_kill_between_two_renames_loses_and_mixes_nothing(renames, world, record, monkeypatch):
    words, _ = writers(world)["show"]
    run(*words)
    Path("out/counterexamples/notes.txt").write_text("mine")
    done = count()

    def dying(move):
        def moved(source, target):
            if Path(target).parent.name == "out" and next(done) == renames:
                raise Killed
            return move(source, target)

        return moved

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Path, "rename", dying(Path.rename))
        patch.setattr(Path, "replace", dying(Path.replace))
        run(*words, "--limit", 1)
    page_and_images()
    assert run(*words, "--limit", 3).exit_code == 0
    assert len(page_and_images()) == 3 and Path("out/counterexamples/notes.txt").read_text() == "mine"
    assert sorted(path.name for path in Path("out").iterdir()) == ["counterexamples", "index.html"]


def test_writers_of_one_path_take_turns():
    page = outputs.FileKind("a page", "page")
    images = outputs.FolderKind("an image", lambda folder: [])

    def write(name):
        for _ in range(5):
            with outputs.writing() as output:
                (output.folder(Path("out/images"), images) / name).write_text(name)
                output.file(Path("out/index"), f"page {name}", page)

    threads = [threading.Thread(target=write, args=(name,)) for name in "abc"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    (image,) = Path("out/images").glob("[!.]*")
    assert Path("out/index").read_text() == f"page {image.name}"
    assert sorted(path.name for path in Path("out").iterdir()) == ["images", "index"]


@pytest.mark.parametrize("writer", ["check", "show", "export", "import", "report r.md"])
def test_a_path_that_another_process_is_writing_is_left_alone(writer, world, record, monkeypatch):
    words, name = writers(world)[writer]
    monkeypatch.setattr(outputs, "_PATIENCE_SECONDS", 0)
    with suppress(Killed), outputs.writing() as other:
        other.file(Path("out", name), "", outputs.FileKind("anything", ""))
        assert "another process" in run(*words).stderr
        raise Killed
    assert not Path("out", name).exists()


@over_questions
def test_a_copied_record_never_takes_another_models_counterexamples(question, world):
    baseline = world.record("sturdy", question)
    other = world.record("brittle", question)
    shutil.copy(baseline, "baseline.json")
    shutil.copytree(other.with_suffix(".adversarial"), baseline.with_suffix(".adversarial").name)
    assert run("report", "baseline.json", "--figures", "figures", "--tables", "leaderboard").exit_code == 0
    assert not list(Path("figures").glob("counterexamples*"))


def test_a_copied_record_still_verifies(world):
    world.attack("sturdy", "--save-adversarial", "--eps", "linf=0.3", "--norms", "linf", out="candidate.json")
    shutil.copy("candidate.json", "baseline.json")
    assert "The 6 saved counterexamples" in run("verify", "baseline.json", "--trust-code").stdout
    world.attack(
        "brittle", "--save-adversarial", "--eps", "linf=0.3", "--norms", "linf", "--overwrite", out="candidate.json"
    )
    result = run("verify", "baseline.json", "--trust-code")
    assert result.exit_code == 0 and "No counterexample was saved" in result.stdout


def test_no_output_names_a_folder_of_its_inputs(tmp_path, registries):
    (tmp_path / PRIVATE).mkdir(parents=True)
    private = World(tmp_path / PRIVATE)
    for model in ("sturdy", "brittle"):
        private.attack(model, "--save-adversarial", out=private.home / f"{model}.json")
    record = private.home / "brittle.json"
    Path("public").mkdir()
    os.chdir("public")
    for words, _ in writers(private, record=record).values():
        if words[0] != "report" or "r.html" not in str(words[-1]):  # That page links to its records.
            assert run(*words).exit_code == 0, words
    for baseline in ("sturdy.json", "gone.json"):
        run(
            "check",
            record,
            "--baseline",
            private.home / baseline,
            "--summary",
            "out/s.md",
            "--junit",
            f"{baseline}.xml",
        )
    for path, content in contents(".").items():
        assert not re.search(rb"Secret|Project|" + re.escape(tmp_path.name.encode()), content), path


def test_long_names_in_another_script(world):
    name = "猫" * 80
    for number, (image, label) in enumerate(zip(world.images[:2], world.labels, strict=False)):
        Path("photos", str(label)).mkdir(parents=True)
        pixels = torch.tensor(image[0] * 255).round().byte().numpy()
        Image.fromarray(pixels).save(f"photos/{label}/{name}{number}.png")
    flags = ["--dataset", "photos", "--eps", "linf=0.45", "--norms", "linf", "--save-adversarial"]
    assert world.attack("sturdy", *flags, out=f"{name}.json").exit_code == 0
    assert run("show", f"{name}.json", "--trust-code", "--out", name).exit_code == 0
    assert len(list(Path(name).rglob("*.png"))) == 2
    assert run("report", f"{name}.json", "--out", f"{name}.html").exit_code == 0
