"""Loads a rank's batches, in the rank itself or in worker processes. Start reading at `loader_iter` and `server`."""
