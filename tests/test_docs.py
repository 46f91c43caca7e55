"""The manual's examples run, and its links lead somewhere."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

import muonbench
from muonbench.cli import main
from tests.toys import ROOT, finish, labelled, linear, seeded, start

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[cl]*/README.md")])
JOBS = ("own-optimizer", "own-model", "gate")
"""These pages need files of the user's, and have tests of their own."""


def title(page):
    return str(page.relative_to(ROOT))


def blocks(page, language):
    return [token.content for token in MarkdownIt().parse((ROOT / page).read_text("utf-8")) if token.info == language]


def commands(page):
    return [shlex.split(line) for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]


def write_files(page):
    """Each block that follows a line such as `net.py`: is that file."""
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


@pytest.mark.parametrize("size", ["cut down", pytest.param("as written", marks=pytest.mark.slow)])
def test_compare_your_optimizer(size, cli):
    write_files("docs/own-optimizer.md")
    if size == "cut down":
        study = Path("study.toml").read_text().replace("[0, 1, 2]", "[0, 1]")
        study = study.replace("epochs = 4", "epochs = 1\ntrain_samples = 256\nval_samples = 16")
        Path("study.toml").write_text(study.replace("samples = 500", 'samples = 4\nsuite = "apgd"'))
    (_, script, *sweep), (_, *report) = commands("docs/own-optimizer.md")
    finish(start(*sweep, module=Path(script).stem), seconds=3600)
    assert re.search(r"\| signum .* ± ", cli(*report).stdout)


def test_evaluate_your_model(cli):
    write_files("docs/own-model.md")
    namespace = {}
    exec(Path("net.py").read_text(), namespace)
    torch.save(seeded(namespace["build"]).state_dict(), "weights.pt")
    for number in range(6):
        folder = Path("photos", ("cat", "dog")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (48, 40), (40 * number, 90, 200 - 30 * number)).save(folder / f"{number}.jpg")
    outputs = [cli(*words).stdout for _, *words in commands("docs/own-model.md")]
    assert "of 6)" in outputs[0] and "L∞ 4/255" in outputs[1]
    assert "photos, 6 images" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize("samples", ["30", pytest.param("1000", marks=pytest.mark.slow)])
def test_gate_your_model(samples, cli):
    shutil.copytree(ROOT / "checkpoints" / "reference", "model")
    write_files("docs/gate.md")
    for _, *words in commands("docs/gate.md"):
        result = cli(*(samples if word == "1000" else word for word in words))
    assert "Union went from" in result.stdout and Path("results/junit.xml").is_file()
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", "test_robustness.py"]).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page.stem not in JOBS], ids=title)
def test_a_pages_commands_run_as_written(page, shared):
    """In a copy of the checkout that has CIFAR-10 in place. `import timm:...` downloads the weights."""
    for folder in ("checkpoints/reference", "leaderboard"):
        shutil.copytree(ROOT / folder, folder)
    Path("data").mkdir()
    Path("data/cifar-10-batches-bin").symlink_to(shared / "data" / "cifar-10-batches-bin")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for block in blocks(page, "sh"):
        if not block.startswith("make"):
            assert subprocess.run(["bash", "-ex", "-c", block], env=os.environ | {"PATH": path}).returncode == 0


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    write_files("docs/gate.md")
    assert subprocess.run(["actionlint", ".github/workflows/robustness.yml"]).returncode == 0


def test_the_design_pages_plug_ins(train, registries):
    exec(blocks("docs/design.md", "python")[0], {"__name__": "example"})
    assert train("run", arch="linear", arch_opt={}, opt={"matrices": "all"}).metrics[-1]["val_clean"] > 0.5
    model = linear()
    assert 0 < muonbench.evaluate(model, *labelled(model), {"linf": 0.1}, attacks=["noise"]).robust_accuracy["linf"] < 1


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_every_command_parses_and_every_link_leads_somewhere(page):
    for program, *words in commands(page):
        if program == "muonbench":
            assert main.commands[words[0]].make_context(words[0], words[1:]).params
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
