import random
import tracemalloc
from itertools import chain, count, islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import ConcatDataset, DataLoader, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from lightning_data import LengthBatchSampler, MixSampler
from tests.conformance import assert_resumes_anywhere
from tests.kit import Ids, Recorder, Validating, assert_once, batches, notes, save_every, seen, trainer, warned
from tests.sources import HoldsGenerator, InPlace, Lazy


def log_normal(size):
    return np.random.default_rng(0).lognormal(5, 0.8, size).clip(4, 2048).astype(int)


def costs(lengths, made, padded=True):
    return np.array([lengths[batch].max() * len(batch) if padded else lengths[batch].sum() for batch in made])


def in_epoch(sampler, epoch):
    sampler.set_epoch(epoch)
    promised, made = len(sampler), list(sampler)
    assert len(made) == promised
    return made


@settings(max_examples=60)
@given(
    st.lists(st.one_of(st.integers(0, 100), st.floats(0.5, 100)), min_size=1, max_size=200),
    st.integers(100, 500),
    st.sampled_from([None, 1, 7]),
    st.booleans(),
)
def test_each_sample_comes_once_within_the_limits_in_epochs_of_one_length(lengths, budget, most, padded):
    sampler = LengthBatchSampler(lengths, max_tokens=budget, max_batch_size=most, padded=padded)
    first, second = in_epoch(sampler, 0), in_epoch(sampler, 1)
    assert_once(list(chain(*first)), range(len(lengths)))
    assert costs(np.array(lengths), first, padded).max() <= budget + 1e-9
    assert max(map(len, first)) <= (most or 200) and len(first) == len(second)


@pytest.mark.parametrize("padded", [True, False])
@pytest.mark.parametrize("all_differ", [False, True])
def test_batches_fill_the_budget_are_new_in_each_epoch_and_come_in_no_order(padded, all_differ):
    lengths = log_normal(20_000) + np.linspace(0, 0.9, 20_000) * all_differ
    sampler = LengthBatchSampler(lengths, max_tokens=8192, padded=padded)
    first, second = in_epoch(sampler, 0), in_epoch(sampler, 1)
    cost, longest = costs(lengths, first, padded), [lengths[batch].max() for batch in first]
    assert 1 - lengths.sum() / cost.sum() < 0.025 and cost.mean() > 0.95 * 8192
    assert len({*map(frozenset, first)} & {*map(frozenset, second)}) < 0.02 * len(first)
    assert abs(np.corrcoef(longest, range(len(first)))[0, 1]) < 0.15
    assert abs(np.corrcoef(longest[1:], longest[:-1])[0, 1]) < 0.15


