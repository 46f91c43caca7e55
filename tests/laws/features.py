"""Every feature that the laws run over. Threats and suites come from their registries, so a new one needs no edit."""

import random
from dataclasses import dataclass, replace
from itertools import combinations, product
from pathlib import Path

import torch

from muonbench.evaluation.suites import SUITES
from muonbench.plugins import NORMS, THREATS
from muonbench.threats.norm import get_norm

SHAPE = (1, 8, 8)
NARROWING = {"mask": ["--mask", Path(__file__).with_name("mask.pgm")], "errors": ["--errors", "0:1"]}
"""The options that make the question narrower, as `attack` and the gate both take them."""
OPTIONS = ("radii", "curve", "certify", "average", "eot", "twin", *NARROWING)
AVERAGE = "dimmed"
"""A cheap average, which `world.PLUG_IN` registers."""


def threat_names():
    return [*NORMS.names(), *THREATS.names()]


def is_norm(name):
    return name in NORMS.names()


def is_worst_case(name):
    return is_norm(name) or THREATS.get(name)[0].worst_case


def size_of(name, factor=1.0):
    """A small size, as `evaluate` takes it. A ball's is the one in which the mean of an image can change by 0.05."""
    if is_norm(name):
        mean = torch.full((1, SHAPE[1] * SHAPE[2]), 1 / (SHAPE[1] * SHAPE[2]))
        return round(factor * 0.05 / float(get_norm(name).dual_size(mean)), 4)
    fields = THREATS.get(name)[0].model_fields
    size = {key: 2 if field.annotation is int else 1.0 for key, field in fields.items() if field.is_required()}
    if factor != 1 and fields:
        first, field = next(iter(fields.items()))
        if isinstance(value := size.get(first, field.default), int | float):
            size[first] = type(value)(factor * value)
    return size


def spelt(name, size):
    """As the gate's --eps takes it, and for a threat that is no ball as --threat does."""
    if is_norm(name):
        return f"{name}={size}"
    return f"{name}:{','.join(f'{key}={value}' for key, value in size.items())}"


@dataclass(frozen=True)
class Question:
    """What `attack` is asked. An option that needs a ball adds one in L2 to a threat that is none."""

    threat: str = "linf"
    suite: str = "fast"
    options: frozenset = frozenset()
    factor: float = 1.0
    """Of the threat's size."""

    def __str__(self):
        return "+".join([self.threat, self.suite, *sorted(self.options)])

    def without(self, option):
        return replace(self, options=self.options - {option})

    @property
    def sizes(self):
        """By name, the largest size of each threat."""
        sizes = {self.threat: size_of(self.threat, self.factor)}
        if self.options & {"radii", "curve", "certify"} and not is_norm(self.threat):
            sizes["l2"] = size_of("l2")
        return sizes | ({AVERAGE: {}} if "average" in self.options else {})

    def attack_flags(self, twin):
        flags = ["--suite", self.suite]
        for name, size in self.sizes.items():
            if is_norm(name):
                radii = [size / 4, size] if "radii" in self.options else [size]
                flags += ["--threat", name, "--eps", f"{name}={','.join(map(str, radii))}"]
            else:
                flags += ["--threat", spelt(name, size).removesuffix(":")]
        extra = {
            "curve": ["--curve"],
            "certify": ["--certify"],
            "eot": ["--eot", 2],
            "twin": ["--gradients-from", twin],
            **NARROWING,
        }
        return flags + [word for option in sorted(self.options) for word in extra.get(option, ())]

    def gate_flags(self):
        """With these, a gate names this question."""
        sizes = (word for name, size in self.sizes.items() for word in ("--eps", spelt(name, size)))
        narrowing = (word for option in sorted(self.options) for word in NARROWING.get(option, ()))
        return ["--suite", self.suite, *sizes, *narrowing]


def takes_a_mask(name):
    return is_norm(name) or (name != AVERAGE and is_worst_case(name) and THREATS.get(name)[0].takes_a_mask)


def _can_be_asked(question):
    if "mask" in question.options and not all(map(takes_a_mask, question.sizes)):
        return False
    if question.suite == "fast" or not is_worst_case(question.threat):
        return question.suite == "fast"
    if not is_norm(question.threat):
        return SUITES[question.suite].beyond_balls
    return question.suite == "apgd" or get_norm(question.threat).reference_name is not None


def single_features():
    """Each threat, each suite and each option, with the defaults for the rest."""
    found = [Question(threat=name) for name in threat_names()]
    found += [Question(suite=name) for name in SUITES]
    found += [Question(options=frozenset({option})) for option in OPTIONS]
    return [question for question in dict.fromkeys(found) if _can_be_asked(question)]


def pairs():
    """Every two features together. The options that need no search still get a threat that has one."""
    searched = [name for name in threat_names() if is_worst_case(name)]
    found = [Question(threat, suite) for threat, suite in product(searched, SUITES)]
    found += [Question(threat, options=frozenset({option})) for threat, option in product(searched, OPTIONS)]
    found += [Question(suite=suite, options=frozenset({option})) for suite, option in product(SUITES, OPTIONS)]
    found += [Question(options=frozenset(two)) for two in combinations(OPTIONS, 2)]
    singles = single_features()
    return [question for question in dict.fromkeys(found) if _can_be_asked(question) and question not in singles]


def questions(drawn=6, seed=0):
    """Every single feature and a seeded draw of the pairs; then the other pairs, for the slow tests."""
    chosen = random.Random(seed).sample(pairs(), drawn)
    return single_features() + chosen, [question for question in pairs() if question not in chosen]
