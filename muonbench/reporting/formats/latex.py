"""Table floats for a document that loads booktabs."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

from muonbench.errors import printable
from muonbench.reporting.report import KINDS, Report
from muonbench.reporting.table import Table

_OUR_LABELS = "|".join([*KINDS, "diverged", "reported"])
_OUR_FLOAT = r"\\begin\{table\}\s+\\centering\\small\s+\\caption.*\s+\\label\{tab:(" + _OUR_LABELS + r")\}"
SIGNATURE = rf"\A({_OUR_FLOAT}|No model has been|These records fill|Left out: )"
_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # After \\ they would be its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "∞": r"$\infty$", "±": r"$\pm$", "–": "--", "“": "``", "”": "''"}
    | {"−": "$-$", "→": r"$\to$"}
)
_CHARACTERS_IN_A_LINE = 70
_SHRUNK_TO_FIT = (
    r"\ifdim\wd0>\linewidth\ifdefined\resizebox\sbox0{\resizebox{\linewidth}{!}{\usebox0}}\fi\fi"
    r"\makebox[\linewidth]{\usebox0}"
)
"""In a document without graphicx, the table keeps its size and is centred."""


def escape(text: str) -> str:
    """Two colons at the start of a line would be a command to a CI runner."""
    return " ".join(printable(text).split()).translate(_ESCAPES).replace("::", "{:}:")


def _line(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _head(table: Table) -> Iterator[str]:
    if table.spans:
        yield _line(rf"\multicolumn{{{count}}}{{c}}{{{escape(group)}}}" for group, count in table.spans)
        ends = accumulate(count for _, count in table.spans)
        ranges = (f"{end - count + 1}-{end}" for (group, count), end in zip(table.spans, ends, strict=True) if group)
        yield " ".join(rf"\cmidrule(lr){{{each}}}" for each in ranges)
    yield _line(map(escape, table.headings))


def _body(table: Table) -> Iterator[str]:
    """A block names its setting once, in its first row."""
    best = table.best_cells()
    settings = [place for place, column in enumerate(table.columns) if table.blocks and column in table.context]
    for block in table.row_blocks or [[]]:
        yield r"\midrule"
        for row in block:
            cells = [escape(cell) for cell in table.rows[row]]
            for column, cell in enumerate(cells):
                if (row, column) in best:
                    cells[column] = rf"\textbf{{{cell}}}"
                elif column in settings and row != block[0]:
                    cells[column] = ""
            yield _line(cells)


def _is_wide(table: Table) -> bool:
    widths = (max(map(len, column)) + 2 for column in zip(table.headings, *table.rows, strict=True))
    return sum(widths) > _CHARACTERS_IN_A_LINE


def _float(table: Table, name: str) -> str:
    sides = "".join("r" if numeric else "l" for numeric in table.numeric)
    grid = [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", *_head(table), *_body(table), r"\bottomrule"]
    grid.append(r"\end{tabular}")
    if _is_wide(table):
        grid = [r"\setlength{\tabcolsep}{4pt}", r"\sbox0{%", *grid[:-1], grid[-1] + "}", _SHRUNK_TO_FIT]
    start = [r"\begin{table}", r"\centering\small", rf"\caption{{{escape(table.title)}}}", rf"\label{{tab:{name}}}"]
    notes = (rf"\par\smallskip{{\footnotesize\raggedright {escape(note)}\par}}" for note in table.notes)
    return "\n".join([*start, r"\smallskip", *grid, *notes, r"\end{table}"])


def render(report: Report) -> str:
    """A table's label is its kind, with a number from the second of that kind on. A single table takes --title."""
    floats = []
    seen = Counter[str]()
    for table in report.tables:
        seen[table.kind] += 1
        titled = replace(table, title=report.title) if report.title and len(report.tables) == 1 else table
        floats.append(_float(titled, table.kind if seen[table.kind] == 1 else f"{table.kind}-{seen[table.kind]}"))
    return "\n\n".join([*floats, *map(escape, report.remarks)]) + "\n"
