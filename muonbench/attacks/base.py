"""What every attack is: a set of typed options, and stages that propose points to an arena."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import ConfigDict, Field

from muonbench.arena.arena import Arena
from muonbench.errors import MuonbenchError
from muonbench.formats.documents import parse_pairs, validate
from muonbench.options import Options
from muonbench.plugins import ATTACKS

Count = Annotated[int, Field(ge=1, le=10**6)]
EVERY_THREAT = ("*",)


class CannotRun(Exception):
    """A stage can't take this model or these images. It is recorded as not run, and its stand-in runs."""


@dataclass(frozen=True)
class Stage:
    """A part of an attack whose results are stored and resumed alone. It gets the samples that are not yet fooled."""

    name: str
    run: Callable[[Arena], object]
    black_box: bool = False
    stand_in: "Attack | None" = None
    """Runs instead, if this stage raises `CannotRun`."""
    pooled: bool = False
    """Whether it may get several batches of samples at once, and so fill its passes with the hard ones of them all.

    It must then take them through `arena.batches`, and draw all its noise from `arena.noise`.
    """
    tolerates_bf16: bool = False
    """Whether it may search in bf16. It must then finish its close calls within `arena.model.in_fp32()`."""


class Attack(Options):
    """Subclass it, declare options as fields, define `run`, and register it with `register_attack`."""

    model_config = ConfigDict(frozen=True)

    black_box: ClassVar[bool] = False
    """Whether it works without the model's gradients, so that its success points to masking."""
    norms: ClassVar[tuple[str, ...] | None] = None
    """The names of the threats that it is defined for: None for every ball, and `EVERY_THREAT` for all."""
    pooled: ClassVar[bool] = False
    """See `Stage.pooled`."""
    tolerates_bf16: ClassVar[bool] = False
    """See `Stage.tolerates_bf16`. Rounding stalls any search that compares losses which differ little."""

    def run(self, arena: Arena) -> object:
        """Give candidate points to `arena.look` or `arena.submit`, or return one for each sample of `arena.x`."""
        raise NotImplementedError(f"{type(self).__name__} defines neither run() nor stages()")

    def stages(self) -> list[Stage]:
        return [Stage("", self.run, self.black_box, pooled=self.pooled, tolerates_bf16=self.tolerates_bf16)]


def attack_from_spec(spec: str) -> Attack:
    """The registered attack that a text such as `pgd` or `pgd:steps=50,restarts=2` describes."""
    name, _, text = spec.strip().partition(":")
    kind: Any = ATTACKS.get(name)[0]
    if not (isinstance(kind, type) and issubclass(kind, Attack)):
        raise MuonbenchError(f"the attack {name} must be a subclass of muonbench.Attack")
    return validate(kind, parse_pairs(text.split(",")) if text else {}, f"the attack {name}")
