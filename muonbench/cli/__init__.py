"""The command line, one file a command. A command imports its engine when it runs, so `--help` is quick."""

import io
import logging
import os
import signal
import sys
from typing import Any

import click

from muonbench import __version__
from muonbench.cli import (
    attack,
    check,
    demo,
    doctor,
    import_model,
    inspect,
    listing,
    report,
    show,
    sweep,
    train,
    verify,
)
from muonbench.cli.flags import is_first_rank, plugin_flag
from muonbench.errors import Interrupted, MuonbenchError, printable

_RESUMES = "Finished work is kept; the same command goes on"


class _Terminated(BaseException):
    """Not an `Exception`, which an evaluation would record as the failure of an attack."""


def _terminate(*_: object) -> None:
    raise _Terminated


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo("Warning: " * (record.levelno >= logging.WARNING) + printable(record.getMessage()), err=True)


class _Group(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Tables hold characters such as ∞, which the encoding that Windows gives a pipe lacks."""
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors="backslashreplace")
        return super().main(*args, **kwargs)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """A --plugin loads torch while the arguments are parsed, and this must come before that."""
        # By default torch's idle threads spin, which on shared cores takes the time of the busy ones.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        log, handler = logging.getLogger("muonbench"), _Stderr()
        level, before = log.level, signal.signal(signal.SIGTERM, _terminate)
        log.addHandler(handler)
        log.setLevel(logging.INFO if is_first_rank() else logging.WARNING)
        try:
            return super().invoke(ctx)
        except MuonbenchError as error:
            message, code = str(error), error.exit_code
        except BrokenPipeError:
            raise
        except OSError as error:
            message, code = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}", 2
        except KeyboardInterrupt:
            message, code = f"interrupted. {_RESUMES}", 130
        except _Terminated:
            message, code = f"stopped. {_RESUMES}", Interrupted.exit_code
        finally:
            log.removeHandler(handler)
            log.setLevel(level)
            signal.signal(signal.SIGTERM, before)
        click.echo(f"Error: {printable(message)}", err=True)
        ctx.exit(code)


@click.group(
    cls=_Group,
    params=[plugin_flag()],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__)
def main() -> None:
    """Train image classifiers against L-inf, L2 and L1 attacks, and measure how robust they are.

    Exit codes: 0 success; 1 a failed check or verification, or a diverged run; 2 bad input.
    """


for _module in (demo, train, attack, report, check, show, verify, import_model, inspect, sweep, doctor, listing):
    main.add_command(_module.command)
