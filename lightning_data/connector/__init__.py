"""The connector, its sources, the pipeline that prepares a loader, and the state and report of a run."""
