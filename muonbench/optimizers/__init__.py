"""Optimizers, one a file. Each is built from parameter groups tagged with a role, and steps through a closure."""
