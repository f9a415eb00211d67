"""Ratios measured within one run. See docs/benchmarks.md."""
