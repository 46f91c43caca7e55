"""The harness that attacks run in."""
