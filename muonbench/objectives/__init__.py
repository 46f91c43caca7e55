"""Training losses, one a file. `base` says what an objective is given."""
