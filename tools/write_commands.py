"""Write docs/commands.md, the reference of every flag, from the commands themselves."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import click

from muonbench.cli import main

PAGE = Path(__file__).parents[1] / "docs" / "commands.md"
_COMMON = "Flags of every command"
_INTRODUCTION = """# Commands and flags

This page has what `muonbench COMMAND --help` prints. `python -m tools.write_commands` writes it from the commands."""

Row = tuple[str, str]
"""A flag and its help."""


class _Sections(click.HelpFormatter):
    """Collects the rows of a help text by their heading."""

    def __init__(self) -> None:
        super().__init__()
        self.rows: dict[str, list[Row]] = {}
        self._heading = ""

    def write_heading(self, heading: str) -> None:
        self._heading = heading

    def write_dl(self, rows: Iterable[Row], col_max: int = 30, col_spacing: int = 2) -> None:
        self.rows[self._heading] = [(name.strip(), text) for name, text in rows]


def _flags(command: click.Command) -> dict[str, list[Row]]:
    sections = _Sections()
    command.format_options(click.Context(command, parent=click.Context(main, **main.context_settings)), sections)
    return sections.rows


def _cell(text: str) -> str:
    """Flags become code, and nothing else in a help text is markup."""
    parts = re.split(r"(`.*?`|(?<![\w-])--[a-z][a-z-]*)", " ".join(text.split()))
    parts[::2] = [re.sub(r"[*<_]", r"\\\g<0>", part) for part in parts[::2]]
    parts[1::2] = [f"`{part.strip('`')}`" for part in parts[1::2]]
    return "".join(parts).replace("|", r"\|")


def _table(heading: str, rows: Iterable[Row]) -> str:
    lines = [f"| {heading} | Meaning | Default |", "|---|---|---|"]
    for flag, text in rows:
        default = re.search(r"\[default: ([^\]]*?)(?:; (\w*[<>].*))?\]", text)
        meaning = text.replace(default[0], f"[{default[2]}]" if default[2] else "") if default else text
        lines.append(f"| {_cell(f'`{flag}`')} | {_cell(meaning)} | {_cell(default[1]) if default else ''} |")
    return "\n".join(lines)


def _section(command: click.Command, common: list[Row]) -> Iterator[str]:
    context = click.Context(command)
    usage = " ".join(["muonbench", str(command.name), *command.collect_usage_pieces(context)])
    yield f"## {command.name}"
    yield f"`{usage}`"
    yield from map(_cell, str(command.help).strip().split("\n\n"))
    for heading, rows in _flags(command).items():
        if particular := [row for row in rows if row not in common]:
            yield _table(heading, particular)


def render() -> str:
    overview = _Sections()
    main.format_commands(click.Context(main), overview)
    summaries = [row for rows in overview.rows.values() for row in rows]
    commands = [main.commands[name] for name, _ in summaries]
    each = [[row for rows in _flags(command).values() for row in rows] for command in commands]
    common = [row for row in each[0] if all(row in rows for rows in each)]
    contents = ["| Command | Purpose |", "|---|---|"]
    contents += [f"| [`{name}`](#{name}) | {_cell(summary)} |" for name, summary in summaries]
    parts = [_INTRODUCTION, "\n".join(contents), f"## {_COMMON}", _table("Flag", common)]
    parts += [part for command in commands for part in _section(command, common)]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
