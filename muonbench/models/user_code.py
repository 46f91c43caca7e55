"""Networks defined in a user's own Python file. Callers check `trust_code` before they come here."""

import importlib.util
import sys
from pathlib import Path

from torch import nn

from muonbench.errors import MuonbenchError, located, unknown
from muonbench.store import digest


def run_factory(file: Path, function: str) -> tuple[nn.Module, list[Path]]:
    """Call `function` of `file`. Also returns the files of its folder that it imported, itself among them."""
    folder, before = file.resolve().parent, set(sys.modules)
    spec = importlib.util.spec_from_file_location(f"muonbench_user_{digest(str(file.resolve()))[:12]}", file)
    if spec is None or spec.loader is None or not file.is_file():
        raise MuonbenchError(f"there is no Python file at {file}")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(folder))
    bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        spec.loader.exec_module(module)
        if not hasattr(module, function):
            raise unknown(f"function in {file}", function, [k for k, v in vars(module).items() if callable(v)])
        network = getattr(module, function)()
    except MuonbenchError:
        raise
    except (Exception, SystemExit) as error:
        raise MuonbenchError(f"{file}:{function} failed: {located(error)}") from error
    finally:
        sys.dont_write_bytecode = bytecode
        sys.path.remove(str(folder))
        siblings = _forget_siblings(folder, set(sys.modules) - before)
    if not isinstance(network, nn.Module):
        raise MuonbenchError(f"{file}:{function} returned a {type(network).__name__}, not a torch.nn.Module")
    return network, sorted({folder / file.resolve().name, *siblings})


def _forget_siblings(folder: Path, imported: set[str]) -> list[Path]:
    """Drop the modules that came from `folder`, so that the next model's `layers.py` is its own."""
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
