"""Workloads and measurements. Run from the root of the checkout, as `python -m benchmarks.run`."""
