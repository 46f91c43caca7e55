"""The manual's examples run, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from markdown_it import MarkdownIt
from PIL import Image

import muonbench
from muonbench.cli import main
from muonbench.models.classifier import build_network
from tests.toys import RADII, ROOT, exactly_robust, labelled, linear, seeded
from tools import write_commands

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("[cl]*/*.md")])
JOBS = {
    "compare": ["Your own optimizer", "Your own loss", "Studies"],
    "measure": ["Import and attack", "Gate it in CI"],
    "reports": ["", "Publishing", "Submitting a model", "Accepting a model"],
    "shipped": ["From an ONNX file to a gate", "Is the export as robust as its source?", "A predict function"],
    "harden": None,
    "questions": None,
}
"""These pages need files of the user's, so tests of their own run these sections of them, or with None the whole page.

Every other page runs as it is written. Only a block that is marked `bash` does not run, as it takes hours or a cluster.
"""
TORCHRUN_FLAGS = {"--shutdown-timeout"}


def title(page):
    return str(page.relative_to(ROOT))


def text_of(page):
    """`docs/measure.md#Gate it in CI` is that section of the page."""
    path, _, heading = str(page).partition("#")
    text = (ROOT / path).read_text("utf-8")
    return text.split(f"\n## {heading}\n")[1].split("\n## ")[0] if heading else text


def blocks(page, language):
    return [token.content for token in MarkdownIt().parse(text_of(page)) if token.info == language]


def commands(page):
    return [shlex.split(line) for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]


def muonbench_commands(page):
    """The words after `muonbench` in each command of the page's blocks, also under torchrun or sbatch."""
    lines = "".join([*blocks(page, "sh"), *blocks(page, "bash")]).replace("\\\n", " ")
    return [shlex.split(words) for words in re.findall(r"\bmuonbench ([^'\n]*(?:'[^'\n]*'[^'\n]*)*)", lines)]


def run_page(page, cli, samples="1000"):
    return [cli(*(samples if word == "1000" else word for word in words)).stdout for _, *words in commands(page)]


def write_files(page):
    """Each block that follows a line such as `net.py`: is that file."""
    for name, content in re.findall(r"^`(\S+)`:\n\n```\w+\n(.*?)^```", text_of(page), re.M | re.S):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(content)


@pytest.mark.parametrize("size", ["cut down", pytest.param("as written", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("page", "row"), [("Your own optimizer", "signum"), ("Your own loss", r"Muon \(objective=paired, weight=[\d.]+\)")]
)
def test_from_a_plug_in_to_a_table_with_seeds(page, row, size, cli, registries):
    write_files(f"docs/compare.md#{page}")
    if size == "cut down":
        (path,) = Path().glob("*.toml")
        study = path.read_text().replace("[0, 1, 2]", "[0, 1]")
        study = study.replace("epochs = 4", "epochs = 1\ntrain_samples = 128\nval_samples = 4\ndiagnostics_every = 0")
        path.write_text(study.replace("samples = 500", 'samples = 4\nattack = "pgd:steps=2"'))
    assert re.search(rf"\| {row} .* ± ", run_page(f"docs/compare.md#{page}", cli)[-1])


@pytest.fixture
def network():
    """The network of measure.md with its weights.pt, and six photos of which it gets the dogs right."""
    write_files("docs/measure.md#Import and attack")
    network = seeded(runpy.run_path("net.py")["build"]).eval()
    network[-1].bias.data[1] = 9
    torch.save(network.state_dict(), "weights.pt")
    for number in range(6):
        folder = Path("photos", ("cat", "dog")[number % 2])
        folder.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (48, 40), (40 * number, 90, 200 - 30 * number)).save(folder / f"{number}.jpg")
    return network


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_evaluate_your_model(network, cli, brief, monkeypatch):
    transformers, state = pytest.importorskip("transformers"), network.state_dict()
    copies = {f"model.{name}": -tensor for name, tensor in state.items()} | {
        f"ema.{name}": t for name, t in state.items()
    }
    torch.save({"state_dict": copies, "epoch": 3}, "last.ckpt")
    torch.export.save(torch.export.export(network, (torch.rand(2, 3, 32, 32),)), "model.pt2")
    torch.jit.save(torch.jit.script(network), "scripted.pt")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1], id2label={0: "cat", 1: "dog"})
    seeded(lambda: transformers.ResNetForImageClassification(config)).save_pretrained("my-classifier")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained("my-classifier")
    np.savez("arrays.npz", x=np.full((2, 32, 32, 3), 99, np.uint8), y=[0, 1])
    outputs = run_page("docs/measure.md#Import and attack", cli)
    assert sum("(3 of 6)" in text for text in outputs) >= 4
    assert sum(bool(re.search(r"L∞ 4/255 +50.00", text)) for text in outputs) >= 6
    assert "photos, 6 images" in Path("report.html").read_text("utf-8")
    monkeypatch.syspath_prepend(".")
    assert runpy.run_path("measure.py")["result"].robust_accuracy["linf"] == 0.5
    del sys.modules["net"]


