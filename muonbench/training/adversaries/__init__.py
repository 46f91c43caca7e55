"""The attacks that make training examples, one a file."""
