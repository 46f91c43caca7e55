"""A network behind its adapter and its normalisation, in memory and on disk."""
