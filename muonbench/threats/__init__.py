"""What an adversary may do to an image."""
