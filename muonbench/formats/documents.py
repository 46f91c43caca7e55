"""Reading and writing JSON and TOML files."""

import json
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar

from pydantic import BaseModel, ValidationError

from muonbench.errors import MuonbenchError
from muonbench.formats import migrate
from muonbench.outputs import FileKind, write

MAX_BYTES = 32 * 2**20
MAX_STORED_BYTES = 2**30
"""For a file that muonbench wrote. A record of the most samples, with curves, takes some hundreds of MiB."""
MAX_NESTING = 32
Model = TypeVar("Model", bound=BaseModel)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            limit = MAX_STORED_BYTES if b'"format": "muonbench.' in file.read(64) else MAX_BYTES
        if path.stat().st_size > limit:
            raise MuonbenchError(f"{path} is larger than the limit of {limit >> 20} MiB")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise MuonbenchError(f"cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise MuonbenchError(f"{path} is not UTF-8 text; save it as UTF-8") from error


def _check_nesting(content: Any) -> None:
    level = [content]
    for _ in range(MAX_NESTING):
        children = (item for own in level for item in (own.values() if isinstance(own, dict) else own))
        if not (level := [item for item in children if isinstance(item, dict | list)]):
            return
    raise RecursionError


def _read(path: Path, language: str, parse: Callable[[str], Any]) -> dict[str, Any]:
    try:
        content = parse(read_text(path))
        _check_nesting([content])
    except RecursionError:
        raise MuonbenchError(f"{path} is nested more than {MAX_NESTING} deep, which is the limit") from None
    except ValueError as error:
        raise MuonbenchError(f"{path} is damaged or is not {language}: {error}") from error
    if not isinstance(content, dict):
        raise MuonbenchError(f"{path} does not hold a {language} object")
    return content


def read_json(path: Path) -> dict[str, Any]:
    return _read(path, "JSON", json.loads)


def read_toml(path: Path) -> dict[str, Any]:
    return _read(path, "TOML", tomllib.loads)


def parse_pairs(items: Iterable[str]) -> dict[str, Any]:
    """`KEY=VALUE` items; a value is a number, a switch or a comma-separated list of numbers where it reads as one."""
    pairs = {}
    for item in items:
        key, equals, text = (part.strip() for part in item.partition("="))
        if not key or not equals:
            raise MuonbenchError(f"cannot read the option {item!r}: write KEY=VALUE")
        pairs[key.lower().replace("-", "_")] = _value(text)
    return pairs


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    for number in (int, float):
        try:
            return number(text)
        except ValueError:
            pass
    return [_value(part.strip()) for part in text.strip("()[]").split(",")] if "," in text else text


def validate(kind: type[Model], content: Mapping[str, Any], source: object) -> Model:
    """`content` as `kind`, or one refusal that names `source` and the first wrong field."""
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        field = ".".join(map(str, problem["loc"]))
        cause = problem["msg"].removeprefix("Value error, ")
        raise MuonbenchError(f"{source}: {field + ': ' if field else ''}{cause}") from None
    except MuonbenchError as error:
        raise MuonbenchError(f"{source}: {error}") from None


class Document(BaseModel):
    """A stored JSON file that names its format and version. An older one is migrated as it is read."""

    FORMAT: ClassVar[str]
    VERSION: ClassVar[int] = 4

    @classmethod
    def load(cls, path: str | Path) -> Self:
        return cls.from_dict(read_json(Path(path)), path)

    @classmethod
    def from_dict(cls, content: Mapping[str, Any], source: object) -> Self:
        version = content.get("version")
        if content.get("format") != cls.FORMAT or not isinstance(version, int) or version < 1:
            raise MuonbenchError(f"{source} is not a {cls.FORMAT.replace('.', ' ')}")
        if version > cls.VERSION:
            raise MuonbenchError(
                f"{source} has the newer format version {version}; this muonbench reads up to {cls.VERSION}: upgrade it"
            )
        return validate(cls, migrate.document(content), f"{source} is damaged")

    def to_dict(self) -> dict[str, Any]:
        return {"format": self.FORMAT, "version": self.VERSION} | self.model_dump(mode="json")

    @classmethod
    def file_kind(cls) -> FileKind:
        return FileKind(f"a {cls.FORMAT.replace('.', ' ')}", rf'"format": ?"{cls.FORMAT}"')

    def to_text(self) -> str:
        text = _layout(self.to_dict()) + "\n"
        if len(text) > MAX_STORED_BYTES:
            raise MuonbenchError(
                f"{self.file_kind().description} can't be larger than the limit of {MAX_STORED_BYTES >> 20} MiB"
            )
        return text

    def save(self, path: str | Path) -> None:
        write(Path(path), self.to_text(), self.file_kind())


def _layout(value: Any, indent: str = "") -> str:
    """JSON with one key a line and each list of numbers on one line, which keeps diffs short."""
    inner = indent + " "
    if isinstance(value, dict) and value:
        lines = (f"{inner}{json.dumps(key)}: {_layout(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return "[\n" + ",\n".join(inner + _layout(item, inner) for item in value) + f"\n{indent}]"
    return json.dumps(value)
