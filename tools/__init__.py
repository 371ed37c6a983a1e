"""Benchmarks, experiments and scripts. They are not installed: run them from the checkout."""
