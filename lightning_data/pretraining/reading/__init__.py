"""Reads a DataLoader whose dataset is made of `FileStream`, `pack` and `mix` alone.

These stages know their whole state, so unlike other streams they are never read again to check it, and the states of
all readers can be dealt to other readers.
"""
