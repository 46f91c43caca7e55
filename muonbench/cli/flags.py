"""Flags that several commands share."""

import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from muonbench.errors import MuonbenchError, printable

if TYPE_CHECKING:
    from muonbench.runtime.device import Runtime

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)

dataset = click.option(
    "--dataset", help="A name from `muonbench list datasets`, a folder of class folders, a .csv or an .npz."
)
data_dir = click.option("--data-dir", type=PATH, help="The data set's folder or its parent.  [default: data]")
trust_code = click.option("--trust-code", is_flag=True, help="Run the Python code that a model needs.")
device = click.option("--device", help="Such as cpu, cuda:1 or mps.  [default: cuda when present]")
workers = click.option("--workers", type=click.IntRange(min=0), default=4, help="Loader processes for image folders.")
_precision = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "bf16"], case_sensitive=False),
    default="auto",
    help="auto is bf16 on a GPU or CPU that has instructions for it. Verdicts are always fp32.",
)
_compile = click.option(
    "--compile/--no-compile", default=None, help="torch.compile.  [default: on CUDA, for training and long attacks]"
)


def runtime(command: Callable[..., Any]) -> Callable[..., Any]:
    return device(_precision(_compile(command)))


def take_runtime(options: dict[str, Any]) -> "Runtime":
    """Removes the runtime's options from `options`."""
    from muonbench.runtime.device import Runtime, keep_freed_memory

    keep_freed_memory()
    wishes = {name: options.pop(name) for name in ("device", "precision", "compile") if name in options}
    return Runtime.choose(**wishes)


def is_first_rank() -> bool:
    """Under torchrun, only this process prints."""
    return os.environ.get("RANK", "0") == "0"


def _load_plugins(ctx: click.Context, option: click.Parameter, files: tuple[Path, ...]) -> None:
    if files:
        from muonbench.models.user_code import load_plugin

        try:
            for file in files:
                load_plugin(file)
        except MuonbenchError as error:
            click.echo(f"Error: {printable(str(error))}", err=True)
            ctx.exit(error.exit_code)


def plugin_flag() -> click.Option:
    """It may stand before the command's name or after it."""
    text = "Run this file first, for the optimizers, objectives, architectures, attacks and threats that it registers."
    return click.Option(
        ["--plugin"], multiple=True, type=PATH, metavar="FILE.py", expose_value=False, callback=_load_plugins, help=text
    )


def _set_level(ctx: click.Context, option: click.Parameter, given: bool) -> None:
    if given:
        ctx.meta["level"] = logging.WARNING if option.name == "quiet" else logging.DEBUG


def verbosity_flags() -> list[click.Option]:
    """They too may stand before the command's name or after it."""
    texts = {
        ("-q", "--quiet"): "Print only the result, and any warning.",
        ("-v", "--verbose"): "Also print each stage.",
    }
    return [
        click.Option(names, is_flag=True, expose_value=False, callback=_set_level, help=text)
        for names, text in texts.items()
    ]
