"""Registries of optimizers, objectives, architectures, attacks, adversaries, certifiers, norms and threats."""

import inspect
import pkgutil
import re
from collections.abc import Callable, Mapping
from importlib import import_module
from importlib.metadata import entry_points
from typing import TYPE_CHECKING, Any, TypeVar

from muonbench.errors import MuonbenchError, located, unknown
from muonbench.source_files import source_digest

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Entry = TypeVar("Entry", bound=Callable[..., Any])


class Registry:
    """Names that come from the modules of one package, from an entry-point group, or from `register`."""

    def __init__(self, kind: str, package: str, group: str) -> None:
        self.kind, self._package, self._group = kind, package, group
        own_file = ", or give FILE.py:FUNCTION" * (kind == "architecture")
        self.advice = f"For one of your own, pass --plugin FILE.py{own_file}."
        self._entries: dict[str, Callable[..., Any]] = {}
        self._patterns: dict[str, re.Pattern[str]] = {}
        self._code: dict[Callable[..., Any], str] = {}
        self._loaded = False

    def register(self, name: str, pattern: str | None = None) -> Callable[[Entry], Entry]:
        """Decorator. With `pattern`, the entry serves every matching name and gets its named groups as keywords."""

        def add(entry: Entry) -> Entry:
            if not self._is_ours(entry):
                self._load()
                if self._is_ours(self._entries.get(name.lower())):
                    raise MuonbenchError(f"the {self.kind} {name!r} is built in; register yours under another name")
            self._add(name if pattern else name.lower(), entry)
            if pattern:
                self._patterns[name] = re.compile(pattern, re.IGNORECASE)
            return entry

        return add

    def names(self) -> list[str]:
        self._load()
        return sorted({*self._entries, *(point.name.lower() for point in entry_points(group=self._group))})

    def summaries(self) -> dict[str, str]:
        """The first line of each entry's docstring. A plug-in is not imported for it."""
        docs = {name: self._entries[name].__doc__ if name in self._entries else "A plug-in." for name in self.names()}
        return {name: (text or "").strip().partition("\n")[0] for name, text in docs.items()}

    def find(self, name: str) -> tuple[Callable[..., Any], dict[str, str]] | None:
        """The entry for `name`, and the arguments that the name itself carries."""
        self._load()
        key = name.strip().lower()
        if key in self._entries and key not in self._patterns:
            return self._entries[key], {}
        for label, pattern in self._patterns.items():
            if match := pattern.fullmatch(name.strip()):
                return self._entries[label], match.groupdict()
        for point in entry_points(group=self._group):
            if point.name.lower() == key:
                try:
                    self._add(key, point.load())
                except Exception as error:
                    raise MuonbenchError(f"the {self.kind} plug-in {point.value} failed: {located(error)}") from error
                return self._entries[key], {}
        return None

    def get(self, name: str) -> tuple[Callable[..., Any], dict[str, str]]:
        found = self.find(name)
        if found is None:
            raise unknown(self.kind, name, self.names(), self.advice)
        return found

    def code(self, name: str) -> str:
        """The hash of a plug-in's files as they were when it was loaded. Empty for any other name."""
        found = self.find(name)
        return self._code.get(found[0], "") if found else ""

    def code_of(self, entry: Callable[..., Any]) -> str:
        """The same for an entry, which need not be registered."""
        return self._code[entry] if entry in self._code else source_digest([entry])

    def _add(self, key: str, entry: Callable[..., Any]) -> None:
        self._entries[key] = entry
        if not self._is_ours(entry):
            self._code[entry] = source_digest([entry])

    def _is_ours(self, entry: object) -> bool:
        return getattr(entry, "__module__", "").startswith(self._package + ".")

    def _load(self) -> None:
        if not self._loaded:
            self._loaded = True
            for module in pkgutil.walk_packages(import_module(self._package).__path__, f"{self._package}."):
                import_module(module.name)


