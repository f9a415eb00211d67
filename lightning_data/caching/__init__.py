"""`cache`, which loads each result once for all workers and ranks of a node."""
