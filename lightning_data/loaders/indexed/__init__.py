"""Loaders over indexable data, whose order is dealt out to the ranks and can be sought."""
