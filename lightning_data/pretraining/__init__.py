"""Stages for pre-training: `FileStream` and `pack`."""
