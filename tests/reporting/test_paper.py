"""Tables and figures for a paper or a public page."""

import csv
import io
import json
import math
import re
import shutil
import subprocess
from itertools import product
from pathlib import Path

import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from muonbench import assert_robust
from muonbench.formats.manifest import Citation
from muonbench.formats.outcomes import Outcomes
from muonbench.reporting.figures import plots
from muonbench.reporting.report import Report
from muonbench.reporting.sources import collect
from tests.toys import ROOT, first, record, saved

ODD = "50%_&#$x {a}\\ ~^ <é>"


def plot(name, **options):
    return next(each for each in plots(Report(collect(), **options)) if each.name == name)


@pytest.fixture
def study():
    for optimizer, robust in (("muon", 400), ("sgd", 300)):
        for seed in range(3):
            own = record(
                f"{optimizer}-{seed}", robust + 10 * seed, correct=900 - robust, optimizer=optimizer, seed=seed
            )
            small = {"survived": first(450 + seed), "fooled": own.correct & ~first(450 + seed)}
            own.outcomes.insert(0, Outcomes(norm="linf", radius="4/255", **small))
            own.save(f"results/{optimizer}-{seed}.json")


def test_latex_has_the_best_in_bold_a_label_and_the_chosen_columns(study, cli, refused):
    words = ["report", "--format", "latex", "--tables", "seeds", "--title", "Our results"]
    assert "Union" not in cli(*words).stdout
    text = cli(*words, "--columns", "optimizer,linf,Clean", "--rename", "Muon=Ours", "--rename", "L∞=Robust").stdout
    assert r"\caption{Our results}" in text and r"\label{tab:seeds}" in text and "Optimizer & Robust & Clean" in text
    assert r"Ours & \textbf{41.00 $\pm$ 1.00} & 50.00" in text and r"SGD & 31.00 $\pm$ 1.00 & \textbf{60.00" in text
    assert "Behind" in cli(*words).stdout and "Behind" not in text
    refused("Did you mean 'Clean'", *words, "--columns", "claen")


def test_an_unreliable_row_is_never_bold_and_keeps_its_flag(study, cli):
    saved("results/x.json", "masked", 480, flags=["masking"])
    words = ["report", "--format", "latex", "--tables", "leaderboard", "--columns", "method,linf"]
    assert r"masked & 48.00 & masking" in cli(*words).stdout and r"\textbf{42.00}" in cli(*words).stdout


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs LaTeX")
def test_the_latex_compiles(study, cli):
    saved("results/odd.json", ODD, 100, warnings=[ODD])
    cli("report", "--paper", "1", "--out", "tables.tex")
    Path("paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{tables}\end{document}"
    )
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, stdin=subprocess.DEVNULL)
    assert done.returncode == 0 and b"multiply defined" not in done.stdout, done.stdout[-600:]


@pytest.fixture
def table_1():
    """Two sets of training norms, two optimizers and two momenta, each with its best and its last checkpoint."""
    cells = product((["linf", "l1"], ["linf"]), ("muon", "sgd"), (0.9, 0.95), ("best", "last"))
    for number, (norms, optimizer, momentum, checkpoint) in enumerate(cells):
        made = record(f"run-{number // 2}", 500 - 10 * number, optimizer=optimizer, checkpoint=checkpoint)
        made.training.recipe |= {"norms": norms, "opt": {"momentum": momentum}}
        made.save(f"results/{number}.json")


