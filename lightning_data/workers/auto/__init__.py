"""What `DataOptions.auto_workers` allows: a number of workers, and a look-ahead, that follow the measured wait."""
