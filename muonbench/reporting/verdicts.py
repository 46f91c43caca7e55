"""A verdict of the gate, for a terminal, a CI summary and a test viewer."""

from xml.etree import ElementTree

from muonbench.reporting.formats.markdown import section
from muonbench.reporting.gate import Verdict
from muonbench.reporting.table import Table


def as_text(verdict: Verdict) -> str:
    lines = [f"{check.status.upper():<13}{check.text}" for check in verdict.checks]
    return "\n".join([*lines, f"{verdict.model}: {verdict.status}"])


def as_markdown(verdict: Verdict) -> str:
    rows = [[check.name, check.status, check.text] for check in verdict.checks]
    return (
        section(Table(f"muonbench check of {verdict.model}: {verdict.status}", ["Check", "Result", "Why"], rows)) + "\n"
    )


def _legal(text: str) -> str:
    """XML has no way to write most control characters."""
    return "".join(character if character.isprintable() else " " for character in text)


def as_junit(verdict: Verdict) -> bytes:
    failures = verdict.failures
    skipped = [check for check in verdict.checks if check.status == "inconclusive" and check not in failures]
    counts = {"tests": len(verdict.checks), "failures": len(failures), "errors": 0, "skipped": len(skipped)}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {k: str(v) for k, v in counts.items()}, name="muonbench")
    for check in verdict.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=_legal(verdict.model), name=_legal(check.name))
        if check in failures or check in skipped:
            ElementTree.SubElement(case, "failure" if check in failures else "skipped", message=_legal(check.text))
        every = f" Newly broken samples: {check.newly_broken}" if check.newly_broken else ""
        ElementTree.SubElement(case, "system-out").text = _legal(check.message + every)
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
