"""Whether a compiled, captured or reduced-precision computation agrees with the eager fp32 one."""

from collections.abc import Callable, Mapping

from torch import Tensor

from muonbench.errors import MuonbenchError, brief
from muonbench.runtime.device import Runtime
from muonbench.runtime.memory import is_out_of_memory

Values = Mapping[str, Tensor]
"""What a computation gave, by the words that a message calls each part."""


def _error(found: Tensor, expected: Tensor) -> float:
    return float(((found - expected).norm() / expected.norm().clamp_min(1e-12)).nan_to_num(1e9, 1e9))


def mismatch(
    compute: Callable[[], Values], expected: Values, tolerances: Mapping[str, float], again: Values | None = None
) -> str | None:
    """What is wrong with the result of `compute`, if anything. `tolerances` are relative errors.

    `again` is the eager result with other random numbers, and twice its own error is allowed too.
    """
    try:
        found = compute()
    except Exception as error:  # A compiler or a driver may raise anything.
        if is_out_of_memory(error):
            raise
        return f"it raised {brief(error.__cause__ or error if isinstance(error, MuonbenchError) else error)}"
    for name, value in expected.items():
        allowed = tolerances[name] + (2 * _error(again[name], value) if again else 0)
        if (share := _error(found[name], value)) > allowed:
            return f"its {name} differs from the eager fp32 one by {min(share, 99.0):.0%}"
    return None


def simpler(runtime: Runtime) -> Runtime:
    """The next thing to try when `runtime` has failed its check."""
    return Runtime(runtime.device, runtime.precision if runtime.compile else "fp32")


def fallback_notice(runtime: Runtime, cause: str) -> str:
    return f"The {runtime.path} path failed its self-check: {cause}. Going on with the {simpler(runtime).path} one."
