from itertools import islice

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_data.order.turns import take_turns, turns_at, whole_shares

WEIGHTS = st.lists(st.one_of(st.integers(1, 50), st.floats(1e-2, 1)), min_size=1, max_size=9)  # none is rare


def assert_within_one(shares, positions, sources, turns):
    """Just before and just after each turn, which is where a source is furthest from its share."""
    period = sum(shares)
    for position, source, turn in zip(positions.tolist(), sources.tolist(), turns.tolist(), strict=True):
        assert position * shares[source] - turn * period < period
        assert (turn + 1) * period - (position + 1) * shares[source] < period
    for source in set(sources.tolist()):
        assert (np.diff(turns[sources == source]) == 1).all()


def test_weights_are_taken_as_they_were_written():
    assert whole_shares([0.7, 0.2, 0.1]) == (7, 2, 1)
    assert whole_shares([1 / 3, 1 / 7]) == (7, 3)
    assert whole_shares([3 * 10**12, 10**12]) == (3, 1)


@settings(max_examples=15)
@given(WEIGHTS)
def test_a_seek_finds_what_taking_all_turns_does(weights):
    shares, positions = whole_shares(weights), np.arange(16_000, 17_000)  # across two blocks
    taken = list(islice(take_turns(shares, [0] * len(shares)), 16_000, 17_000))
    assert list(zip(*turns_at(shares, positions), strict=True)) == taken


@settings(max_examples=15)
@given(WEIGHTS, st.sampled_from([(), (1e-5,), (1e-5, 3e-6, 1e-30)]), st.integers(0, 10**9))
def test_each_source_is_within_one_turn_of_its_share_anywhere(weights, rare, start):
    shares, positions = whole_shares([*weights, *rare]), np.arange(start, start + 3000)
    assert_within_one(shares, positions, *turns_at(shares, positions))


def test_rare_sources_get_their_turns():
    shares, positions = whole_shares([0.6, 0.4, 1e-5, 5e-6]), np.arange(400_000)
    sources, turns = turns_at(shares, positions)
    assert np.bincount(sources)[2:].tolist() == [4, 2]
    assert_within_one(shares, positions, sources, turns)
