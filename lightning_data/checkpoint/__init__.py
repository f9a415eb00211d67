"""What a checkpoint holds of ours, how it is tracked during a run, and how it is restored."""