def test_the_batches_of_a_step_cost_alike_where_the_batch_size_leaves_many_cheap():
    lengths = log_normal(20_000)
    cost = costs(lengths, list(LengthBatchSampler(lengths, max_tokens=8192, max_batch_size=32)))
    steps = cost[: len(cost) // 8 * 8].reshape(-1, 8)
    assert cost.min() < 0.1 * cost.max() and steps.mean() > 0.88 * steps.max(axis=1).mean()


def test_the_batches_never_change_since_checkpoints_hold_positions_among_them():
    assert list(LengthBatchSampler([5, 1, 9, 2, 2, 7, 3, 3, 1, 4], max_tokens=10, sampler=range(10))) == [
        [0, 9],
        [4, 1, 8],
        [2],
        [5],
        [6, 7, 3],
    ]


def test_it_takes_little_more_memory_than_the_lengths():
    lengths = log_normal(10**6)
    tracemalloc.start()
    next(iter(LengthBatchSampler(lengths, max_tokens=8192)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.5 * lengths.nbytes


LENGTHS = np.arange(24) % 5 + 1
HALVES = ConcatDataset([range(20), range(20, 24)])
SAMPLERS = {
    "shuffle": lambda: None,
    "mix": lambda: MixSampler(HALVES, [1, 1]),
    "subset": lambda: SubsetRandomSampler(range(4, 22)),
    "weighted": lambda: WeightedRandomSampler(LENGTHS.tolist(), 24),
    "generator": lambda: RandomSampler(range(24), generator=torch.Generator().manual_seed(3)),
    "held": HoldsGenerator,
    "in place": InPlace,
}


def by_length(sampler=None, max_tokens=24, **settings):
    return DataLoader(
        Ids(24), batch_sampler=LengthBatchSampler(LENGTHS, max_tokens=max_tokens, sampler=sampler), **settings
    )


@pytest.mark.parametrize("kind", SAMPLERS)
def test_any_sampler_gives_an_exact_length_and_new_batches_in_a_plain_loop(kind):
    sampler = by_length(SAMPLERS[kind](), 8).batch_sampler
    before = random.getstate(), torch.get_rng_state().tolist()
    assert len({str(in_epoch(sampler, epoch)) for epoch in range(6)}) == 6
    assert (random.getstate(), torch.get_rng_state().tolist()) == before


@pytest.mark.parametrize("kind", SAMPLERS)
def test_any_sampler_resumes_anywhere(kind):
    assert_resumes_anywhere(lambda: by_length(SAMPLERS[kind](), 40))
    assert batches("whole", epoch=0) != batches("whole", epoch=1) and not warned("order")


def test_it_keeps_the_samplers_order_roughly_and_takes_one_without_a_length_or_an_end():
    lengths = log_normal(20_000)
    made = list(LengthBatchSampler(lengths, max_tokens=2048, sampler=range(20_000)))
    assert np.corrcoef(list(map(np.median, made)), range(len(made)))[0, 1] > 0.9
    assert_once(list(chain(*by_length(Lazy()).batch_sampler)), range(24))
    endless = LengthBatchSampler(LENGTHS, max_tokens=8, sampler=(i % 24 for i in count()))
    assert len(list(islice(endless, 100))) == 100
    with pytest.raises(TypeError, match="has no length"):
        len(endless)


def test_a_mix_is_split_reported_and_resumed_on_other_ranks():
    run = trainer(2, max_epochs=2, callbacks=[save_every(2)])
    run.fit(Recorder("whole"), by_length(SAMPLERS["mix"](), 8, num_workers=1))
    trainer(1, max_epochs=1).fit(Recorder("rest"), by_length(SAMPLERS["mix"](), 8), ckpt_path="ckpt/2.ckpt")
    whole = [record["ids"] for record in sorted(notes("whole", epoch=0), key=lambda each: (each["step"], each["rank"]))]
    assert batches("rest") in (whole[4:], whole[4:-1]) and len(whole) > 6
    small = sum(i >= 20 for i in seen("whole"))
    assert run.data_report()[0]["sources"][1] == {"source": 1, "samples": small, "passes": small / 4} and small >= 24


@pytest.mark.parametrize("most", [None, np.int64(30)])
def test_unpadded_batches_over_a_mix_are_full_runs_of_its_order(most):
    lengths = np.concatenate([log_normal(60_000) // 4 + 1, log_normal(20_000)])
    mixed = MixSampler(ConcatDataset([range(60_000), range(20_000)]), [3, 1])
    sampler = LengthBatchSampler(lengths, max_tokens=np.int64(4096), sampler=mixed, max_batch_size=most, padded=False)
    made, order, at = in_epoch(sampler, 1), list(mixed), 0
    for batch in made:
        assert sorted(batch) == sorted(order[at : (at := at + len(batch))])
        assert (np.diff(lengths[batch]) <= 0).all() and (cost := lengths[batch].sum()) <= 4096
        assert at == len(order) or len(batch) == most or cost + lengths[order[at]] > 4096
    assert at == len(order)


def test_weights_that_a_hook_sets_count_in_that_epoch():
    class Curriculum(Recorder):
        def on_train_epoch_start(self):
            sampler.weights = torch.tensor(1 + 4 * self.current_epoch == LENGTHS).double()

    trainer(1, max_epochs=2).fit(Curriculum(), by_length(sampler := SAMPLERS["weighted"](), 10))
    assert [LENGTHS[seen(epoch=epoch)].tolist() for epoch in (0, 1)] == [[1] * 24, [5] * 24]


def test_evaluation_has_each_sample_once():
    trainer(3).test(Recorder(), by_length(max_tokens=10), verbose=False)
    assert_once(seen(), range(24))


@pytest.mark.parametrize(
    ("lengths", "settings", "message"),
    [
        ([3, 12, 11], {}, r"Sample 1 has length 12, which is more than `max_tokens=10`. 2 sample\(s\)"),
        ([3, 12, 11], {"sampler": [0, 2]}, "Sample 2 has length 11"),
        ([3, -1], {}, "the length -1 for sample 1"),
        (["a b", "c"], {}, "one number for each sample"),
        ([[1, 2], [3]], {}, r"got sequences.*len\(each\)"),
        ([torch.ones(2), torch.ones(3)], {}, "got sequences"),
        (np.ones((3, 2)), {}, "got sequences"),
        ([], {}, "one number for each sample"),
        ([3], {"max_tokens": 0}, "`max_tokens`, not 0"),
        ([3], {"max_batch_size": 0}, "`max_batch_size`, not 0"),
        ([3], {"sampler": [0, 1]}, "drew index 1, and there are 1 lengths"),
        ([3], {"sampler": [[0]]}, "one by one"),
        ([3], {"sampler": MixSampler(HALVES, [1, 1])}, "a dataset of 24 samples, and there are 1"),
    ],
)
def test_wrong_arguments_are_refused_with_their_values(lengths, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        list(LengthBatchSampler(lengths, **{"max_tokens": 10, **settings}))


def test_a_long_sample_that_is_never_drawn_does_no_harm():
    assert list(LengthBatchSampler(torch.tensor([3, 12]), max_tokens=10, sampler=[0])) == [[0]]


def test_lengths_of_another_dataset_are_refused():
    with pytest.raises(ValueError, match="has 24 lengths, and the dataset has 30 samples"):
        trainer(1).fit(Recorder(), DataLoader(Ids(30), batch_sampler=by_length().batch_sampler))


def weighted_by_generator():
    sampler = WeightedRandomSampler(torch.ones(200), 100, generator=torch.Generator().manual_seed(1))
    return DataLoader(Ids(200), batch_sampler=LengthBatchSampler(log_normal(200), max_tokens=2048, sampler=sampler))


def test_each_epoch_of_a_sampler_with_a_generator_is_whole_and_resumes_without_a_warning():
    trainer(1, max_epochs=8, callbacks=[save_every(5)]).fit(Recorder("whole"), weighted_by_generator())
    assert [len(seen("whole", epoch=epoch)) for epoch in range(8)] == [100] * 8
    assert sorted(seen("whole", epoch=0)) != sorted(seen("whole", epoch=1))
    trainer(1, max_epochs=8).fit(Recorder("rest"), weighted_by_generator(), ckpt_path="ckpt/20.ckpt")
    assert batches("rest") == batches("whole")[20:] and not warned("another order")


class Plans(Recorder):
    def configure_optimizers(self):
        self.planned = self.trainer.estimated_stepping_batches
        return super().configure_optimizers()


def over_a_mix():
    mixed = MixSampler(dataset := ConcatDataset([range(300), range(300, 600)]), [1, 1], num_samples=200)
    return DataLoader(dataset, batch_sampler=LengthBatchSampler(log_normal(600), max_tokens=2048, sampler=mixed))


@pytest.mark.parametrize("seed", range(4))
def test_the_estimate_over_a_mix_is_the_first_epochs_length(seed):
    torch.manual_seed(seed)
    trainer(1).fit(module := Plans(), over_a_mix())
    assert module.planned == len(batches())


def test_each_validation_has_the_same_batches():
    trainer(1, max_epochs=2).fit(Validating(), over_a_mix(), over_a_mix())
    assert batches(stage="val", epoch=0) == batches(stage="val", epoch=1) != []


def test_as_a_loaders_sampler_it_is_refused():
    with pytest.raises(TypeError, match="Pass it as `batch_sampler`"):
        trainer(1).fit(Recorder(), DataLoader(Ids(2), sampler=LengthBatchSampler([1, 2], max_tokens=4)))
