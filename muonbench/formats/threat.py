"""A threat as files and flags name it. A ball has an exact radius, so that 8/255 is not 0.031."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import lru_cache
from typing import Any

from muonbench.errors import MuonbenchError

STANDARD_NORMS = ("linf", "l2", "l1")
_ALIASES = {"inf": "linf", "l∞": "linf", "∞": "linf", "linfinity": "linf", "2": "l2", "1": "l1"}
_LABELS = {"corruptions-3d": "3D corruptions", "linf": "L∞", "l2": "L2", "l1": "L1"}
_NUMBER = r"[+-]?(?:\d{1,20}\.?\d{0,30}|\.\d{1,30})(?:e[+-]?\d{1,2})?"


def norm_name(text: object) -> str:
    name = re.sub(r"[\s_-]", "", str(text)).lower()
    return _ALIASES.get(name, name)


def label(metric: str) -> str:
    """How a threat, `clean` or `union` is headed in a table."""
    return _LABELS.get(metric, metric.capitalize())


def in_order(norms: Iterable[str]) -> list[str]:
    names = set(norms)
    return [name for name in STANDARD_NORMS if name in names] + sorted(names - set(STANDARD_NORMS))


def parse_norms(value: str | Iterable[str]) -> list[str]:
    """`linf,l1`, `Linf + L1` or a list, in a fixed order; `none` is the empty set."""
    text = value if isinstance(value, str) else ",".join(map(str, value)) or "none"
    names = [norm_name(part) for part in re.split(r"[,+\s]+", text) if part]
    if not names or ("none" in names and len(names) > 1):
        raise MuonbenchError(f"cannot read the norms {text!r}: give some of linf,l2,l1, or none alone")
    return [] if names == ["none"] else in_order(names)


def parse_radius(value: object) -> Fraction:
    return _radius(str(value))


@lru_cache(256)  # A report reads the same few radii from hundreds of records.
def _radius(value: str) -> Fraction:
    match = re.fullmatch(rf"\s*({_NUMBER})\s*(?:/\s*({_NUMBER})\s*)?", value, re.IGNORECASE)
    if match is None or Fraction(match[2] or 1) == 0:
        raise MuonbenchError(f"cannot read the radius {value!r}: write it like 8/255 or 0.5")
    radius = Fraction(match[1]) / Fraction(match[2] or 1)
    if radius < 0:
        raise MuonbenchError(f"the radius {value} is negative")
    # Python's 8/255 arrives as the nearest float, and means the fraction.
    simple = radius.limit_denominator(10**6)
    return simple if float(simple) == float(radius) else radius


@lru_cache(256)
def format_radius(radius: Fraction) -> str:
    if radius.denominator == 1:
        return str(radius)
    if Fraction(repr(float(radius))) == radius:
        return repr(float(radius))
    return f"{radius * 255}/255" if (radius * 255).denominator == 1 else str(radius)


@dataclass(frozen=True)
class Threat:
    """A norm with a radius, or another kind of threat with its options."""

    name: str
    radius: Fraction = Fraction(0)
    options: Mapping[str, Any] | None = field(default=None, hash=False)
    """None for a ball."""

    @property
    def is_ball(self) -> bool:
        return self.options is None

    @property
    def norm(self) -> str:
        """The name of a ball."""
        return self.name

    @classmethod
    def parse(cls, norm: object, radius: object) -> "Threat":
        threat = cls(norm_name(norm), parse_radius(radius))
        if threat.norm == "linf" and threat.radius >= 1:
            raise MuonbenchError(
                f"an L∞ radius of {radius} covers every image, as pixels are in [0,1]: did you mean {radius}/255?"
            )
        return threat

    def __str__(self) -> str:
        if self.options is None:
            return f"{label(self.name)} {format_radius(self.radius)}"
        shown = {key: f"{value:g}" if isinstance(value, float) else value for key, value in self.options.items()}
        sizes = ",".join(f"{key}={value}" for key, value in shown.items() if value is not None)
        return f"{label(self.name)} {sizes}".rstrip()

    def to_header(self) -> dict[str, str]:
        """For a file of counterexamples."""
        size = {"radius": str(self.radius)} if self.is_ball else {"options": json.dumps(self.options)}
        return {"norm": self.name} | size

    @classmethod
    def from_header(cls, header: Mapping[str, str]) -> "Threat":
        if "options" in header:
            return cls(header["norm"], options=json.loads(header["options"]))
        return cls.parse(header["norm"], header["radius"])


def split_radii(items: str | Iterable[str]) -> dict[str, list[str]]:
    """`linf=2/255,4/255` and `linf=8/255,l2=0.5` as lists of radii by norm."""
    radii: dict[str, list[str]] = {}
    for item in [items] if isinstance(items, str) else items:
        norm = None
        for part in str(item).split(","):
            name, equals, radius = part.rpartition("=")
            if not equals and radius.strip().isdigit() and norm and radii[norm][-1].strip() == "0":
                raise MuonbenchError(f"{item!r} is ambiguous: write 0.{radius}, or 0,{radius}.0 for two radii")
            norm = norm_name(name) if equals else norm
            if not norm:
                raise MuonbenchError(f"cannot read {item!r}: name the norm, as in linf=8/255")
            radii.setdefault(norm, []).append(radius)
    return radii


def parse_threats(value: Mapping[str, Any] | str | Iterable[Any]) -> list[Threat]:
    """Threats by norm, then by growing radius, from `{"linf": "8/255", "l2": [0.25, 0.5]}` or the CLI's form."""
    if not isinstance(value, Mapping):
        items = [value] if isinstance(value, str) else value
        value = split_radii(f"{item.norm}={item.radius}" if isinstance(item, Threat) else item for item in items)
    threats = {
        Threat.parse(norm, radius)
        for norm, radii in value.items()
        for radius in (radii if isinstance(radii, list | tuple) else [radii])
    }
    order = in_order(threat.norm for threat in threats)
    return sorted(threats, key=lambda threat: (order.index(threat.norm), threat.radius))
