"""Attacks under the threats `l0` and `patch`."""
