"""Manages the global random generators, those that users' objects hold, and the seeds of a run."""
