"""Typed descriptions of threats, recipes, models and runs. No torch."""
