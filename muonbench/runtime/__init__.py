"""Devices, precision, randomness, ranks, and the fast copy of a model that attacks search on."""
