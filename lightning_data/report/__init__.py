"""What happened to the data: counters that iterators write, and the table that reads them."""
