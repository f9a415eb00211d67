"""Checks the weights of a mix."""

import math
from collections.abc import Mapping, Sequence, Set, Sized
from itertools import islice
from numbers import Integral
from reprlib import repr as brief
from typing import Any

from lightning_data.order.turns import Shares, whole_shares


def shares_of(weights: Any, sizes: Mapping[Any, int | None], caller: str) -> Shares:
    """Returns the weights as whole numbers, one for each source, or raises. ``sizes`` is by name or number."""
    if hasattr(weights, "keys"):  # also a pandas Series, which `value_counts` has put in another order
        if (weights := dict(weights)).keys() != sizes.keys():
            raise ValueError(
                f"`{caller}` got weights for {brief(list(weights))}, and its sources are {brief(list(sizes))}. Give"
                " one weight for each source."
            )
        weights = [weights[name] for name in sizes]
    values = _numbers(weights, caller, most=len(sizes) + 1)
    if len(values) > len(sizes) and not isinstance(weights, Sized):
        raise ValueError(
            f"`{caller}` got more weights than its {len(sizes)} sources from {brief(weights)}, which may be endless."
            " Give a list with one weight for each source."
        )
    if len(values) != len(sizes):
        raise ValueError(
            f"`{caller}` got {len(values)} weights, {brief(values)}, for {len(sizes)} sources. Give one weight for"
            " each source."
        )
    for (name, size), value in zip(sizes.items(), values, strict=True):
        if not 0 <= value < math.inf:
            raise ValueError(
                f"`{caller}` got the weight {value} for source {name!r}, among {brief(values)}. Weights must be finite"
                " and not negative."
            )
        if value and size == 0:
            raise ValueError(
                f"`{caller}` got the weight {value} for source {name!r}, which is empty. Check its path and filters,"
                " or give it the weight 0."
            )
    if not any(values):
        raise ValueError(f"`{caller}` got the weights {brief(values)}, which are all zero. Make at least one positive.")
    shares = iter(whole_shares([value for value in values if value]))
    return tuple(next(shares) if value else 0 for value in values)


def _numbers(weights: Any, caller: str, most: int) -> Sequence[float]:
    """Returns the weights as Python's numbers. Of an iterable without a length it reads ``most``."""
    try:
        if isinstance(weights, str | Set):
            raise TypeError("It has no order of sources.")
        given = weights.tolist() if hasattr(weights, "tolist") else weights
        given = islice(given, None if isinstance(weights, Sized) else most)
        return [int(each) if isinstance(each, Integral) else float(each) for each in given]
    except (TypeError, ValueError) as error:
        raise TypeError(f"`{caller}` takes one number for each source as `weights`, not {brief(weights)}.") from error
