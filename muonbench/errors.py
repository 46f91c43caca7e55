"""Refusals, and the wording that they share."""

from collections.abc import Iterable
from difflib import get_close_matches


class MuonbenchError(Exception):
    """The base of every refusal. Its message is complete without a traceback."""

    exit_code = 2


class Diverged(MuonbenchError):
    """The training loss or the weights stopped being finite."""

    exit_code = 1


class Interrupted(MuonbenchError):
    """A signal stopped the work after its state was saved."""

    exit_code = 143


class Busy(MuonbenchError):
    """Another process holds the lock on this work."""


def unknown(kind: str, name: str, valid: Iterable[str]) -> MuonbenchError:
    """The refusal of a name that is not among `valid`, with the nearest one that is."""
    names = sorted(valid)
    nearest = get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    choices = f" Choose from: {', '.join(names) or 'none'}." if len(names) <= 20 else ""
    return MuonbenchError(f"unknown {kind} {name!r}.{hint}{choices}")


def brief(error: BaseException) -> str:
    """Someone else's exception as one line of our message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
