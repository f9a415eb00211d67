"""Puts Lightning's Trainer on our engine: its private names, our loop classes, checkpoints and launching."""
