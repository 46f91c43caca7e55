"""Table floats for a document that loads booktabs."""

from muonbench.errors import printable
from muonbench.reporting.report import Report
from muonbench.reporting.table import Table

_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {character: "{" + character + "}" for character in "[]*"}  # After \\ they would be its argument.
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "∞": r"$\infty$", "±": r"$\pm$", "–": "--", "“": "``", "”": "''"}
)


def escape(text: str) -> str:
    return " ".join(printable(text).split()).translate(_ESCAPES)


def _float(table: Table) -> str:
    head, *body = (" & ".join(map(escape, row)) + r" \\" for row in (table.columns, *table.rows))
    sides = "".join("r" if numeric else "l" for numeric in table.numeric)
    lines = [r"\begin{table}", r"\centering\small", rf"\caption{{{escape(table.title)}}}"]
    lines += [rf"\begin{{tabular}}{{{sides}}}", r"\toprule", head, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join([*lines, *(rf"\par {escape(note)}" for note in table.notes), r"\end{table}"])


def render(report: Report) -> str:
    return "\n\n".join([*map(_float, report.tables), *map(escape, report.remarks)]) + "\n"
