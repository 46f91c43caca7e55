"""Table floats for a document that loads booktabs."""

from collections import Counter
from dataclasses import replace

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
    | {"−": "$-$"}
)


def escape(text: str) -> str:
    """Two colons at the start of a line would be a command to a CI runner."""
    return " ".join(printable(text).split()).translate(_ESCAPES).replace("::", "{:}:")


def _float(table: Table, name: str) -> str:
    best = table.best_cells()
    rows = [
        [rf"\textbf{{{escape(cell)}}}" if (row, column) in best else escape(cell) for column, cell in enumerate(cells)]
        for row, cells in enumerate(table.rows)
    ]
    head, *body = (" & ".join(row) + r" \\" for row in (map(escape, table.columns), *rows))
    sides = "".join("r" if numeric else "l" for numeric in table.numeric)
    lines = [r"\begin{table}", r"\centering\small", rf"\caption{{{escape(table.title)}}}", rf"\label{{tab:{name}}}"]
    lines += [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    notes = (rf"\par\smallskip{{\footnotesize\raggedright {escape(note)}\par}}" for note in table.notes)
    return "\n".join([*lines, *notes, r"\end{table}"])


def render(report: Report) -> str:
    """A table's label is its kind, with a number from the second of that kind on. A single table takes --title."""
    floats, seen = [], Counter[str]()
    for table in report.tables:
        seen[table.kind] += 1
        titled = replace(table, title=report.title) if report.title and len(report.tables) == 1 else table
        floats.append(_float(titled, table.kind + f"-{seen[table.kind]}" * (seen[table.kind] > 1)))
    return "\n\n".join([*floats, *map(escape, report.remarks)]) + "\n"
