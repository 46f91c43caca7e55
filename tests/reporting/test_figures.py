"""The figures of a report."""

from pathlib import Path


def test_the_figures(toy_run, cli):
    cli("attack", toy_run.best, "--eps", "linf=0.04,0.08", "--norms", "linf", "--save-adversarial")
    cli("report", "--figures", "site/my figures", "--out", "site/report.md")
    names = {path.stem for path in Path("site/my figures").iterdir()}
    curves = {"accuracy", "condition", "condition-robustness", "spectral-norm", "loss", "nuclear-norm"}
    assert names == curves | {"radius", "overfitting", "cost", "counterexamples-1"}
    assert "](my%20figures/radius.png)" in Path("site/report.md").read_text()
