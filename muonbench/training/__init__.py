"""Multi-norm adversarial training."""
