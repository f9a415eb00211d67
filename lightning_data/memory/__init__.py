"""One copy of a dataset per node."""
