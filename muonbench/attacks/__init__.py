"""Attacks, one family a file. An attack proposes points; the arena's verifier alone decides whether one fools."""
