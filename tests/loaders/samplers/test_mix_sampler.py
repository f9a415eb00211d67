import pickle
from collections import Counter
from itertools import chain, islice, repeat

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from lightning_data import CombinedLoader, CycleIterator, MixSampler
from tests.conformance import Joins, assert_resumes_anywhere
from tests.kit import Ids, Recorder, Validating, assert_once, batches, raises, save_every, seen, trainer, warned

SOURCES = ConcatDataset([range(70), range(1000, 1007), range(2000, 2050)])  # a sample's thousand is its source
WEIGHTS = [0.7, 0.2, 0.1]


def epochs(sampler, count, dataset=SOURCES):
    for epoch in range(count):
        sampler.set_epoch(epoch)
        yield [dataset[index] for index in sampler]


def assert_walked_in_laps(ids):
    for number, source in enumerate(SOURCES.datasets):
        own = [i for i in ids if i // 1000 == number]
        laps = [own[at : at + len(source)] for at in range(0, len(own), len(source))]
        assert all(len(set(lap)) == len(lap) for lap in laps)
        assert len(laps) < 3 or list(source) != laps[0] != laps[1]


@pytest.mark.parametrize("weights", [WEIGHTS, [1, 1, 1], [2**0.5, 0, 0.3], torch.tensor(WEIGHTS)], ids=str)
@pytest.mark.parametrize("group_size", [1, 4])
def test_every_prefix_has_the_mix_and_sources_go_on_over_epochs(weights, group_size):
    ids = list(chain(*epochs(MixSampler(SOURCES, weights, num_samples=36, group_size=group_size), 20)))
    sources, shares = np.array(ids) // 1000, np.array(list(map(float, weights))) / float(sum(weights))
    counts = np.cumsum(sources[:, None] == np.arange(3), axis=0)
    assert np.abs(counts - np.arange(1, 721)[:, None] * shares).max() < group_size
    assert (np.ptp(sources.reshape(-1, group_size), axis=1) == 0).all()
    assert_walked_in_laps(ids)


def test_an_epoch_that_ends_inside_a_group_loses_no_sample_and_the_next_begins_with_a_whole_one():
    drawn = list(epochs(MixSampler(SOURCES, WEIGHTS, num_samples=13, group_size=4), 40))
    assert all(len({i // 1000 for i in ids[at : at + 4]}) == 1 for ids in drawn for at in range(0, 13, 4))
    assert_walked_in_laps(list(chain(*drawn)))


def test_billions_of_samples_and_a_late_epoch_take_no_time_or_memory():
    sampler = MixSampler(ConcatDataset([range(3 * 10**9), range(10**9)]), [0.1**0.5, 1])
    sampler.set_epoch(1000)
    drawn = list(islice(sampler, 1000))
    assert len(sampler) == 4 * 10**9 and len(set(drawn)) == 1000 and len(pickle.dumps(sampler)) < 2000
    assert sum(index < 3 * 10**9 for index in drawn) in (240, 241)


def test_it_balances_many_classes_and_changes_which_of_them_meet():
    labels = np.repeat(np.arange(100), np.arange(1, 101))
    dataset = ConcatDataset([Subset(labels, np.flatnonzero(labels == each)) for each in range(100)])
    (drawn,) = epochs(MixSampler(dataset, np.ones(100), num_samples=300), 1, dataset)
    assert all(sorted(drawn[at : at + 100]) == list(range(100)) for at in (0, 100, 200))
    assert len(set(drawn[:20]) & set(drawn[100:120])) < 12


def test_a_plain_loop_follows_torchs_seed():
    def order(seed):
        torch.manual_seed(seed)
        return list(MixSampler(SOURCES, WEIGHTS))

    assert order(1) == order(1) != order(2)


def test_the_order_never_changes_since_checkpoints_hold_positions_in_it():
    assert MixSampler(SOURCES, WEIGHTS).order(1, 2, 0).at(np.arange(8)).tolist() == [24, 74, 28, 0, 114, 5, 12, 11]


def mixed(size=10, weights=WEIGHTS, group_size=1, **settings):
    sampler = MixSampler(SOURCES, weights, num_samples=40, group_size=group_size)
    return DataLoader(SOURCES, size, sampler=sampler, **settings)


@pytest.mark.parametrize("generator", [None, torch.Generator()])
def test_each_rank_gets_the_mix_and_the_report_counts_the_sources(generator):
    run = trainer(max_epochs=5, reload_dataloaders_every_n_epochs=2, num_sanity_val_steps=1)
    run.fit(Validating(), lambda: mixed(generator=generator), mixed())
    assert all(Counter(i // 1000 for i in batch) == {0: 7, 1: 2, 2: 1} for batch in batches(stage="train"))
    assert_walked_in_laps(
        [i for step in range(10) for rank in (0, 1) for i in seen(stage="train", step=step, rank=rank)]
    )
    wanted = [{"source": 0, "samples": 140, "passes": 2}, {"source": 1, "samples": 40, "passes": 40 / 7}]
    assert [row["sources"][:2] for row in run.data_report()] == [wanted] * 2
    assert "train_dataloader, source 1: 40 samples, 5.71 passes" in str(run.data_report())


def test_a_group_of_the_batch_size_gives_each_rank_batches_of_one_source():
    trainer().fit(Validating(), mixed(5, group_size=5), mixed(5, group_size=5))
    assert {len({i // 1000 for i in batch}) for batch in batches()} == {1}
    assert len(seen(stage="val")) == 40


CHANGES = [([7, 2, 1], 40, 1), ([1, 1, 1], 13, 4), ([1, 1, 1], 13, 4), ([2**0.5, 0, 1], 31, 1), ([1, 5, 1], 50, 3)]


class Reweighs(Recorder):
    def train_dataloader(self):
        weights, length, group_size = CHANGES[self.current_epoch]
        return DataLoader(SOURCES, 10, sampler=MixSampler(SOURCES, weights, num_samples=length, group_size=group_size))


def test_sources_go_on_when_a_reload_changes_the_mix_and_so_after_a_resume():
    settings = {"max_epochs": 5, "reload_dataloaders_every_n_epochs": 1}
    by_epoch = pl.callbacks.ModelCheckpoint("ends", "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
    trainer(1, callbacks=[save_every(1), by_epoch], **settings).fit(Reweighs("whole"))
    assert_walked_in_laps(whole := seen("whole"))
    for number, path in enumerate(["ckpt/4", "ckpt/7", "ckpt/13", "ends/0", "ends/1", "ends/3"]):
        trainer(1, **settings).fit(Reweighs(f"rest{number}"), ckpt_path=f"{path}.ckpt")
        assert (rest := seen(f"rest{number}")) and rest == whole[-len(rest) :], path


def test_sources_go_on_in_a_later_job_with_other_weights():
    trainer(1, max_epochs=2, callbacks=[pl.callbacks.ModelCheckpoint("ends", "at")]).fit(Recorder(), mixed())
    trainer(1, max_epochs=4).fit(Recorder(), mixed(weights=[1, 1, 3]), ckpt_path="ends/at.ckpt")
    assert len(seen()) == 160
    assert_walked_in_laps(seen())


@pytest.mark.parametrize("weights", [[1] * 40 + [3] * 20, [1e-6, 2e-6, 1, 2**0.5], [0, 5, 3]], ids=str)
def test_a_new_mix_knows_what_each_source_has_given(weights):
    dataset = ConcatDataset([range(number * 1000, number * 1000 + 3) for number in range(len(weights))])
    earlier = MixSampler(dataset, weights, num_samples=1001, group_size=3)
    counts = Counter(i // 1000 for i in chain(*epochs(earlier, 7, dataset)))
    given = earlier._mix.skipping(7).restarted(MixSampler(dataset, weights)._mix, 0).given
    assert list(given) == [counts[number] for number in range(len(weights))]


def test_each_validation_has_the_same_samples():
    trainer(1, max_epochs=2).fit(Validating(), mixed(), mixed())
    assert seen(stage="val", epoch=0) == seen(stage="val", epoch=1)
    assert seen(stage="train", epoch=0) != seen(stage="train", epoch=1)


def test_a_subclass_yields_what_it_likes():
    class Even(MixSampler):
        def __iter__(self):
            return islice((index for index in super().__iter__() if SOURCES[index] % 2 == 0), len(self))

        def __len__(self):
            return 8

    trainer().fit(Recorder(), DataLoader(SOURCES, 2, sampler=Even(SOURCES, WEIGHTS)))
    assert [i % 2 for i in seen()] == [0] * 8


def test_weights_with_keys_go_by_those():
    class Series(list):
        def keys(self):
            return [2, 0, 1]

        def __getitem__(self, key):
            return super().__getitem__(self.keys().index(key))

    assert list(MixSampler(SOURCES, Series([0.1, 0.7, 0.2]))) == list(MixSampler(SOURCES, WEIGHTS))


def test_it_follows_the_runs_seed_on_any_number_of_ranks():
    loader = mixed(20)
    for tag, ranks, seed in (("one", 1, 1), ("two", 2, 1), ("other", 1, 2)):
        torch.manual_seed(seed)
        trainer(ranks).fit(Recorder(tag), loader if ranks == 1 else mixed(10))
    assert seen("one", step=1) == seen("two", step=1, rank=0) + seen("two", step=1, rank=1) != seen("other", step=1)


def test_the_users_epoch_stands():
    class Repeats(Recorder):
        def on_train_epoch_start(self):
            loader.sampler.set_epoch(0)

    trainer(1, max_epochs=2).fit(Repeats(), loader := mixed())
    assert seen(epoch=0) == seen(epoch=1)


def test_it_resumes_anywhere():
    assert_resumes_anywhere(lambda: CombinedLoader([mixed(20), DataLoader(Ids(3))], "max_size_cycle"))


def test_a_cycled_mix_is_drawn_anew():
    trainer(1).fit(Joins(), [mixed(40), DataLoader(Ids(2))])
    assert batches()[0][:40] != batches()[1][:40]


def test_it_resumes_on_other_ranks_but_not_with_other_sources():
    trainer(2, max_epochs=3, callbacks=[save_every(3)]).fit(Recorder("whole"), mixed())
    trainer(1, max_epochs=3).fit(Recorder("rest"), mixed(20), ckpt_path="ckpt/3.ckpt")
    for step in (3, 4, 5):
        assert_once(seen("rest", step=step), seen("whole", step=step))
    assert not warned("train_dataloader ")
    other = ConcatDataset([range(77), range(50)])
    with raises(RuntimeError, r"its source lengths was \[70, 7, 50\] and is now \[77, 50\]"):
        loader = DataLoader(other, 20, sampler=MixSampler(other, [1, 1], num_samples=40))
        trainer(1, max_epochs=3).fit(Recorder(), loader, ckpt_path="ckpt/3.ckpt")


@pytest.mark.parametrize(
    ("dataset", "weights", "settings", "message"),
    [
        (SOURCES, [1, -2, 1], {}, r"weight -2 for source 1, among \[1, -2, 1\]"),
        (SOURCES, [1, float("nan"), 1], {}, "weight nan for source 1"),
        (SOURCES, [1, 1, float("inf")], {}, "weight inf for source 2"),
        (SOURCES, repeat(1), {}, "may be endless. Give a list"),
        (SOURCES, [0, 0, 0], {}, r"\[0, 0, 0\], which are all zero"),
        (SOURCES, [1, 2], {}, r"2 weights, \[1, 2\], for 3 sources"),
        (SOURCES, None, {}, "one number for each source"),
        (SOURCES, {3, 1, 2}, {}, "one number for each source"),
        (ConcatDataset([range(3), []]), [1, 0.5], {}, "weight 0.5 for source 1, which is empty"),
        ([range(3), range(4)], [1, 1], {}, "takes a `ConcatDataset`, not a `list`"),
        (SOURCES, WEIGHTS, {"group_size": 0}, "at least 1 as `group_size`, not 0"),
        (SOURCES, WEIGHTS, {"num_samples": 2.5}, "`num_samples`, not 2.5"),
    ],
)
def test_wrong_arguments_are_refused_with_their_values(dataset, weights, settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        MixSampler(dataset, weights, **settings)


def test_an_empty_source_without_a_weight_is_left_out():
    assert sorted(MixSampler(ConcatDataset([[], range(3), [], range(2)]), [0, 3, 0, 2])) == list(range(5))


def test_as_a_loaders_batch_sampler_it_is_refused():
    with pytest.raises(TypeError, match="Pass it as `sampler`, with a `batch_size`"):
        trainer(1).fit(Recorder(), DataLoader(SOURCES, batch_sampler=MixSampler(SOURCES, WEIGHTS)))


def test_numpy_integers_are_taken_and_saved():
    sampler = MixSampler(SOURCES, list(np.array([7, 2, 1])), num_samples=np.int64(20), group_size=np.int32(2))
    trainer(1, callbacks=[save_every(3)]).fit(
        Recorder(), CycleIterator(DataLoader(SOURCES, 10, sampler=sampler), np.int64(3))
    )
    assert len(seen()) == 30 and torch.load("ckpt/3.ckpt", weights_only=True)


def test_a_loader_over_another_dataset_is_refused():
    with pytest.raises(ValueError, match="is for a dataset of 127 samples, and there are 200"):
        trainer(1).fit(Recorder(), DataLoader(Ids(200), sampler=MixSampler(SOURCES, WEIGHTS)))
