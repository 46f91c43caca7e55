"""Attacks, one family a file. An attack proposes points; the verifier alone decides whether one fools."""
