"""Pure index arithmetic: keys, permutations and dealing to ranks. No Lightning, no processes."""
