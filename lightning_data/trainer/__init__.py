"""Lightning: the adapter to its private names, our loop classes, and launching."""
