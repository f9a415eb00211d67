import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lightning_data.order.computed import Computed, permute
from lightning_data.order.keys import derive_seed, nth, nth_of_each


@pytest.mark.parametrize("size", [1, 2, 3, 1000, 2**16, 2**16 + 1, 2**18 + 1])
def test_permutation_holds_every_index_once(size):
    assert np.array_equal(np.sort(permute(np.arange(size), size, key=7)), np.arange(size))


@given(st.integers(1, 10**12), st.integers(0, 2**63), st.data())
def test_any_position_can_be_read_by_itself(size, key, data):
    positions = np.array(data.draw(st.lists(st.integers(0, size - 1), min_size=1, max_size=20, unique=True)))
    together = permute(positions, size, key).tolist()
    assert together == [permute(positions[i : i + 1], size, key).item() for i in range(len(positions))]
    assert len(set(together)) == len(positions) and all(0 <= index < size for index in together)


def test_large_shuffle_has_no_trend_and_no_neighbours():
    size = 2**17 + 3
    order = permute(np.arange(size), size, key=1)
    assert abs(np.corrcoef(np.arange(size), order)[0, 1]) < 0.01
    assert abs(np.corrcoef(order[:-1], order[1:])[0, 1]) < 0.01
    assert np.bincount(order[:8000] * 8 // size).min() > 900


def test_small_shuffle_reaches_every_permutation():
    assert len({tuple(permute(np.arange(4), 4, derive_seed(seed))) for seed in range(400)}) == 24


def test_more_samples_than_indices_use_each_equally():
    order = Computed(10, 35, key=3).at(np.arange(35))
    assert all(sorted(order[i : i + 10]) == list(range(10)) for i in (0, 10, 20))
    assert order[:10].tolist() != order[10:20].tolist()


def test_replacement_repeats():
    order = Computed(50, 50, key=3, replacement=True).at(np.arange(50))
    assert 20 < len(set(order)) < 50 and order.min() >= 0 and order.max() < 50


def test_values_that_checkpoints_depend_on_never_change():
    assert nth(0, 0) == 0xE220A8397B1DCDAF  # the first output of SplitMix64
    assert nth_of_each(5, np.arange(3, dtype=np.uint64)).tolist() == [nth(5, i) for i in range(3)]
    assert derive_seed(1, 0) != derive_seed(0, 1)
    assert [derive_seed(1, "order"), *permute(np.arange(3), 100, 1), *permute(np.arange(3), 10**9, 1)] == [
        4764700062968986441,
        98,
        67,
        66,
        159464691,
        695734797,
        976449575,
    ]
    assert permute(np.arange(2), 2**33 - 5, 7).tolist() == [5808697534, 6813024347]  # some rounds are not looked up
