"""Evaluation steps that communicate, whenever and wherever, neither hang nor count a sample twice."""

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
import torchmetrics
from torch.distributed import _functional_collectives as funcol
from torch.utils.data import DataLoader

from lightning_data import shard
from lightning_data.iteration.step_guard import UnevenEvaluationError
from tests.kit import Ids, Recorder, Stream, note, notes, raises, trainer
from tests.versions import INFERS_ON_GLOO


def ring(model, batch):
    rank, size = dist.get_rank(), dist.get_world_size()
    sent = dist.isend(torch.ones(1), (rank + 1) % size)
    dist.recv(torch.ones(1), (rank - 1) % size)
    sent.wait()


TALKS = {
    "all_reduce": lambda model, batch: dist.all_reduce(batch.sum(), async_op=True).wait(),
    "functional": lambda model, batch: funcol.all_reduce(batch.sum(), "sum", dist.group.WORLD).item(),
    "barrier": lambda model, batch: model.trainer.strategy.barrier(),
    "objects": lambda model, batch: dist.all_gather_object([None] * dist.get_world_size(), batch.tolist()),
    "all_gather": lambda model, batch: model.all_gather({"ids": batch}),
    "compute": lambda model, batch: model.values.compute(),
    "collection": lambda model, batch: model.errors.compute(),
    "ring": ring,
    "checkpoint": lambda model, batch: model.trainer.save_checkpoint("now.ckpt"),
    "log": lambda model, batch: model.log("step", batch.float().mean(), on_step=True, sync_dist=True),
}


class Talks(pl.LightningModule):
    """Communicates in the batches `at`, and sums up the ids in every way."""

    def __init__(self, talk, at):
        super().__init__()
        self.talk, self.at = talk, at
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.total, self.values = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.errors = torchmetrics.MetricCollection(
            {"mse": torchmetrics.MeanSquaredError(), "rmse": torchmetrics.MeanSquaredError(squared=False)}
        )

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        ids = batch.float()
        self.total.update(ids)
        self.values.update(ids)
        self.errors.update(ids, torch.zeros_like(ids))
        if batch_idx in self.at:
            self.talk(self, batch)
        self.log("mean", ids.mean(), batch_size=len(ids), sync_dist=True)

    def on_test_epoch_end(self):
        values, errors = sorted(self.values.compute().tolist()), self.errors.compute()
        note(
            "ends",
            total=self.total.compute().item(),
            values=values,
            mse=errors["mse"].item(),
            rmse=errors["rmse"].item(),
        )

    def on_test_end(self):
        note("logged", **{name: value.item() for name, value in self.trainer.callback_metrics.items()})


def assert_exact(ids, ranks=2):
    ids = sorted(ids)
    mse = sum(i * i for i in ids) / len(ids)
    assert (
        notes("ends")
        == [{"total": sum(ids), "values": ids, "mse": pytest.approx(mse), "rmse": pytest.approx(mse**0.5)}] * ranks
    )
    for logged in notes("logged"):
        assert logged.get("mean", sum(ids) / len(ids)) == pytest.approx(sum(ids) / len(ids))


@pytest.mark.parametrize("talk", TALKS)
def test_a_step_may_first_communicate_in_the_uneven_step(talk):
    trainer().test(Talks(TALKS[talk], {2}), DataLoader(Ids(5)), verbose=False)
    assert_exact(range(5))


class Sharded(Stream):
    def __iter__(self):
        return iter(range(7) if dist.get_rank() else range(7, 9))


LOADERS = {
    "stream": lambda: (DataLoader(shard(Stream(9)), 2), range(9)),
    "own shards": lambda: (DataLoader(Sharded(9), 2), range(9)),
    "batch sampler": lambda: (DataLoader(Ids(9), batch_sampler=[[0], [1, 2, 3], [4], [5, 6], [7, 8]]), range(9)),
    "several": lambda: (
        [DataLoader(Ids(9), 2), DataLoader(range(20, 21), 2), DataLoader(shard(Stream(30, 35)), 1)],
        [*range(9), 20, *range(30, 35)],
    ),
}


@pytest.mark.parametrize("at", [{1, 2}], ids=str)
@pytest.mark.parametrize("kind", LOADERS)
def test_any_loader_stays_exact_under_a_step_that_computes_now_and_then(kind, at):
    loader, ids = LOADERS[kind]()
    trainer().test(Talks(TALKS["compute"], at), loader, verbose=False)
    assert_exact(ids)


@INFERS_ON_GLOO
@pytest.mark.parametrize("talk", ["compute"])
def test_collectives_are_seen_in_inference_mode_on_three_ranks(talk):
    class Infers(Talks):
        def test_step(self, batch, batch_idx):
            with torch.inference_mode():
                super().test_step(batch, batch_idx)

        def on_test_epoch_end(self):
            with torch.inference_mode():
                super().on_test_epoch_end()

    trainer(3).test(Infers(TALKS[talk], {1}), DataLoader(Ids(4)), verbose=False)
    assert_exact(range(4), 3)