def test_the_grid_has_grouped_headings_a_column_for_each_option_and_bold_in_each_block(table_1, cli):
    words = ["report", "--format", "latex", "--tables", "grid"]
    lines = cli(*words).stdout.splitlines()
    start = lines.index(r"\toprule")
    assert lines[start + 1 : start + 4] == [
        r"\multicolumn{3}{c}{} & \multicolumn{2}{c}{Best} & \multicolumn{2}{c}{Last} \\",
        r"\cmidrule(lr){4-5} \cmidrule(lr){6-7}",
        r"Training norms & Optimizer & momentum & Clean & L$\infty$ & Clean & L$\infty$ \\",
    ]
    text = cli(*words, "--columns", "optimizer,linf", "--rename", "L∞=Robust", "--rename", "Muon=Ours").stdout
    assert "Optimizer & momentum & Robust & Robust" in text and text.count(r"\midrule") == 2
    assert re.findall(r"textbf\{(.*?)\}", text) == ["50.00", "49.00", "42.00", "41.00"]
    assert r"Ours & 0.95 & 48.00 & 47.00" in text


def test_a_report_opens_with_its_main_comparison_and_repeats_no_table(table_1):
    assert [table.kind for table in Report(collect()).tables] == ["grid", "time"]
    assert "SGD (momentum=0.95) (L∞ training)" in plot("trade-off").panels[0].series


def test_with_seeds_their_table_comes_first_and_a_program_still_gets_every_table(study, report):
    assert [table.kind for table in Report(collect()).tables] == ["seeds", "leaderboard", "radius"]
    assert [table["kind"] for table in report()["tables"]] == ["leaderboard", "seeds", "grid", "time", "radius"]


def test_models_without_robustness_are_compared_by_distance_first():
    for name, median in (("a", 0.001), ("b", 0.01)):
        made = record(name, 0)
        made.outcomes[0].distance = [median] * 1000
        made.save(f"results/{name}.json")
    distances, leaderboard = Report(collect()).tables
    assert [row[0] for row in distances.rows] == ["b", "a"] and leaderboard.kind == "leaderboard"


def test_rename_reaches_every_figure():
    sources = collect([ROOT / "leaderboard" / "cpu-short"])
    sources.tuning = collect([ROOT / "leaderboard" / "cpu-track" / "tuning"]).tuning
    found = list(plots(Report(sources, names={"Muon": "Ours", "Union": "All norms"})))
    assert {"tuning", "trade-off", "accuracy"} <= {each.name for each in found}
    for each in found:
        texts = " ".join([each.caption, *(text.get_text() for text in each.figure().findobj(Text))])
        assert "Ours" in texts and "Muon" not in texts and "Union" not in texts


def test_one_models_name_is_in_the_caption_and_in_no_legend_unless_it_is_flagged():
    saved("results/m.json", "mine", optimizer="muon")
    assert "mine" in plot("loss").caption and not plot("loss").figure().legends
    saved("results/m.json", "mine", optimizer="muon", flags=["masking"])
    assert "masking" in plot("cost").figure().legends[0].get_texts()[0].get_text()


def test_an_option_at_its_default_is_not_in_a_methods_name(report):
    for number, trades in enumerate((0.0, 0.0, 6.0, 6.0)):
        own = record(str(number), 400 - number, optimizer="muon", seed=number)
        own.training.recipe["trades"] = trades
        own.save(f"results/{number}.json")
    assert [row[0] for row in report("--tables", "seeds")["tables"][0]["rows"]] == [
        "Muon",
        "Muon (beta=6, objective=trades)",
    ]


def test_tables_holds_in_csv_and_a_pdf_is_never_markdown(study, cli, refused):
    rows = list(csv.DictReader(io.StringIO(cli("report", "--tables", "seeds", "--format", "csv").stdout)))
    assert [(row["Optimizer"], row["L∞"]) for row in rows] == [("Muon", "41.00 ± 1.00"), ("SGD", "31.00 ± 1.00")]
    refused("--figure-format", "report", "--out", "fig.pdf")
    assert not Path("fig.pdf").exists()


@pytest.mark.parametrize(("form", "start"), [("pdf", b"%PDF"), ("svg", b"<?xml")])
def test_vector_figures(form, start, study, cli):
    cli("report", "--figures", "figures", "--figure-format", form)
    content = Path(f"figures/radius.{form}").read_bytes()
    assert content.startswith(start) and b"/Type3" not in content


