"""Spectra of weights, the terms of the paper's theorems, and radii that are estimated or certified."""
