"""Describes the items that a reader holds, without the items themselves.

A reader that shuffles fills a window from a few open files, and gives its items in a seeded order. So its position is
the window's description and a count. A reader that does not shuffle has an empty window on its one open file.
"""

import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lightning_data.order.computed import Computed, Indices
from lightning_data.order.keys import derive_seed
from lightning_data.pretraining.files.plan import Plan
from lightning_data.pretraining.files.progress import Seen


class Piece(NamedTuple):
    """One file's part of a window."""

    at: int  # the file's number in the reader's share of the pass
    start: int  # the reader's items from this one
    end: int  # up to this one are in the window
    size: int  # how many those are
    last: bool  # the reader has nothing more to get from the file
    seen: Seen


class Window(NamedTuple):
    pass_number: int
    opened: int = 0  # files of the reader's share of that pass
    number: int = 0  # windows before it in the pass
    pieces: tuple[Piece, ...] = ()

    def order(self, plan: Plan) -> Indices:
        """Returns the order in which the window's items are given. They are numbered piece after piece."""
        size = sum(piece.size for piece in self.pieces)
        key = derive_seed(plan.seed, "window", plan.reader, self.pass_number, self.number)
        return Computed(size, size, key).at(np.arange(size)) if size > 1 else np.arange(size)

    def pieces_left(self, plan: Plan, given: int) -> Iterator[tuple[Piece, Indices]]:
        """Yields each piece whose file is unfinished after ``given`` items, and which of its items are among those."""
        order = self.order(plan)
        is_given, first = np.zeros(len(order), bool), 0
        is_given[order[:given]] = True
        for piece in self.pieces:
            own, first = np.flatnonzero(is_given[first : first + piece.size]), first + piece.size
            if not piece.last or len(own) < piece.size:
                yield piece, own

    def encode(self) -> bytes:
        return json.dumps(self).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Window":
        pass_number, opened, number, pieces = json.loads(data)
        return cls(pass_number, opened, number, tuple(Piece._make([*each[:-1], Seen(*each[-1])]) for each in pieces))