def test_the_radius_figure_has_a_line_for_each_method_and_its_legend_clear_of_them(study):
    figure = plot("radius").figure()
    FigureCanvasAgg(figure).draw()
    (axes,), (legend,) = figure.axes, figure.legends
    assert [list(line.get_ydata()) for line in axes.lines] == [
        pytest.approx([50, 45.1, 41]),
        pytest.approx([60, 45.1, 31]),
    ]
    assert axes.collections[0].get_paths()[0].vertices[:, 1].min() == 40
    assert [tick.get_text() for tick in axes.get_xticklabels()] == ["0", "2/255", "4/255", "6/255", "8/255"]
    assert not legend.get_window_extent().overlaps(axes.get_tightbbox())


def test_a_class_without_robustness_shows_and_fails_the_gate(cli, refused, report):
    own = record(robust=80, samples=100)
    own.save("old.json")
    refused("Attack again", "check", "old.json", "--min", "worst-class=20")
    own.data.labels, own.data.class_names = [0] * 50 + [2] * 40 + [1] * 10, ["ant", "bee", "cat"]
    own.save("r.json")
    rows = report("r.json", "--tables", "classes")["tables"][0]["rows"]
    assert rows == [
        ["bee", "10", "100.00", "0.00"],
        ["cat", "40", "100.00", "75.00"],
        ["ant", "50", "100.00", "100.00"],
    ]
    assert "worst class, bee (10 images)" in cli("check", "r.json", "--min", "worst-class=20", code=1).stdout
    with pytest.raises(AssertionError, match="bee"):
        assert_robust("r.json", worst_class=20)


def test_a_citation_reaches_the_tables_and_a_link_is_only_ever_on_the_web(cli, refused):
    own = record("m")
    own.model.citation = Citation(title="<i>A</i>", authors="Yan", venue="ICML", link='https://example.org/a?b="(c)"')
    own.save("javascript:alert(1).json")
    page = cli("report", ".", "--format", "html", "--title", "<b>Board</b>").stdout
    assert '<a href="https://example.org/a?b=&#34;(c)&#34;" rel="noopener">&lt;i&gt;A' in page
    assert 'href="javascript%3Aalert%281%29.json"' in page and "<title>&lt;b&gt;Board" in page
    assert "](https://example.org/a?b=%22%28c%29%22)" in cli("report", ".").stdout
    (entry,) = json.loads(cli("report", ".", "--format", "robustbench").stdout).values()
    assert (entry["name"], entry["authors"], entry["venue"]) == ("<i>A</i>", "Yan", "ICML")
    Path("entry.json").write_text(json.dumps(entry | {"link": "javascript:alert(1)"}))
    assert "javascript" not in cli("report", "entry.json", "--format", "html").stdout
    refused("http", "import", "small-cnn", "--link", "javascript:alert(1)", "--out", "m")


@pytest.mark.parametrize(
    ("ends", "survivors", "drawn_to"),
    [(("16/255", "32/255"), 90, 16), (("32/255", "16/255"), 90, 16), (("16/255", "32/255"), 0, 32)],
)
def test_a_methods_curve_ends_where_one_of_its_seeds_is_no_longer_known(ends, survivors, drawn_to):
    """Half of the 1,000 images are correct. The second seed has survivors at its end, and the first may have none."""
    for seed, (end, left) in enumerate(zip(ends, (survivors, 50), strict=True)):
        own = record(f"muon-{seed}", 400, correct=500, optimizer="muon", seed=seed)
        distance = [math.inf] * left + [12 / 255] * (400 - left) + [4 / 255] * 100 + [0.0] * 500
        own.outcomes[0] = own.outcomes[0].model_copy(update={"distance": distance, "curve_radius": end})
        own.save(f"results/muon-{seed}.json")
    figure = plot("radius").figure()
    radii, percents = figure.axes[0].lines[0].get_data()
    assert (255 * radii[-1], percents[-1]) == pytest.approx((drawn_to, (survivors + 50) / 20))
