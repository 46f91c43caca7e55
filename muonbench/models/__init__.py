"""Architectures, one family a file, and the model folders that hold their weights."""
