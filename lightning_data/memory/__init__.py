"""Keeps one copy of a dataset per node."""