@pytest.mark.parametrize("samples", ["8", pytest.param("1000", marks=pytest.mark.slow)])
def test_gate_your_model(samples, cli):
    shutil.copytree(ROOT / "checkpoints" / "reference", "model")
    write_files("docs/measure.md#Gate it in CI")
    *_, check, _ = run_page("docs/measure.md#Gate it in CI", cli, samples)
    assert "Union went from" in check and Path("results/junit.xml").is_file()
    assert "As a PNG file" in Path("broken/index.html").read_text("utf-8")
    runpy.run_path("test_robustness.py")["test_the_model_is_robust"]()


def test_the_workflow_runs_from_a_weights_file_twice_in_a_row(network, cli, brief):
    write_files("docs/measure.md#Gate it in CI")
    Path("pyproject.toml").write_text(Path("pyproject.toml").read_text().replace("clean = 70", "clean = 50"))
    workflow = Path(".github/workflows/robustness.yml").read_text()
    imports, attack, check, show = (
        shlex.split(step) for step in re.findall(r"muonbench ([^:]+?(?::build.+?)?)(?=- run|- if)", workflow, re.S)
    )
    cli(*imports)
    cli(*attack, "--out", "baseline.json")
    for bias, code in ((9, 0), (8, 0), (-9, 1)):
        network[-1].bias.data[1] = bias
        network[-1].weight.data *= 1 if bias > 0 else 1e3
        torch.save(network.state_dict(), "weights.pt")
        cli(*imports)
        cli(*attack)
        assert "Union went from" in cli(*check, code=code).stdout
    cli(*show)
    assert "less robust than its baseline" in Path("page/index.html").read_text("utf-8")


def test_harden_and_export(cli):
    """With a small network in place of the pretrained one."""
    pytest.importorskip("onnxscript")
    colours = np.random.default_rng(0)
    for split, unit in (("train", 16), ("test", 4)):
        for channel, share in enumerate((10, 2, 1)):
            (folder := Path("photos", split, f"class-{channel}")).mkdir(parents=True)
            for number in range(share * unit):
                pixels = colours.integers(0, 100, (32, 32, 3)) + 150 * np.eye(3)[channel]
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")
    torch.save(seeded(lambda: build_network("small-cnn", {"width": 8}, 10, (3, 32, 32))).state_dict(), "weights.pt")
    cli(
        "import",
        "small-cnn",
        "--arch-opt",
        "width=8",
        "--weights",
        "weights.pt",
        "--image-size",
        32,
        "--classes",
        10,
        "--out",
        "pretrained",
    )
    train, *rest = (words for _, *words in commands("docs/harden.md"))
    cli(
        *("pretrained" if word.startswith("timm:") else word for word in train),
        "--epochs",
        5,
        "--workers",
        0,
    )
    attacked, *_ = [cli(*words).stdout for words in rest]
    assert "Balanced" in attacked
    assert torch.export.load("hardened.pt2").module()(torch.rand(4, 3, 32, 32)).shape == (4, 3)
    assert '"class-2"' in Path("hardened.onnx.json").read_text() and Path("page/index.html").is_file()


def test_the_readmes_first_screen(cli):
    """On fewer images. `test_a_pages_commands_run_as_written` runs all the README's commands whole."""
    shutil.copytree(ROOT / "checkpoints" / "reference", "checkpoints/reference")
    for _, *words in commands("README.md")[:2]:
        cli(*("6" if word == "100" else word for word in words))
    assert "Half of the images fall" in Path("page/index.html").read_text("utf-8")
    names = {}
    (program,) = blocks("README.md", "python")
    exec(program.replace("samples=100", "samples=6"), names)
    assert 0 < names["result"].robust_accuracy["union"] <= names["result"].clean_accuracy


@pytest.mark.parametrize("samples", ["8", pytest.param("1000", marks=pytest.mark.slow)])
def test_submit_a_model_and_accept_it(samples, cli):
    shutil.copytree(ROOT / "checkpoints" / "reference", "checkpoints/reference")
    run_page("docs/reports.md#Submitting a model", cli, samples)
    assert run_page("docs/reports.md#Accepting a model", cli)[0].endswith("model: pass\n")
    assert 'href="https://example.org"' in Path("index.html").read_text("utf-8")


def test_tables_and_figures_for_a_paper(cli):
    shutil.copytree(ROOT / "leaderboard", "leaderboard")
    run_page("docs/reports.md#Publishing", cli)
    main_table = Path("paper/tables.tex").read_text("utf-8").split("2,000 images")[1]
    ours = next(line for line in main_table.splitlines() if line.startswith("Muon (ours)"))
    assert ours.split(" & ")[-1].startswith("\\textbf{")
    assert r"\multicolumn{5}{c}{Best}" in Path("paper/grid.tex").read_text("utf-8")
    assert Path("paper/figures/trade-off.pdf").is_file() and 'href="leaderboard/cpu-track/' in Path(
        "index.html"
    ).read_text("utf-8")


