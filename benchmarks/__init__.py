"""Benchmarks: `python -m benchmarks` for the kernels, `python -m benchmarks.steps` for models."""