class Sums(pl.Callback):
    def __init__(self):
        self.total = torchmetrics.SumMetric()

    def on_test_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.total.update(batch.float())
        if batch_idx == 2:
            self.total.compute()

    def on_test_epoch_end(self, trainer, module):
        note("sums", total=self.total.compute().item())


@INFERS_ON_GLOO
@pytest.mark.parametrize("talk", ["all_reduce", "ring", "all_gather"])
def test_collectives_are_seen_in_a_group_with_a_backend_for_each_device(talk):
    """Lightning leaves inference mode on for any backend but plain gloo, as it does under NCCL."""

    def in_inference_mode(model, batch):
        note("modes", on=torch.is_inference_mode_enabled())
        TALKS[talk](model, batch)

    strategy = pl.strategies.DDPStrategy(start_method="fork", process_group_backend="cpu:gloo")
    trainer(strategy=strategy).test(Talks(in_inference_mode, {2}), DataLoader(Ids(5)), verbose=False)
    assert_exact(range(5))
    assert notes("modes") == [{"on": True}] * 2


def test_callbacks_of_one_class_may_compute_their_own_metrics():
    trainer(callbacks=[Sums(), Sums()]).test(Recorder(), DataLoader(Ids(5)), verbose=False)
    assert notes("sums") == [{"total": 10}] * 4


def test_a_transfer_hook_may_communicate():
    class Normalises(Talks):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            self.calls = getattr(self, "calls", 0) + 1
            if self.calls == 3:
                dist.all_reduce(batch.max(), dist.ReduceOp.MAX)
            return batch

    trainer().test(Normalises(None, ()), DataLoader(Ids(5)), verbose=False)
    assert_exact(range(5))


def test_a_step_may_take_its_batch_apart_before_it_communicates():
    class Changes(Talks):
        def test_step(self, batch, batch_idx):
            ids = batch.pop("x")
            super().test_step(ids, batch_idx)

    trainer().test(Changes(TALKS["all_reduce"], {2}), DataLoader([{"x": i} for i in range(5)]), verbose=False)
    assert_exact(range(5))


@pytest.mark.parametrize("loader", [DataLoader(Ids(5)), DataLoader(shard(Stream(5)))], ids=["indexed", "stream"])
def test_predictions_leave_out_replays(loader):
    class Predicts(Recorder):
        def predict_step(self, batch, batch_idx):
            if batch_idx == 2:
                dist.all_reduce(batch.sum())
            return batch

    predictions = trainer(options={"gather_predictions": True}).predict(Predicts(), loader, return_predictions=True)
    assert sorted(torch.cat(predictions).tolist()) == list(range(5))


def test_every_validation_of_a_fit_is_exact_with_a_metric_that_syncs_on_step():
    class Validates(Recorder):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric(dist_sync_on_step=True)

        def validation_step(self, batch, batch_idx):
            self.mean(batch.float()) if batch_idx == 2 else self.mean.update(batch.float())
            self.log("mean", self.mean)

        def on_validation_end(self):
            note("means", mean=self.trainer.callback_metrics["mean"].item())

    trainer(max_epochs=2, num_sanity_val_steps=-1).fit(Validates(), DataLoader(Ids(4)), DataLoader(Ids(5)))
    assert notes("means") == [{"mean": 2}] * 6


def test_a_step_may_compute_on_the_trainers_last_batch():
    class Last(Talks):
        def test_step(self, batch, batch_idx):
            self.at = {self.trainer.num_test_batches[0] - 1}
            super().test_step(batch, batch_idx)

    trainer().test(Last(TALKS["compute"], ()), DataLoader(Ids(5)), verbose=False)
    assert_exact(range(5))


def test_a_raw_gather_of_unequal_batches_raises_and_names_the_option():
    def gather(model, batch):
        dist.all_gather([torch.empty_like(batch) for _ in range(2)], batch)

    with raises(UnevenEvaluationError, "exact_evaluation=False"):
        trainer().test(Talks(gather, {2}), DataLoader(Ids(11), 2), verbose=False)


def test_a_collective_on_one_rank_alone_raises_and_names_the_option():
    def alone(model, batch):
        if model.global_rank:
            dist.barrier()

    with raises(UnevenEvaluationError, "exact_evaluation=False"):
        trainer().test(Talks(alone, {1}), DataLoader(Ids(11), 2), verbose=False)


