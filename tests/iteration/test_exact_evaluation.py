"""A metric on many ranks equals the metric on one."""

import random
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from torch.distributed import get_rank
from torch.utils.data import DataLoader, DistributedSampler

from lightning_data import shard
from tests.kit import (
    Buckets,
    Ids,
    Recorder,
    SizedStream,
    Stream,
    assert_once,
    batches,
    note,
    notes,
    seen,
    trainer,
    warned,
)

pytestmark = pytest.mark.usefixtures("both_grad_modes")


class Values(torchmetrics.Metric):
    """Keeps single numbers in a list that is synced one by one, as text metrics do."""

    def __init__(self):
        super().__init__()
        self.add_state("values", [], dist_reduce_fx=None)

    def update(self, values):
        self.values.extend(values.unbind())

    def compute(self):
        return torch.stack(self.values).median()


class Scores(Recorder):
    def __init__(self, tag="run", loaders=1):
        super().__init__(tag)
        self.norm = torch.nn.BatchNorm1d(1, affine=False)
        kinds = {"mean": torchmetrics.MeanMetric, "auroc": torchmetrics.classification.BinaryAUROC, "median": Values}
        self.metrics = torch.nn.ModuleList(
            torch.nn.ModuleDict({k: v() for k, v in kinds.items()}) for _ in range(loaders)
        )

    def training_step(self, batch, batch_idx):
        self.norm(batch.float()[:, None])
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.record("val", batch, loader=dataloader_idx)
        values, metrics = batch.float(), self.metrics[dataloader_idx]
        self.norm(values[:, None])
        metrics["mean"].update(values)
        metrics["auroc"].update(values * 7 % 11 / 11, batch % 2)
        metrics["median"].update(values)
        self.log_dict({f"object {name}": metric for name, metric in metrics.items()})
        self.log("stepped", values.double().mean(), on_step=True, on_epoch=True, sync_dist=True)
        for reduce in ("mean", "sum", "min", "max"):
            self.log(reduce, getattr(values, reduce)(), reduce_fx=reduce, sync_dist=True)
        if 1 in batch:
            self.log("rare", 5.0, sync_dist=True)

    def on_validation_end(self):
        note(f"{self.tag} result", **{name: value.item() for name, value in self.trainer.callback_metrics.items()})


class Gathers(Scores):
    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        super().validation_step(batch, batch_idx, dataloader_idx)
        self.all_gather(batch)


class Reduces(Scores):
    def on_validation_batch_end(self, outputs, batch, *_, dataloader_idx=0):
        torch.distributed.all_reduce(batch.clone())


def assert_as_on_one_device(kind, make, ranks, loaders=1, **settings):
    trainer(1).validate(Scores("one", loaders), make(), verbose=False)
    trainer(ranks, **settings).validate(kind("run", loaders), make(), verbose=False)
    (wanted,) = notes("one result")
    assert notes("run result") == [pytest.approx(wanted)] * ranks


@pytest.mark.parametrize("seed", range(12))
def test_drawn_shapes_give_the_metrics_of_one_device(seed):
    draw = random.Random(seed)
    ranks, kind = draw.randint(2, 4), draw.choice([Scores, Scores, Gathers, Reduces])
    shapes = [(draw.randint(2, 30), draw.randint(1, 8), draw.random() < 0.3) for _ in range(draw.randint(1, 3))]

    def make():
        return [DataLoader(shard(Stream(n)) if stream else Ids(n), size) for n, size, stream in shapes]

    assert_as_on_one_device(kind, make, ranks, len(shapes))


