"""What a reader of a record should know besides its figures."""

from dataclasses import dataclass, field


@dataclass
class Findings:
    warnings: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    """The kinds of the warnings, for programs."""
    notes: list[str] = field(default_factory=list)

    def warn(self, flag: str, text: str) -> None:
        self.warnings += [text] * (text not in self.warnings)
        self.flags += [flag] * (flag not in self.flags)

    def note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def adopt(self, other: "Findings", prefix: str = "") -> None:
        self.warnings += [prefix + text for text in other.warnings]
        self.flags += [flag for flag in other.flags if flag not in self.flags]
        self.notes += [prefix + text for text in other.notes]

    def check_clean_accuracy(self, accuracy: float, samples: int, classes: int, expected: float | None) -> None:
        chance, advice = 1 / classes, "Check the input normalisation (mean and std) and the label order."
        if expected is not None and accuracy < expected - 0.1 - samples**-0.5:
            self.warn("clean", f"Clean accuracy is {accuracy:.1%}, far below the manifest's {expected:.1%}. {advice}")
        elif samples >= 20 and accuracy <= chance + max(0.01, min(0.05, chance / 2)):
            self.warn("clean", f"Clean accuracy is {accuracy:.1%}, near chance for {classes} classes. {advice}")
