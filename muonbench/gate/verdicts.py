"""A verdict of the gate or of `verify`, and its forms for a terminal, a CI summary and a test viewer."""

from dataclasses import dataclass, field
from typing import Literal
from xml.etree import ElementTree

import click

from muonbench.errors import printable
from muonbench.outputs import FileKind
from muonbench.privacy import without_folders
from muonbench.reporting.formats.markdown import section
from muonbench.reporting.table import Table

Status = Literal["pass", "fail", "inconclusive"]
JUNIT_FILE = FileKind("muonbench's JUnit file", r'<testsuite [^>]*name="muonbench"')
SUMMARY_FILE = FileKind("a summary in Markdown", r'(?s)\A(?!.*"format": ?"muonbench\.)')
_LISTED = 20


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    message: str
    newly_broken: list[str] = field(default_factory=list)
    """The samples, by file and class as far as the record knows them."""
    topic: Literal["trust", "floor", "baseline"] | None = None

    @property
    def text(self) -> str:
        more = f" and {len(self.newly_broken) - _LISTED} more" if len(self.newly_broken) > _LISTED else ""
        listed = ", ".join(self.newly_broken[:_LISTED])
        return self.message + (f" Newly broken samples: {listed}{more}." if listed else "")


@dataclass(frozen=True)
class Verdict:
    model: str
    checks: list[Check]
    strict: bool = True
    warnings: list[str] = field(default_factory=list)
    """What the reader should know before the checks. None of it fails the gate."""
    next_step: str = ""
    """What to do about a failure."""
    command: str = "check"
    accepted: list[str] = field(default_factory=list)
    """The flags in spite of which the user has asked for this verdict."""

    @classmethod
    def of_refusal(cls, model: str, cause: str) -> "Verdict":
        """For the files that a gate leaves, so that none of them shows an earlier pass."""
        return cls(model, [Check("verdict", "fail", f"The gate reached no verdict: {cause}.")])

    @property
    def result(self) -> str:
        return f"{self.status}, with {' and '.join(self.accepted)} accepted" if self.accepted else self.status

    @property
    def status(self) -> Status:
        if self.failures:
            return "fail"
        return "inconclusive" if any(check.status == "inconclusive" for check in self.checks) else "pass"

    @property
    def failures(self) -> list[Check]:
        return [c for c in self.checks if c.status == "fail" or (self.strict and c.status == "inconclusive")]


def _rows(verdict: Verdict) -> list[list[str]]:
    warnings = [["", "warning", text] for text in verdict.warnings]
    return warnings + [[check.name, check.status, check.text] for check in verdict.checks]


def as_text(verdict: Verdict) -> str:
    """No line starts with the user's text, which a CI runner could take for a command."""
    lines = [f"{status.upper():<13}{text}" for _, status, text in _rows(verdict)]
    lines += [f"{'RESULT':<13}{verdict.model}: {verdict.result}"]
    if verdict.next_step:
        lines.append(f"{'NEXT':<13}{verdict.next_step}")
    colours = {"PASS": "green", "FAIL": "red", "INCONCLUSIVE": "yellow", "WARNING": "yellow"}
    return "\n".join(click.style(line[:13], colours.get(line[:13].strip())) + printable(line[13:]) for line in lines)


def _public(text: str) -> str:
    """Folders go before the text is escaped, which could change their names."""
    return printable(without_folders(text))


def as_markdown(verdict: Verdict) -> str:
    title = _public(f"muonbench {verdict.command} of {verdict.model}: {verdict.result}")
    rows = [[_public(cell) for cell in row] for row in _rows(verdict)]
    notes = [_public(verdict.next_step)] if verdict.next_step else []
    return section(Table(title, ["Check", "Result", "Why"], rows, notes)) + "\n"


def as_junit(verdict: Verdict) -> bytes:
    failures = verdict.failures
    skipped = [check for check in verdict.checks if check.status == "inconclusive" and check not in failures]
    counts = {"tests": len(verdict.checks), "failures": len(failures), "errors": 0, "skipped": len(skipped)}
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", {k: str(v) for k, v in counts.items()}, name="muonbench")
    for check in verdict.checks:
        case = ElementTree.SubElement(suite, "testcase", classname=_public(verdict.model), name=_public(check.name))
        if check in failures or check in skipped:
            ElementTree.SubElement(case, "failure" if check in failures else "skipped", message=_public(check.text))
        every = f" Newly broken samples: {', '.join(check.newly_broken)}" if check.newly_broken else ""
        ElementTree.SubElement(case, "system-out").text = _public(check.message + every)
    ElementTree.SubElement(suite, "system-err").text = "\n".join(
        _public(f"Warning: {text}") for text in verdict.warnings
    )
    return ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)
