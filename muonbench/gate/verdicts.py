"""A verdict of the gate, for a terminal, a CI summary and a test viewer."""

from xml.etree import ElementTree

from muonbench.errors import printable
from muonbench.gate.check import Verdict
from muonbench.reporting.formats.markdown import section
from muonbench.reporting.table import Table


def _rows(verdict: Verdict) -> list[list[str]]:
    warnings = [["", "warning", text] for text in verdict.warnings]
    return warnings + [[check.name, check.status, check.text] for check in verdict.checks]


def as_text(verdict: Verdict) -> str:
    """No line starts with the user's text, which a CI runner could take for a command."""
    lines = [f"{status.upper():<13}{text}" for _, status, text in _rows(verdict)]
    lines += [f"{'RESULT':<13}{verdict.model}: {verdict.status}"]
    return "\n".join(map(printable, lines + [f"{'NEXT':<13}{verdict.next_step}"] * bool(verdict.next_step)))


def as_markdown(verdict: Verdict) -> str:
    title = f"muonbench {verdict.command} of {verdict.model}: {verdict.status}"
    return (
        section(Table(title, ["Check", "Result", "Why"], _rows(verdict), [verdict.next_step] * bool(verdict.next_step)))
        + "\n"
    )


def as_junit(verdict: Verdict) -> bytes:
    failures = verdict.failures
    skipped = [check for check in verdict.checks if check.status == "inconclusive" and check not in failures]
    counts = {"tests": len(verdict.checks), "failures": len(failures), "errors": 0, "skipped": len(skipped)}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {k: str(v) for k, v in counts.items()}, name="muonbench")
    for check in verdict.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=printable(verdict.model), name=printable(check.name))
        if check in failures or check in skipped:
            ElementTree.SubElement(case, "failure" if check in failures else "skipped", message=printable(check.text))
        every = f" Newly broken samples: {', '.join(check.newly_broken)}" if check.newly_broken else ""
        ElementTree.SubElement(case, "system-out").text = printable(check.message + every)
    ElementTree.SubElement(suite, "system-err").text = "\n".join(
        printable(f"Warning: {text}") for text in verdict.warnings
    )
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
