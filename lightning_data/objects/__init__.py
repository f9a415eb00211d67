"""Looks into users' objects and batches: finds their parts, and copies, digests and pickles them."""
