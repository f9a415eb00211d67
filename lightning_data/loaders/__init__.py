"""A rank's view of one loader: an immutable description, which opens at a position."""
