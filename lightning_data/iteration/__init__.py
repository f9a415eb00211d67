"""Iterators around other iterators: limits, look-ahead, agreement, combining and exact evaluation."""
