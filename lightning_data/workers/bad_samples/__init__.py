"""Goes on past samples that raise or that kill their worker, up to `DataOptions.max_bad_samples`."""
