"""Holds our subclasses of Lightning's loops, and what keeps their logs and metrics exact."""
