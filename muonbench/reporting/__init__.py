"""Leaderboards, figures and the CI gate, from records alone. No torch."""
