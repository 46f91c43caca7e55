"""The command line, one file a command. A command imports its engine when it runs, so `--help` is quick."""

import io
import logging
import os
import signal
import sys
from itertools import chain
from typing import Any

import click

from muonbench import __version__
from muonbench.cli import (
    attack,
    check,
    demo,
    doctor,
    export,
    import_model,
    inspect,
    listing,
    report,
    show,
    sweep,
    train,
    verify,
)
from muonbench.cli.flags import plugin_flag, verbosity_flags
from muonbench.errors import Interrupted, MuonbenchError, printable

_COMMANDS: dict[str, tuple[Any, ...]] = {
    "Measure a model": (import_model, attack, show, check, verify),
    "Train and compare": (train, export, sweep, report, inspect),
    "Get started": (demo, listing, doctor),
}
_RESUMES = "Finished work is kept; the same command goes on"


class _Terminated(BaseException):
    """Not an `Exception`, which an evaluation would record as the failure of an attack."""


def _terminate(*_: object) -> None:
    raise _Terminated


class _Stderr(logging.Handler):
    previous = ""

    def emit(self, record: logging.LogRecord) -> None:
        """A message is not repeated, as two models on the same data would say the same about it."""
        if record.getMessage() == self.previous:
            return
        self.previous = record.getMessage()
        start = click.style("Warning: ", "yellow") if record.levelno >= logging.WARNING else ""
        click.echo(start + printable(record.getMessage()), sys.stderr)  # A progress bar stands in for that stream.


class _Group(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Tables hold characters such as ∞, which the encoding that Windows gives a pipe lacks."""
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        return super().main(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A --plugin loads torch while the arguments are parsed, and these settings must come before that."""
        # By default torch's idle threads spin, which on shared cores takes the time of the busy ones.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        # An operation that Apple's device lacks, in a user's model or a library's optimizer, then runs on the CPU.
        os.environ.setdefault("PYTORCH_ENABLE_MPS_FALLBACK", "1")
        return super().parse_args(ctx, args)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, modules in _COMMANDS.items():
            with formatter.section(title):
                commands = (module.command for module in modules)
                formatter.write_dl([(f"{each.name:<8}", each.get_short_help_str(200)) for each in commands])

    def invoke(self, ctx: click.Context) -> Any:
        log = logging.getLogger("muonbench")
        handler = _Stderr()
        level = log.level
        earlier_handler = signal.signal(signal.SIGTERM, _terminate)
        log.addHandler(handler)
        ctx.color = False if os.environ.get("NO_COLOR") else None
        try:
            return super().invoke(ctx)
        except MuonbenchError as error:
            message = str(error)
            code = error.exit_code
        except BrokenPipeError:
            raise
        except OSError as error:
            message = str(error.strerror or error) + (f": {error.filename}" if error.filename else "")
            code = 2
        except KeyboardInterrupt:
            message = f"interrupted. {_RESUMES}"
            code = 130
        except _Terminated:
            message = f"stopped. {_RESUMES}"
            code = Interrupted.exit_code
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            signal.signal(signal.SIGTERM, earlier_handler)
        click.echo(click.style("Error: ", "red") + printable(message), err=True)
        ctx.exit(code)


@click.group(
    cls=_Group,
    params=[*verbosity_flags(), plugin_flag()],
    epilog="\b\nExample:\n  muonbench demo\n  muonbench attack --help",
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__)
def main() -> None:
    """Measure how robust an image classifier is, harden it, and compare optimizers.

    Exit codes: 0 success; 1 a failed check or verification, or a diverged run; 2 bad input.
    """


for _module in chain(*_COMMANDS.values()):
    main.add_command(_module.command)
