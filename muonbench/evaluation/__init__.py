"""Running suites of attacks on a model and turning their per-sample outcomes into a record."""
