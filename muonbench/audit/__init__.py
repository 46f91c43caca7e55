"""`show` and `verify`, which reopen a record."""
