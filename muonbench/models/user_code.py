"""Networks and plug-ins defined in a user's own Python file. Callers check `trust_code` before they come here."""

import hashlib
import importlib.util
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from inspect import signature
from pathlib import Path
from types import MappingProxyType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from muonbench.errors import MuonbenchError, located, unknown
from muonbench.formats.documents import validate
from muonbench.formats.manifest import Code
from muonbench.models.black_box import BlackBox
from muonbench.models.modes import note_frozen_layers
from muonbench.plugins import resolve_options
from muonbench.source_files import imported_files
from muonbench.store import digest


class OwnNetwork(NamedTuple):
    network: nn.Module
    code: Code | None
    files: dict[str, bytes]
    """The contents of the files that `code` names."""
    options: Mapping[str, Any] = MappingProxyType({})
    """The arguments of the user's function, with the defaults of those that it was not given."""

    def for_classes(self, classes: int | None, are_all: bool = True) -> "OwnNetwork":
        """A black box that gives labels can't show how many there are."""
        if not isinstance(self.network, BlackBox):
            return self
        return self._replace(network=self.network.for_classes(classes, are_all))


def split_factory(source: str) -> tuple[Path, str] | None:
    """The file and the function of `FILE.py:FUNCTION`; None for any other name."""
    if source.lower().endswith(".py"):
        raise MuonbenchError(f"name the function that builds the model, as in {source}:build")
    file, _, function = source.rpartition(":")
    return (Path(file), function) if file.lower().endswith(".py") else None


def require_trust(source: object, trust_code: bool) -> None:
    if not trust_code:
        raise MuonbenchError(f"opening {source} runs its code. If you trust it, pass --trust-code (trust_code=True)")


@contextmanager
def _running(file: Path, siblings: list[Path] | None) -> Iterator[ModuleType]:
    """The module of `file`, which can import from its own folder. Given `siblings`, those imports are listed there and
    then forgotten, so that the next model's `layers.py` is its own."""
    folder = file.resolve().parent
    earlier = {} if siblings is None else _set_aside(folder, imported_files(file))
    before = set(sys.modules)
    spec = importlib.util.spec_from_file_location(f"muonbench_user_{digest(str(file.resolve()))[:12]}", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise MuonbenchError(f"there is no Python file at {file}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(folder))
    bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        spec.loader.exec_module(module)
        yield module
    except MuonbenchError:
        raise
    except (Exception, SystemExit) as error:
        raise MuonbenchError(f"{file} failed: {located(error)}") from error
    finally:
        sys.dont_write_bytecode = bytecode
        sys.path.remove(str(folder))
        if siblings is not None:
            siblings += _forget_siblings(folder, set(sys.modules) - before)
        sys.modules.update(earlier)


def _set_aside(folder: Path, files: set[Path]) -> dict[str, ModuleType]:
    """Modules that the caller has imported already are read again, as they may have been edited since."""
    stems = (file.relative_to(folder).with_suffix("") for file in files if file.is_relative_to(folder))
    names = {".".join(stem.parts).removesuffix(".__init__") for stem in stems}
    ours = (name for name in names if Path(getattr(sys.modules.get(name), "__file__", None) or "").resolve() in files)
    return {name: sys.modules.pop(name) for name in list(ours)}


def load_plugin(file: Path) -> None:
    """Run `file` for what it registers."""
    with _running(file, None):
        pass


def _as_black_box(value: Any) -> BlackBox | None:
    """A function is taken for a predict function if it needs one argument, and that is none of a builder's."""
    if isinstance(value, nn.Module) or not callable(value):
        return value if isinstance(value, BlackBox) else None
    parameters = signature(value).parameters.values()
    needed = [p for p in parameters if p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return BlackBox(value) if len(needed) == 1 and needed[0].name not in ("classes", "shape") else None


def _giving(box: BlackBox) -> Callable[[], BlackBox]:
    return lambda: box


def run_factory(
    file: Path,
    function: str,
    arguments: Mapping[str, Any],
    offered: Mapping[str, Any] | None = None,
    keep_defaults: bool = False,
    may_be_black_box: bool = False,
) -> OwnNetwork:
    """Call `function` of `file` with `arguments`, and with those of `offered` that it has a parameter for.

    With `keep_defaults`, a parameter that has a default is not offered anything. Where the model
    `may_be_black_box`, the function may return one, be one, or be the predict function of one.
    """
    siblings: list[Path] = []
    with _running(file, siblings) as module:
        if not hasattr(module, function):
            raise unknown(f"function in {file}", function, [k for k, v in vars(module).items() if callable(v)])
        factory = getattr(module, function)
        if may_be_black_box and not arguments and (box := _as_black_box(factory)):
            factory = _giving(box)
        takes = [p.name for p in signature(factory).parameters.values() if p.default is p.empty or not keep_defaults]
        wanted = {name: value for name, value in (offered or {}).items() if name in takes}
        defaults = resolve_options(factory, arguments, f"{file}:{function}")
        keywords = wanted | dict(arguments)
        network = factory(**{k: tuple(v) if k == "shape" else v for k, v in keywords.items()})
    if not isinstance(network, nn.Module):
        raise MuonbenchError(
            f"{file}:{function} returned a {type(network).__name__}, not a torch.nn.Module or a muonbench.BlackBox"
        )
    if isinstance(network, BlackBox) and not may_be_black_box:
        raise MuonbenchError(f"{file}:{function} returned a black box, which can only be measured")
    note_frozen_layers(network)
    return own_network(network, file, function, keywords, siblings)._replace(options=defaults | keywords)


def own_network(
    network: nn.Module, file: Path, function: str, arguments: dict[str, Any], siblings: Iterable[Path] = ()
) -> OwnNetwork:
    file = file.resolve()
    files = {each.relative_to(file.parent).as_posix(): each.read_bytes() for each in sorted({file, *siblings})}
    return OwnNetwork(network, listed_code(file.name, function, arguments, files), files)


def listed_code(entry: str, function: str, arguments: dict[str, Any], files: Mapping[str, bytes]) -> Code:
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return validate(Code, {"entry": entry, "function": function, "files": hashes, "arguments": arguments}, entry)


def _forget_siblings(folder: Path, imported: set[str]) -> list[Path]:
    files = []
    for name in imported:
        stem = folder.joinpath(*name.split("."))
        origin = vars(sys.modules[name]).get("__file__") if hasattr(sys.modules[name], "__dict__") else None
        if origin in (str(stem.with_suffix(".py")), str(stem / "__init__.py")):
            files.append(Path(origin))
            del sys.modules[name]
        elif origin is None and stem.is_dir() and hasattr(sys.modules[name], "__path__"):
            del sys.modules[name]
    return files
