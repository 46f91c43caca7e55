"""Proofs that an image has no counterexample in a ball. They bound robust accuracy from below."""
