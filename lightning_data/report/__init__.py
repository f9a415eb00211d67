"""Reports what happened to the data. Iterators write counters, and a table shows them."""