def _option_type(factory: Callable[..., Any], name: str, default: Any) -> "TypeAdapter[Any] | None":
    """From its annotation. None where that can't be relied on: it is a library's, or its own default does not fit."""
    from pydantic import ConfigDict, TypeAdapter

    if str(getattr(factory, "__module__", "")).partition(".")[0] in ("torch", "timm", "torchvision"):
        return None
    try:
        annotation = inspect.signature(factory, eval_str=True).parameters[name].annotation
        option_type = TypeAdapter(annotation, config=ConfigDict(coerce_numbers_to_str=True))
        if default is not None:
            _fitted(default, option_type)
    except Exception:  # An annotation may be absent, or any expression.
        return None
    return option_type


def _fitted(value: Any, option_type: "TypeAdapter[Any]") -> Any:
    """`value` as it was given, but 8.0 as 8 for an `int`. One item may stand for a list. Else a `ValueError`."""
    from pydantic import ValidationError

    from muonbench.options import listed

    is_a_list = option_type.core_schema["type"] in ("list", "tuple")
    try:
        typed = option_type.validate_python(listed(value) if is_a_list else value)
    except ValidationError as error:
        raise ValueError(
            error.errors()[0]["msg"].replace("Input", "it").replace("greater than or equal to", "at least")
        ) from None
    if isinstance(value, str | bool) and type(typed) in (int, float):
        raise ValueError("it takes a number")
    return typed if type(typed) is int else value


def resolve_options(
    factory: Callable[..., Any], given: Mapping[str, Any], owner: str, supplied: tuple[str, ...] = ()
) -> dict[str, Any]:
    """`given` over the factory's own defaults, so that what is recorded is all that ran.

    An option that the factory lacks is refused, and so is a value that does not fit its annotation or, where it has
    none, a word in place of a number or a switch.
    `supplied` names the arguments that the caller passes itself.
    """
    parameters = inspect.signature(factory).parameters.values()
    defaults = {p.name: p.default for p in parameters if p.name not in supplied and p.default is not p.empty}
    known = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)} - set(supplied)
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    given = dict(given)
    for key, value in given.items():
        if key in supplied or (key not in known and not open_ended):
            raise unknown(f"option of {owner}", key, known)
        default = defaults.get(key)
        if isinstance(default, int | float) and not isinstance(value, int | float):
            wanted = "true or false" if isinstance(default, bool) else "a number"
            raise MuonbenchError(f"the option {key} of {owner} takes {wanted}, not {value!r}")
        if option_type := _option_type(factory, key, default):
            try:
                given[key] = _fitted(value, option_type)
            except ValueError as error:
                raise MuonbenchError(f"the option {key} of {owner} cannot be {value!r}: {error}") from None
    plain = {k: v for k, v in defaults.items() if isinstance(v, bool | int | float | str | tuple)}
    return {k: list(v) if isinstance(v, tuple) else v for k, v in (plain | given).items()}


OPTIMIZERS = Registry("optimizer", "muonbench.optimizers", "muonbench.optimizers")
ARCHITECTURES = Registry("architecture", "muonbench.architectures", "muonbench.architectures")
OBJECTIVES = Registry("objective", "muonbench.objectives", "muonbench.objectives")
ADVERSARIES = Registry("adversary", "muonbench.training.adversaries", "muonbench.adversaries")
ATTACKS = Registry("attack", "muonbench.attacks", "muonbench.attacks")
NORMS = Registry("norm", "muonbench.threats", "muonbench.norms")
CERTIFIERS = Registry("certifier", "muonbench.certifiers", "muonbench.certifiers")
THREATS = Registry("threat", "muonbench.threats", "muonbench.threats")

register_optimizer = OPTIMIZERS.register
register_architecture = ARCHITECTURES.register
register_objective = OBJECTIVES.register
register_attack = ATTACKS.register
register_norm = NORMS.register
register_threat = THREATS.register
register_certifier = CERTIFIERS.register
