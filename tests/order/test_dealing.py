import tracemalloc
from collections import Counter
from itertools import islice

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from lightning_data.order.computed import Computed
from lightning_data.order.dealing import count_steps, deal
from lightning_data.order.layout import Layout, Tail
from lightning_data.order.tails import align, cut_again, fill, opening_size

sizes, ranks, widths = st.integers(0, 80), st.integers(1, 6), st.integers(1, 7)


def all_ranks(order, replicas, tail, start=0, cut=None, **layout):
    layouts = [Layout(rank, replicas, **layout) for rank in range(replicas)]
    dealt = [deal(order, each, tail, start) for each in layouts]
    return [list(cut_again(steps, each, cut) if cut else steps) for steps, each in zip(dealt, layouts, strict=True)]


def counted(dealt):
    return [int(i) for steps in dealt for step in steps if not step.replay for i in step.indices]


@given(sizes, ranks, widths, st.sampled_from(Tail), st.booleans(), st.booleans(), st.integers(0, 30))
def test_computed_and_drawn_orders_are_dealt_alike(size, replicas, width, tail, drop_last, blocks, start):
    order, layout = Computed(size, size, key=1), {"width": width, "drop_last": drop_last, "blocks": blocks or drop_last}

    def plain(source):
        dealt = all_ranks(source, replicas, tail, start, **layout)
        return [[step._replace(indices=list(step.indices)) for step in steps] for steps in dealt]

    assert plain(order) == plain(order.at(np.arange(size)).tolist())


@given(sizes, ranks, widths)
def test_padding_gives_equal_batches_and_fewer_repeats_than_ranks(size, replicas, width):
    dealt = all_ranks(range(size), replicas, Tail.PAD, width=width)
    assert len({tuple(step.samples for step in steps) for steps in dealt}) == 1
    repeats = sum(step.repeats for steps in dealt for step in steps)
    assert set(counted(dealt)) == set(range(size))
    assert len(counted(dealt)) - size == repeats < replicas


@given(sizes, ranks, widths, st.booleans())
def test_full_steps_hold_the_samples_of_one_device(size, replicas, width, drop_last):
    order = Computed(size, size, key=2)
    (alone,) = all_ranks(order, 1, Tail.PAD, width=replicas * width, drop_last=drop_last)
    dealt = all_ranks(order, replicas, Tail.PAD, width=width, drop_last=drop_last)
    assert len(alone) == len(dealt[0])
    for number in range(size // (replicas * width)):
        assert sorted(alone[number].indices) == sorted(i for steps in dealt for i in steps[number].indices)


@given(
    sizes,
    ranks,
    widths,
    st.sampled_from([Tail.RAGGED, Tail.EQUAL_STEPS]),
    st.booleans(),
    st.sampled_from([None, align, fill]),
)
def test_evaluation_counts_each_sample_once(size, replicas, width, tail, blocks, cut):
    dealt = all_ranks(range(size), replicas, tail, cut=cut, width=width, blocks=blocks)
    repeats = sum(step.repeats for steps in dealt for step in steps)
    assert set(counted(dealt)) == set(range(size)) and len(counted(dealt)) == size + repeats
    assert all(step.samples <= width for steps in dealt for step in steps) and (cut is fill or not repeats)
    if cut:
        assert len({tuple(step.samples for step in steps) for steps in dealt}) == 1


@given(st.lists(st.integers(1, 5), max_size=9), ranks)
def test_whole_batches_are_aligned_in_every_step(lengths, replicas):
    ids = iter(range(100))
    batches = [list(islice(ids, length)) for length in lengths]
    dealt = all_ranks(batches, replicas, Tail.EQUAL_STEPS, cut=align, batching=False, divisible=True)
    assert sorted(counted(dealt)) == list(range(sum(lengths)))
    assert len({tuple(step.samples for step in steps) for steps in dealt}) == 1


@given(sizes, ranks, widths, st.sampled_from(Tail), st.booleans(), st.booleans())
def test_length_is_the_number_of_batches(size, replicas, width, tail, drop_last, blocks):
    for rank in range(replicas):
        layout = Layout(rank, replicas, width, drop_last=drop_last, blocks=blocks or drop_last)
        if not opening_size(size, layout, tail):
            assert count_steps(size, layout, tail) == sum(
                bool(step.samples) for step in deal(range(size), layout, tail)
            )


@given(sizes, ranks, widths, ranks, widths, st.integers(0, 5))
def test_another_shape_goes_on_where_the_first_stopped(size, before, width, after, new_width, steps):
    order = Computed(size, size, key=5)
    done = [each[:steps] for each in all_ranks(order, before, Tail.PAD, width=width)]
    rest = all_ranks(order, after, Tail.PAD, done[0][-1].end if done[0] else 0, width=new_width)
    repeats = sum(step.repeats for each in done + rest for step in each)
    assert set(counted(done + rest)) == set(range(size))
    assert len(counted(done + rest)) == size + repeats


def test_four_thousand_ranks_see_each_sample_once():
    size, replicas = 3 * 4096 * 2 + 77, 4096
    dealt = all_ranks(Computed(size, size, key=9), replicas, Tail.PAD, width=2)
    times = Counter(counted(dealt))
    assert len(times) == size and times.total() - size == replicas - 77
    assert {len(steps) for steps in dealt} == {4}


def test_a_trillion_samples_take_constant_memory_from_any_position():
    tracemalloc.start()
    steps = list(islice(deal(Computed(10**12, 10**12, key=1), Layout(4095, 4096, 32), Tail.PAD, 9 * 10**11), 10))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**21 and steps[-1].end == 9 * 10**11 + 10 * 4096 * 32
