"""Agreement between ranks, behind one small interface, and what it takes to send objects between processes."""
