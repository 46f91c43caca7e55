"""Write the leaderboard's pages and figures from the committed records. Each page's prose is in its .j2 file."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from leaderboard import published_models, single_models, survivors
from leaderboard.track import Track
from muonbench.reporting.formats.markdown import grid
from muonbench.reporting.published import paper_tables
from muonbench.reporting.report import Report
from muonbench.reporting.sources import collect
from muonbench.reporting.table import Table

HOME = Path(__file__).parent
PAGES = ("README.md", "models.md")
TRACKS = (
    "cpu-track",
    "cpu-short",
    "transformer",
    "transformer-paper-rate",
    "table-1-small",
    "certified",
    "certified-equal-time",
)


def load() -> dict[str, Track]:
    return {name: Track(HOME / name) for name in TRACKS}


def other_threats() -> Table:
    (table,) = Report(collect([HOME / "threats"]), ["leaderboard"]).tables
    return table.with_columns(["Method", "Clean", "L0", "Patch", "Spatial", "Corruptions"])


def render(name: str, tracks: dict[str, Track]) -> str:
    environment = Environment(
        loader=FileSystemLoader(HOME),
        undefined=StrictUndefined,
        keep_trailing_newline=True,
        finalize=lambda value: grid(value) if isinstance(value, Table) else value,
    )
    return environment.get_template(f"{name}.j2").render(
        cpu=tracks["cpu-track"],
        short=tracks["cpu-short"],
        transformer=tracks["transformer"],
        paper_rate=tracks["transformer-paper-rate"],
        small=tracks["table-1-small"],
        certified=tracks["certified"],
        equal_time=tracks["certified-equal-time"],
        other_threats=other_threats(),
        single_models=single_models.table(paper_tables()["1"]),
        revision=single_models.load("fast-10000").protocol.revision,
        survivors=survivors.attacked(),
        published_models=published_models.table(),
    )


if __name__ == "__main__":
    tracks = load()
    for name in PAGES:
        (HOME / name).write_text(render(name, tracks), "utf-8")
    tracks["cpu-track"].draw(HOME / "figures" / "cpu-track")