def test_a_subgroup_may_communicate():
    class Sub(Talks):
        def setup(self, stage):
            self.group = dist.new_group([0, 1])

        def on_test_end(self):
            del self.group

    def talk(model, batch):
        if model.global_rank < 2:
            dist.all_reduce(batch.sum(), group=model.group)

    trainer(3).test(Sub(talk, {1}), DataLoader(Ids(4)), verbose=False)
    assert_exact(range(4), 3)


class Windows(Recorder):
    """Computes and resets its metrics after every third batch."""

    def __init__(self, tag):
        super().__init__(tag)
        self.total, self.values = torchmetrics.SumMetric(), torchmetrics.CatMetric()
        self.scores = torchmetrics.MetricCollection(
            {
                "mse": torchmetrics.MeanSquaredError(),
                "rmse": torchmetrics.MeanSquaredError(squared=False),
                "best": torchmetrics.MinMaxMetric(torchmetrics.MeanAbsoluteError()),
            }
        )

    def test_step(self, batch, batch_idx):
        ids = batch.float()
        self.total(ids)
        self.values.update(ids)
        self.scores.update(ids, torch.zeros_like(ids))
        if batch_idx == 2:
            self.compute()

    def compute(self):
        scores = {name: round(value.item(), 4) for name, value in self.scores.compute().items()}
        note(self.tag, total=self.total.compute().item(), values=sorted(self.values.compute().tolist()), **scores)
        self.total.reset()

    def on_test_epoch_end(self):
        note(f"{self.tag}-end", total=self.total.compute().item())


def test_a_metric_that_is_computed_and_reset_in_a_replayed_step_leaves_the_replay_out():
    trainer(1).test(Windows("one"), DataLoader(Ids(5), 2), verbose=False)
    trainer(2).test(Windows("two"), DataLoader(Ids(5)), verbose=False)
    assert notes("two") == notes("one") * 2 and notes("two-end") == [{"total": 0}] * 2


def test_a_rank_that_only_replays_may_make_and_compute_metrics():
    class Lazy(Talks):
        def test_step(self, batch, batch_idx):
            self.made = torchmetrics.SumMetric()
            self.made.update(batch.float())
            self.values.update(batch.float().expand(2, 3))
            note("step", values=self.values.compute().tolist())

        def on_test_epoch_end(self):
            note("end", total=self.made.compute().item())

    trainer().test(Lazy(None, ()), DataLoader(range(5, 6)), verbose=False)
    assert notes("step") == [{"values": [[5] * 3] * 2}] * 2 and notes("end") == [{"total": 5}] * 2


def test_a_result_that_a_replayed_step_has_cached_serves_the_next():
    class Caches(Talks):
        def test_step(self, batch, batch_idx):
            if batch_idx < 2:
                self.total.update(batch.float())
            note("totals", total=self.total.compute().item())

        def on_test_epoch_end(self):
            pass

    trainer().test(Caches(None, ()), DataLoader(Sharded(9)), verbose=False)
    assert notes("totals")[-1] == {"total": 16}


def test_a_replayed_step_knows_that_it_is_the_last():
    class Last(Talks):
        def test_step(self, batch, batch_idx):
            self.at = {batch_idx} if self.trainer.test_loop.batch_progress.is_last_batch else ()
            super().test_step(batch, batch_idx)

    trainer().test(Last(TALKS["compute"], ()), DataLoader(Ids(5)), verbose=False)
    assert_exact(range(5))


def test_prediction_never_pads_so_its_error_names_another_cure():
    class Gathers(Recorder):
        def predict_step(self, batch, batch_idx):
            if batch_idx == 2:
                dist.all_gather([torch.empty_like(batch) for _ in range(2)], batch)

    with raises(UnevenEvaluationError, "gather_predictions=True"):
        trainer().predict(Gathers(), DataLoader(Ids(11), 2))


class ReplaysGraphs(Recorder):
    """As under CUDA graphs, only a rank's first collective for each shape passes through torch's dispatcher."""

    shapes = ()

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("mean", batch.float().mean(), batch_size=len(batch), sync_dist=True)
        shape = self.current_epoch * self.global_rank  # later on, one rank records while the other replays
        if shape in self.shapes:
            dist.group.WORLD._get_backend(torch.device("cpu")).allreduce([torch.ones(1)]).wait()
        else:
            self.shapes += (shape,)
            dist.all_reduce(torch.ones(1))

    def on_validation_end(self):
        note("means", values=[each.item() for each in self.trainer.callback_metrics.values()])


@pytest.mark.timeout(60)
def test_a_step_that_has_communicated_is_known_to_in_later_loaders_and_epochs():
    trainer(max_epochs=3).fit(ReplaysGraphs(), DataLoader(Ids(4)), [DataLoader(Ids(7)), DataLoader(shard(Stream(5)))])
    assert notes("means") == [{"values": [3, 2]}] * 6
