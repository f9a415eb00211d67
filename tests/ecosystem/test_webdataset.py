import random
from functools import partial
from itertools import islice

import pytest
import webdataset as wds
from torch import distributed
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from lightning_data import shard
from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, N

SHARDS = 4


def write(shards, n=N):
    for number in range(shards):
        with wds.TarWriter(f"{shards}-{number}.tar") as archive:
            for i in range(number, n, shards):
                archive.write({"__key__": str(i), "cls": i})


@pytest.fixture(autouse=True)
def archives(own_folder_and_environment):
    write(SHARDS)
    write(3)


def row(sample):
    return {"id": int(sample["cls"])}


def source(shards=SHARDS, **settings):
    return wds.WebDataset([f"{shards}-{n}.tar" for n in range(shards)], **{"shardshuffle": False, **settings}).map(row)


def plain(workers=0, **settings):
    return DataLoader(shard(source(**settings)), BATCH, num_workers=workers)


def pipeline():
    stages = wds.SimpleShardList("4-{0..3}.tar"), wds.split_by_worker, wds.tarfile_to_samples(), wds.map(row)
    return DataLoader(shard(wds.DataPipeline(*stages)), BATCH, num_workers=2)


def web_loader():
    return wds.WebLoader(shard(source().batched(BATCH)), batch_size=None, num_workers=2)


def shuffled(buffer, **settings):
    return DataLoader(shard(source().compose(buffer)), BATCH, **settings)


LOADERS = {
    "no workers": plain,
    "workers": partial(plain, 2),
    "already split": partial(plain, 2, nodesplitter=wds.split_by_node),
    "pipeline": pipeline,
    "WebLoader": web_loader,
}


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
class TestArchives:
    def test_train_and_resume(self, build):
        promises.assert_trains_and_resumes(build, shuffles=False)

    def test_evaluate(self, build):
        promises.assert_evaluates(build)


@pytest.mark.parametrize(("workers", "persistent"), [(0, False), (2, False), (2, True)])
def test_a_seeded_shuffle_follows_the_epoch_and_resumes(workers, persistent):
    buffer = wds.detshuffle(8, initial=8, seed=1)
    promises.assert_trains_and_resumes(partial(shuffled, buffer, num_workers=workers, persistent_workers=persistent))


def test_what_unequal_shares_leave_over_in_training_is_reported():
    def build():
        return DataLoader(shard(source(3)), BATCH)

    assert promises.assert_trains(build, shuffles=False, dropped=N // 2)["dropped"] > 0


@pytest.mark.parametrize("sized", [False, True])
def test_unequal_shares_evaluate(sized):
    def build():
        return DataLoader(shard(source(3).with_length(N) if sized else source(3)), BATCH)

    promises.assert_evaluates(build)


def test_a_shuffle_seeded_by_the_clock_trains_and_warns_on_resume():
    build = partial(shuffled, wds.shuffle(20, initial=20))
    promises.assert_trains(build)
    promises.fit(build, "resumed", "ckpt/2.ckpt", max_epochs=1)
    assert kit.warned("may repeat or miss samples")


def test_shards_shuffled_before_the_split_come_once():
    def build():
        stages = wds.SimpleShardList("4-{0..3}.tar"), wds.shuffle(4, seed=1), wds.split_by_worker
        return DataLoader(
            shard(wds.DataPipeline(*stages, wds.tarfile_to_samples(), wds.map(row))), BATCH, num_workers=2
        )

    promises.assert_evaluates(build)


def test_fewer_archives_than_ranks_are_refused():
    write(1)
    with kit.raises(ValueError, "fewer shards than workers"):
        promises.fit(partial(plain, shards=1))


def staged(*stages, archives="4-{0..3}.tar", seed=None):
    return wds.DataPipeline(wds.SimpleShardList(archives, seed=seed), *stages, wds.tarfile_to_samples(), wds.map(row))


def halves():
    stages = wds.shuffle(4), wds.split_by_node, wds.split_by_worker
    return [staged(*stages, archives=archives) for archives in ("8-{0..3}.tar", "8-{4..7}.tar")]


UNSEEDED = {
    "before both splits": lambda: staged(wds.shuffle(4), wds.split_by_node, wds.split_by_worker),
    "before the split by worker": lambda: staged(wds.shuffle(4), wds.split_by_worker),
    "before the split by node": lambda: staged(wds.shuffle(4), wds.split_by_node),
    "without a split": lambda: staged(wds.shuffle(4)),
    "by the clock": lambda: staged(wds.split_by_worker, seed=True),
    "in RandomMix": lambda: wds.RandomMix(halves(), longest=True),
    "in RoundRobin": lambda: wds.RoundRobin(halves(), longest=True),
}


@pytest.mark.parametrize("make", UNSEEDED.values(), ids=UNSEEDED)
def test_archives_shuffled_without_a_seed_come_once_and_resume(make):
    def build():
        return DataLoader(shard(make()), 3, num_workers=2)

    write(4, 48)
    write(8, 48)
    promises.fit(build, max_epochs=2, callbacks=[kit.save_every(11)])
    for epoch in range(2):
        kit.assert_once(promises.samples(epoch=epoch), range(48))
    promises.fit(build, "resumed", "ckpt/11.ckpt", max_epochs=2)
    assert kit.batches("resumed", rank=1) == kit.batches(rank=1)[11:]
    assert not kit.warned("train_dataloader ")


def test_an_order_that_readers_cannot_agree_on_is_refused():
    def scramble(archives):
        return iter(sorted(archives, key=lambda _: random.random()))

    with kit.raises(RuntimeError, "another order of archives.*detshuffle"):
        promises.fit(lambda: DataLoader(shard(staged(scramble, wds.split_by_node, wds.split_by_worker)), BATCH))


def split_by_worker(archives):
    info = get_worker_info()
    yield from islice(archives, info.id, None, info.num_workers) if info else archives


def split_by_node(archives):
    yield from islice(archives, distributed.get_rank(), None, distributed.get_world_size())


def test_a_split_of_the_users_own_with_the_librarys_name_gives_each_sample_once():
    write(4, 48)
    promises.fit(lambda: DataLoader(shard(staged(split_by_worker)), 1, num_workers=2), max_epochs=1)
    kit.assert_once(promises.samples(epoch=0), range(48))
    assert not kit.warned("train_dataloader ")


@pytest.mark.parametrize("stages", [(split_by_node, wds.split_by_worker), (wds.split_by_worker, split_by_node)])
def test_a_copy_of_the_librarys_split_over_ranks_is_not_made_twice(stages):
    write(4, 48)
    promises.fit(lambda: DataLoader(shard(staged(*stages)), 2), max_epochs=1)
    kit.assert_once(promises.samples(epoch=0), range(48))


def test_a_list_of_archives_of_the_users_own_is_checked_for_one_order():
    class Archives(IterableDataset):
        urls = tuple(f"4-{number}.tar" for number in range(4))

        def __len__(self):
            return len(self.urls)

        def __iter__(self):
            return ({"url": url} for url in random.sample(self.urls, len(self.urls)))

    stages = Archives(), wds.split_by_node, wds.split_by_worker, wds.tarfile_to_samples(), wds.map(row)
    with kit.raises(RuntimeError, "another order of archives"):
        promises.fit(lambda: DataLoader(shard(wds.DataPipeline(*stages)), BATCH))
