"""Whole studies: tune, train, attack and report."""
