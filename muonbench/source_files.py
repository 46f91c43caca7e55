"""The user's own Python files behind a plug-in or a model, as one hash. Any edit to one of them changes it."""

import ast
import hashlib
import inspect
import linecache
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from muonbench.errors import is_library
from muonbench.store import digest

_THIS_PROCESS = uuid.uuid4().hex


def is_installed(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


@lru_cache(1024)
def _imports(source: bytes) -> list[tuple[int, list[str]]]:
    """Wherever they stand in the file: each import's number of leading dots, and the parts of its name."""
    found = []
    with suppress(SyntaxError, ValueError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
                found += [(level, f"{start}.{alias.name}".strip(".").split(".")) for alias in node.names]
    return found


def imported_files(file: Path, package: str = "") -> set[Path]:
    """`file`, and the files that it imports, directly or not. Of installed packages, only `package` is followed."""
    own = [folder for folder in (Path(entry).resolve() for entry in sys.path) if not is_installed(folder)]
    homes = [folder.parent for folder in file.parents if folder.name == package]
    waiting, found = [file.resolve()], set[Path]()
    while waiting:
        if (path := waiting.pop()) in found or not path.is_file():
            continue
        found.add(path)
        for level, parts in _imports(path.read_bytes()):
            roots = list(path.parents[level - 1 : level]) if level else [file.resolve().parent, *own]
            if not level and parts[0] == package:
                roots += homes
            for root in roots if level or not is_library(parts[0]) else ():
                stems = [root.joinpath(*parts[:count]) for count in range(1, len(parts) + 1)]
                waiting += [
                    each for stem in stems for each in (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
                ]
    return found


def _parts(root: Any) -> Iterator[Any]:
    """The functions and classes that `root` is made of, and the values that were bound to it."""
    if isinstance(root, partial):
        yield from (*_parts(root.func), *root.args, *root.keywords.values())
    elif inspect.ismethod(root):
        yield from _parts(root.__func__)
    elif inspect.isfunction(root):
        yield from (root, inspect.unwrap(root))
        for cell in () if is_library(root.__module__) else root.__closure__ or ():
            with suppress(ValueError):  # It is empty.
                yield cell.cell_contents
    else:
        yield from (root if inspect.isclass(root) else type(root)).__mro__


def _source(part: Any, installed_too: bool) -> Iterator[str]:
    functions = [part] if inspect.isfunction(part) else list(filter(inspect.isfunction, vars(part).values()))
    names = {each.__code__.co_filename for each in functions if each.__module__ == part.__module__}
    for name in names or filter(None, [getattr(sys.modules.get(part.__module__), "__file__", None)]):
        if (path := Path(name)).is_file():
            followed = installed_too or not is_installed(path)
            files = imported_files(path, part.__module__.partition(".")[0]) if followed else [path]
            yield from (hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
        elif cell := linecache.getlines(name):  # Of a notebook.
            yield digest(cell)
        elif len(names) == 1:  # Beside a file, it is a method that a dataclass has generated.
            yield f"{_THIS_PROCESS} {id(part)}"  # Code without a text is never the same as any other.


def source_digest(roots: Iterable[Any], installed_too: bool = True) -> str:
    """A hash of the files behind functions, classes or instances. It is empty if all of them are ours or a
    dependency's."""
    sources, bound = set[str](), []
    for part in {id(part): part for root in roots for part in _parts(root)}.values():
        if isinstance(part, bool | int | float | str):
            bound.append(repr(part))
        elif inspect.isfunction(part) or inspect.isclass(part):
            bound.append(part.__name__)
            sources.update(() if is_library(part.__module__) else _source(part, installed_too))
    return digest([sorted(sources), bound]) if sources else ""
