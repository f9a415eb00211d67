"""What `DataOptions.static_datasets` allows: workers that last for the run, loading ahead, and datasets on the GPU."""
