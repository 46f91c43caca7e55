"""Round radii, at which a curve is searched and printed."""

from fractions import Fraction

_DECIMAL = [digit * Fraction(10) ** power for power in range(-6, 7) for digit in (1, 2, 5)]
_IN_255THS = [Fraction(2**power, 255) for power in range(8)]


def round_radii(norm: str) -> list[Fraction]:
    """In rising order, each about twice the one before."""
    return [*(each for each in _DECIMAL if each < _IN_255THS[0]), *_IN_255THS] if norm == "linf" else _DECIMAL


def ladder(norm: str, top: Fraction, rungs: int = 6) -> list[Fraction]:
    """It ends at `top`."""
    return [*(each for each in round_radii(norm) if each < 0.8 * top), top][-rungs:]
