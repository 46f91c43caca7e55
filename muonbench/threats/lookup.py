"""From what a user or a record calls a threat to the plug-in that defines it."""

from collections.abc import Mapping
from fractions import Fraction
from typing import Any

from muonbench.errors import MuonbenchError, unknown
from muonbench.formats.documents import validate
from muonbench.formats.threat import Threat, format_radius, norm_name, parse_threats
from muonbench.plugins import NORMS, THREATS
from muonbench.threats.ball import Ball
from muonbench.threats.base import ThreatModel


def threat_name(text: object) -> str:
    """As it is registered, from any spelling. A norm comes before another threat of the same name."""
    known = {norm_name(name): name for name in (*THREATS.names(), *NORMS.names())}
    if norm_name(text) not in known:
        raise unknown("norm or threat", str(text), known.values(), THREATS.advice)
    return known[norm_name(text)]


def is_norm(name: str) -> bool:
    return NORMS.find(name) is not None


def _kind(name: str) -> type[ThreatModel]:
    kind = THREATS.get(name)[0]
    if not (isinstance(kind, type) and issubclass(kind, ThreatModel)):
        raise MuonbenchError(f"the threat {name} must be a subclass of muonbench.ThreatModel")
    return kind


def threat_model(threat: Threat) -> ThreatModel:
    if threat.options is None:
        return Ball(norm=threat.name, radius=float(threat.radius))
    return validate(_kind(threat.name), threat.options, f"the threat {threat.name}")


def resolve_threat(name: str, size: Any, usual: Any) -> list[Threat]:
    """`size` is a table of options, a value for the first option, or None. `usual` is the data set's, in the same form.

    A ball may have several radii.
    """
    if is_norm(name):
        if isinstance(size, Mapping):
            for option in set(size) - {"radius"}:
                raise unknown(f"option of {name}", option, ["radius"])
            size = size.get("radius")
        if size is None and usual is None:
            raise MuonbenchError(
                f"this data set has no standard {name} radius: give --eps {name}=RADIUS, or leave it out of --norms"
            )
        return parse_threats({name: usual if size is None else size})
    kind = _kind(name)
    if isinstance(size, list | tuple) and len(size) == 1:
        size = format_radius(size[0]) if isinstance(size[0], Fraction) else size[0]
    if not isinstance(size, Mapping):
        if size is not None and not kind.model_fields:
            raise MuonbenchError(f"the threat {name} has no size to give")
        size = {} if size is None else {next(iter(kind.model_fields)): size}
    options = dict(usual or {}) | dict(size)
    for option in (each for each, field in kind.model_fields.items() if field.is_required() and each not in options):
        if set(options) <= set(kind.model_fields):
            raise MuonbenchError(f"this data set has no standard size for {name}: give --threat {name}:{option}=VALUE")
    return [Threat(name, options=validate(kind, options, f"the threat {name}").model_dump(mode="json"))]
