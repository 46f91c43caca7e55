"""Commands whose flags come from a class of typed options."""

import logging
from collections.abc import Mapping
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, get_args, get_origin

import click

from muonbench.cli.flags import PATH, is_first_rank, plugin_flag, verbosity_flags

if TYPE_CHECKING:
    from pydantic.fields import FieldInfo

_TYPES: dict[Any, click.ParamType] = {int: click.INT, float: click.FLOAT, Path: PATH}


_SHARED_GROUPS = {
    "Data": "dataset data-dir",
    "Device": "device precision compile batch-size workers",
    "General": "trust-code plugin quiet verbose help",
}


def _flag(name: str, field: "FieldInfo") -> click.Option:
    from muonbench.options import Flag

    hints = next((each for each in field.metadata if isinstance(each, Flag)), Flag())
    kind = field.annotation
    word = (hints.name or name).replace("_", "-")
    if len(get_args(kind)) == 2 and get_args(kind)[1] is type(None):
        kind = get_args(kind)[0]
    default = ",".join(field.default) if isinstance(field.default, list) else field.default
    shown = kind is not bool and not field.is_required() and default not in (None, "", {})
    default_text = f"  [default: {default}]" if shown else ""
    return click.Option(
        [f"--{word}/--no-{word}" if kind is bool else f"--{word}", name],
        type=_TYPES.get(kind),
        default=None,
        multiple=hints.repeats,
        metavar="|".join(get_args(kind)) if get_origin(kind) is Literal else hints.metavar,
        help=((field.description or "") + default_text).strip(),
    )


class Command(click.Command):
    """Every command takes --plugin. With `options`, it also has a flag for each field of that class.

    `options` is `module:Class`, and is imported only when it is needed. A flag that is not given is not passed on, so
    the field's default, or a file's value, holds. `groups` has the flags under each heading of the help.
    """

    def __init__(
        self, *args: Any, example: str, options: str | None = None, groups: Mapping[str, str] = {}, **kwargs: Any
    ) -> None:
        self._options = options
        self._groups = groups
        self._declared: list[click.Parameter] = []
        lines = "".join(f"\n  muonbench {line}" for line in example.splitlines())
        super().__init__(*args, **kwargs)
        self.epilog = f"\b\nExample:{lines}"
        self._params += [*verbosity_flags(), plugin_flag()]

    @property
    def params(self) -> list[click.Parameter]:
        if self._options and not self._declared:
            self._declared = [_flag(*item) for item in resolve_name(self._options).model_fields.items()]
            self._params[:0] = self._declared
        return self._params

    @params.setter
    def params(self, params: list[click.Parameter]) -> None:
        self._params = params

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rest = {
            max(each.opts, key=len)[2:]: row
            for each in self.get_params(ctx)
            if isinstance(each, click.Option) and (row := each.get_help_record(ctx))
        }
        sections = {title: [rest.pop(name) for name in names.split()] for title, names in self._groups.items()}
        for title, names in _SHARED_GROUPS.items():
            sections[title] = [rest.pop(name) for name in names.split() if name in rest]
        for title, rows in ({"Options": list(rest.values())} | sections).items():
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def invoke(self, ctx: click.Context) -> Any:
        level = ctx.meta.get("level", logging.INFO) if is_first_rank() else logging.WARNING
        logging.getLogger("muonbench").setLevel(level)
        absent = {flag.name for flag in self._declared if ctx.params[str(flag.name)] in (None, ())}
        ctx.params = {name: value for name, value in ctx.params.items() if name not in absent}
        return super().invoke(ctx)