LOADERS = {
    "ragged": lambda: DataLoader(Ids(13), 2, num_workers=1),
    "one step": lambda: DataLoader(Ids(13), 8),
    "drop_last": lambda: DataLoader(Ids(11), 2, drop_last=True),
    "batch sampler": lambda: DataLoader(Ids(13), batch_sampler=Buckets.groups[:5]),
    "stream": lambda: DataLoader(shard(SizedStream(13)), 2, num_workers=2),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_a_quiet_step_sees_each_sample_once(make):
    assert_as_on_one_device(Scores, make, 3)
    assert_once(seen(), seen("one"))
    assert not warned("replay") and not warned("devices=1")


@pytest.mark.parametrize("name", LOADERS)
def test_a_step_that_communicates_gets_equal_shapes_and_one_warning(name):
    assert_as_on_one_device(Gathers, LOADERS[name], 3)
    whole = name == "batch sampler"  # its first batches are not cut before the step is known to communicate
    assert len({tuple(map(len, batches(rank=rank)[whole:])) for rank in range(3)}) == 1
    assert len(warned("replay")) == 1


@pytest.mark.parametrize("data", [Ids(2), shard(Stream(2))], ids=["indexable", "stream"])
def test_fewer_samples_than_ranks(data):
    assert_as_on_one_device(Scores, lambda: DataLoader(data, 4), 3)


@pytest.mark.parametrize("kind", [Scores, Gathers])
@pytest.mark.parametrize("samples", [1, 9])
def test_validation_inside_fit_with_monitors_and_a_progress_bar(kind, samples):
    class Monitored(kind):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch, batch_idx)
            self.log("local", batch.float().mean())

    callbacks = [pl.callbacks.ModelCheckpoint("ckpt", monitor="mean"), pl.callbacks.EarlyStopping("local", patience=9)]
    run = trainer(
        max_epochs=2, num_sanity_val_steps=2, val_check_interval=0.5, callbacks=callbacks, enable_progress_bar=True
    )
    run.fit(Monitored(), DataLoader(Ids(16), 4), DataLoader(Ids(samples), 2))
    results = [result for result in notes("run result") if result["sum"] == sum(range(samples))]
    assert len(results) >= 8 and all(result["object mean"] == result["mean"] == (samples - 1) / 2 for result in results)
    assert list(Path("ckpt").iterdir())


@pytest.mark.parametrize(("limit", "samples"), [(2, 8), (0.5, 8), (4, 13)])
def test_limits_count_steps_of_all_ranks(limit, samples):
    trainer(limit_val_batches=limit).validate(Scores(), DataLoader(Ids(13), 2), verbose=False)
    assert_once(seen(), range(samples))


@pytest.mark.parametrize("gather", [torch.cat, lambda kept: [batch.sum() for batch in kept]], ids=["tensor", "list"])
def test_all_gather_at_the_end_is_filled_with_repeats_and_says_so(gather):
    class AtTheEnd(Recorder):
        def on_test_start(self):
            self.kept = []

        def test_step(self, batch, batch_idx):
            self.kept.append(batch)

        def on_test_epoch_end(self):
            gathered = self.all_gather(gather(self.kept))
            note("run", rank=self.global_rank, ids=torch.stack(list(gathered)).flatten().tolist())

    trainer().test(AtTheEnd(), DataLoader(Ids(5), 1), verbose=False)
    assert set(seen(rank=1)) == set(range(5)) and len(seen(rank=1)) == 6
    assert len(warned("filled with repeats")) == 1


def test_padding_can_be_brought_back():
    run = trainer(3, options={"exact_evaluation": False})
    run.test(Recorder(), DataLoader(Ids(13), 2), verbose=False)
    assert_once(seen(), [*range(13), 0, 1])
    assert run.data_report()[0]["repeated"] == 2


def test_the_padding_of_the_users_distributed_sampler_is_reported():
    trainer().validate(Scores(), lambda: DataLoader(Ids(5), 2, sampler=DistributedSampler(range(5))), verbose=False)
    assert len(warned("without a `DistributedSampler`")) == 1


def test_the_padding_of_a_sampler_that_cannot_be_left_out_is_only_in_the_report():
    class Batches(DistributedSampler):
        def __iter__(self):
            return ([index] for index in super().__iter__())

    run = trainer()
    run.test(Recorder(), lambda: DataLoader(torch.arange(5), None, sampler=Batches(range(5))), verbose=False)
    assert run.data_report()[0]["repeated"] == 1 and not warned("repeated")


