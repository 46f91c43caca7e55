"""The geometry of each threat model, one norm a file."""
