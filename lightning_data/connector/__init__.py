"""The connector, its sources, and the pipeline that prepares a loader."""
