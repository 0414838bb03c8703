"""Accuracy, time and memory of bbvi beside its peers. Run with `python -m benchmarks`."""