@pytest.mark.slow
def test_the_first_reports_and_the_plan_of_a_study(cli, shared):
    shutil.copytree(ROOT / "leaderboard", "leaderboard")
    printed, _ = (cli(*words).stdout for _, *words in commands("docs/reports.md")[:2])
    assert printed.startswith("## Over seeds, best checkpoint: cifar10, 2,000 images") and "Table 1" in printed
    assert "2,000 images" in re.search("<h2>(.*?)</h2>", Path("results/report.html").read_text("utf-8"))[1]
    Path("data").symlink_to(shared / "data")
    assert "muon" in run_page("docs/compare.md#Studies", cli)[0]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if commands(page) and page.stem not in JOBS], ids=title)
def test_a_pages_commands_run_as_written(page, shared):
    """In a copy of the checkout that has CIFAR-10 in place. `import timm:...` downloads the weights."""
    for folder in (
        *(f"checkpoints/{name}" for name in ("reference", "cifar10-quick", "cifar10-certified")),
        "leaderboard",
    ):
        shutil.copytree(ROOT / folder, folder)
    Path("data").mkdir()
    Path("data/cifar-10-batches-bin").symlink_to(shared / "data" / "cifar-10-batches-bin")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    for block in blocks(page, "sh"):
        if not block.startswith("make"):
            assert subprocess.run(["bash", "-ex", "-c", block], env=os.environ | {"PATH": path}).returncode == 0


@pytest.mark.parametrize("name", [name for name, sections in JOBS.items() if sections])
def test_no_section_of_a_guide_has_commands_that_no_test_runs(name):
    parts = f"\n{text_of(f'docs/{name}.md')}".split("\n## ")
    assert [part.partition("\n")[0] for part in parts if "```sh" in part] == JOBS[name]


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_no_block_of_commands_hides_from_these_tests(page):
    for token in MarkdownIt().parse(text_of(page)):
        if token.type in ("fence", "code_block") and re.search(r"^\s*(muonbench|torchrun) ", token.content, re.M):
            assert token.info in ("sh", "bash", "yaml")


def test_every_flag_that_the_manual_names_exists():
    options = (option for command in main.commands.values() for option in command.params)
    known = {flag for option in options for flag in (*option.opts, *option.secondary_opts)}
    for benchmark in ROOT.glob("benchmarks/*.py"):
        known.update(re.findall(r'"(--[a-z-]+)', benchmark.read_text("utf-8")))
    starts = "|".join(["--", "muonbench ", *(f"{name} " for name in main.commands)])
    for page in PAGES:
        spans = re.findall(rf"`((?:{starts})[^`\n]*)`", text_of(page))
        assert {flag for span in spans for flag in re.findall(r"--[a-z][a-z-]*", span)} - known <= TORCHRUN_FLAGS, page


@pytest.mark.skipif(not shutil.which("actionlint"), reason="needs actionlint")
def test_the_workflow_passes_actionlint():
    write_files("docs/measure.md#Gate it in CI")
    assert (
        subprocess.run(["actionlint", ".github/workflows/robustness.yml", ROOT / ".github/workflows/ci.yml"]).returncode
        == 0
    )


def test_the_example_plug_ins(train, registries):
    for block in blocks("docs/python.md#Plug-ins", "python"):
        exec(block, {"__name__": "example"})
    assert train("run", arch="linear", arch_opt={}, opt={"matrices": "all"}).metrics[-1]["val_clean"] > 0.5
    model = linear(2)
    x, y = labelled(model, seed=1)
    found = muonbench.evaluate(model, x, y, {"linf": RADII["linf"]}, attacks=["ascent"]).robust["linf"]
    assert torch.equal(found, exactly_robust(model, x, y, "linf", RADII["linf"])) and not found.all()
    shifted = torch.stack([model((x + shift).clamp(0, 1)).argmax(1) == y for shift in torch.linspace(-0.3, 0.3, 61)])
    result = muonbench.evaluate(model, x, y, {"tint": 0.3})
    assert result.robust["tint"][shifted.all(0)].all() and result.robust["tint"].sum() <= shifted.all(0).sum() + 1 < 20


def test_the_reference_of_flags_is_what_the_commands_give():
    assert write_commands.PAGE.read_text("utf-8") == write_commands.render(), "run `python -m tools.write_commands`"


def test_every_flag_says_what_it_means():
    assert re.findall(r"^\| (`-.*?`) \| (?:\[[^]]*\])? \|", write_commands.render(), re.M) == []


def test_the_reference_has_every_public_name():
    assert all(f"`{name}" in (ROOT / "docs" / "python.md").read_text("utf-8") for name in muonbench.__all__)


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_every_command_parses_and_every_link_leads_somewhere(page, registries):
    write_files(page)
    for name, *words in muonbench_commands(page):
        assert main.commands[name].make_context(name, words).params
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
