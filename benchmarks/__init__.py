"""Measurements of speed, memory and calibration. Run each as `python -m benchmarks.NAME`."""
