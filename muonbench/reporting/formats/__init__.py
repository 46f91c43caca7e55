"""One renderer a format. Each takes a `Report` and escapes all text that came from a user."""