def test_ranks_with_their_own_data_of_any_length():
    def own():
        return DataLoader(torch.arange(7, 9) if get_rank() else torch.arange(7), 2)

    trainer(use_distributed_sampler=False).validate(Scores(), own, verbose=False)
    assert [result["mean"] for result in notes("run result")] == [4, 4]


@pytest.mark.parametrize(
    ("samples", "sizes"),
    [(25, [[4, 4, 1], [4, 3, 1], [4, 3, 1]]), (13, [[3, 2], [3, 1], [3, 1]]), (20, [[4, 3], [4, 3], [4, 2]])],
)
def test_ranks_take_equal_numbers_of_steps_where_the_data_allows(samples, sizes):
    class OnLastBatch(Recorder):
        def test_step(self, batch, batch_idx):
            super().test_step(batch, batch_idx)
            if batch_idx == self.trainer.num_test_batches[0] - 1:
                self.all_gather(batch)

    trainer(3).test(OnLastBatch(), DataLoader(Ids(samples), 4), verbose=False)
    assert_once(seen(), range(samples))
    assert [list(map(len, batches(rank=rank))) for rank in range(3)] == sizes


def test_a_batch_samplers_batches_stay_whole_for_a_quiet_step():
    trainer().test(Recorder(), DataLoader(Ids(13), batch_sampler=Buckets.groups), verbose=False)
    assert sorted(batches()) == Buckets.groups


def test_metrics_in_plain_containers_leave_replays_out():
    class Nested(Recorder):
        def setup(self, stage):
            self.held = {"test": {"mean": torchmetrics.MeanMetric()}}

        def test_step(self, batch, batch_idx):
            self.held["test"]["mean"].update(batch.float())
            self.all_gather(batch)

        def on_test_end(self):
            note("mean", value=self.held["test"]["mean"].compute().item())

    trainer().test(Nested(), DataLoader(Ids(9), 2), verbose=False)
    assert notes("mean") == [{"value": 4}] * 2


def test_a_loop_of_the_users_over_the_trainers_loader_has_equal_batches():
    class Loops(Recorder):
        def on_test_end(self):
            note("own", ids=[i for batch in self.trainer.test_dataloaders for i in batch.tolist()])

    trainer().test(Loops(), DataLoader(Ids(5)), verbose=False)
    assert sorted(batches("own")) == [[0, 2, 4], [1, 3, 0]]


@pytest.mark.parametrize("samples", [100, 101, 129])
def test_a_loaders_length_is_its_number_of_steps_for_the_trainer_and_for_users_loops(samples):
    class Divides(Recorder):
        def on_test_epoch_end(self):
            loader = self.trainer.test_dataloaders
            note("lengths", length=len(loader), own=len(list(loader)), steps=len(batches(rank=self.global_rank)))

    trainer().test(Divides(), DataLoader(Ids(samples), 64), verbose=False)
    assert [len(set(record.values())) for record in notes("lengths")] == [1, 1]


def gathered(module, batch):
    return module.all_gather(batch)


def test_a_step_that_gathers_only_on_its_last_batch():
    class Sometimes(Recorder):
        def test_step(self, batch, batch_idx):
            self.log("mean", batch.float().mean(), sync_dist=True)
            if batch_idx == 4:
                gathered(self, batch)

    assert trainer().test(Sometimes(), DataLoader(Ids(9)), verbose=False) == [{"mean": 4.0}]


@pytest.mark.parametrize(("samples", "warnings"), [(5, 1), (6, 0)])
def test_interleaving_gathered_objects_of_unequal_length_is_reported(samples, warnings):
    class Interleaves(Recorder):
        def on_test_epoch_end(self):
            parts = [None, None]
            torch.distributed.all_gather_object(parts, seen(rank=self.global_rank))
            note("pairs", count=len(list(zip(*parts, strict=False))))

    trainer().test(Interleaves(), DataLoader(Ids(samples), 2), verbose=False)
    assert len(warned("`zip` over the ranks")) == warnings
