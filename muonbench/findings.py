"""What a reader of a record should know besides its figures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

_FEWEST_IMAGES, _FEWEST_OF_EACH = 20, 6
IMBALANCE = 2
"""Data is imbalanced when one class has so many times the images of another."""


@dataclass
class Findings:
    warnings: list[str] = field(default_factory=list)
    flags: list[str] = field(default_factory=list)
    """The kinds of the warnings, for programs."""
    notes: list[str] = field(default_factory=list)
    effort_notes: list[str] = field(default_factory=list)
    """Those of the notes that say only how hard the search or the proof was, and nothing about the model."""

    def warn(self, flag: str, text: str) -> None:
        self.adopt(Findings([text], [flag]))

    def note(self, text: str) -> None:
        self.adopt(Findings(notes=[text]))

    def note_effort(self, text: str) -> None:
        self.adopt(Findings(notes=[text], effort_notes=[text]))

    def adopt(self, other: "Findings", prefix: str = "") -> None:
        self.warnings = list(dict.fromkeys([*self.warnings, *(prefix + text for text in other.warnings)]))
        self.flags = list(dict.fromkeys([*self.flags, *other.flags]))
        self.notes = list(dict.fromkeys([*self.notes, *(prefix + text for text in other.notes)]))
        self.effort_notes = list(dict.fromkeys([*self.effort_notes, *(prefix + text for text in other.effort_notes)]))

    def check_clean_accuracy(
        self, correct: Sequence[bool], labels: Sequence[int], classes: int, expected: float | None
    ) -> None:
        """A model that is loaded wrongly, or that has learnt nothing, can look very robust."""
        samples, accuracy, chance = len(correct), fmean(correct), 1 / classes
        advice = "Check the weights, the input normalisation (mean and std) and the label order."
        luck = max(0.01, min(0.05, chance / 2), 1.65 * (chance * (1 - chance) / samples) ** 0.5)
        if expected is not None and accuracy < expected - 0.1 - samples**-0.5:
            self.warn("clean", f"Clean accuracy is {accuracy:.1%}, far below the manifest's {expected:.1%}. {advice}")
        elif samples >= _FEWEST_IMAGES and accuracy <= chance + luck:
            self.warn("clean", f"Clean accuracy is {accuracy:.1%}, near chance for {classes} classes. {advice}")
        elif gives_one_answer(correct, labels):
            self.warn(
                "clean",
                f"The model gets almost only one class right, so its {accuracy:.1%} is that class's share of the"
                " images. No attack changes such an answer, and the figures say nothing of robustness.",
            )


def gives_one_answer(correct: Sequence[bool], labels: Sequence[int]) -> bool:
    """Whether at most a tenth of the images outside one class are right, and there are enough of those to tell."""
    hits = Counter(label for label, right in zip(labels, correct, strict=True) if right)
    if not hits:
        return False
    ((favourite, count),) = hits.most_common(1)
    others = sum(label != favourite for label in labels)
    return min(others, count) >= _FEWEST_OF_EACH and hits.total() - count <= min(others, count) / 10
