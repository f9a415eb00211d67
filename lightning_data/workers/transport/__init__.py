"""Moves a batch from a worker to its rank, and on to a GPU."""
