"""One file a format. Each has `render`, and a `SIGNATURE` by which an earlier report is known and may be replaced."""
