"""Loaders whose batches show only by reading them, and `shard`."""
