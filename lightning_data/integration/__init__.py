"""The only code that touches Lightning's private names: mixins, bound to each package by a thin module."""
