"""The attack that sees only which class a model gives, with a hard budget of queries for each image."""
