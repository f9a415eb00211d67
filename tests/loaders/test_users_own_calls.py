"""What the user's code does to loaders during a run stands."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.utilities import CombinedLoader
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    DistributedSampler,
    IterableDataset,
    Subset,
    WeightedRandomSampler,
)

from lightning_data import Trainer
from tests.kit import (
    Ids,
    Recorder,
    Validating,
    assert_once,
    batches,
    note,
    notes,
    save_every,
    seen,
    trainer,
)
from tests.versions import at_least

BOTH = {"stock": pl.Trainer, "ours": Trainer}


class Staged(Ids):
    epoch = 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, i):
        return self.epoch


class StagedStream(IterableDataset):
    epoch = 0
    set_epoch = Staged.set_epoch

    def __iter__(self):
        return iter([self.epoch] * 2)


class Rotates:
    epoch = 0
    set_epoch = Staged.set_epoch

    def __len__(self):
        return 4

    def __iter__(self):
        return iter(range(self.epoch * 4, self.epoch * 4 + 4))


def at_epoch_start(action):
    return [LambdaCallback(on_train_epoch_start=lambda trainer, _: action(trainer))]


def by_epoch(tag="run", epochs=3):
    return [sorted(set(seen(tag, stage="train", epoch=epoch))) for epoch in range(epochs)]


PERSISTENT = {"num_workers": 1, "persistent_workers": True}


@pytest.mark.parametrize(("workers", "ranks"), [({}, 1), (PERSISTENT, 2)], ids=["inline", "persistent"])
@pytest.mark.parametrize("kind", ["nested", "stream"])
def test_a_dataset_keeps_the_users_epoch(kind, workers, ranks):
    data = Staged(4) if kind == "nested" else StagedStream()
    loader = DataLoader(Subset(ConcatDataset([data]), [0, 1]) if kind == "nested" else data, **workers)
    callbacks = at_epoch_start(lambda run: run.current_epoch == 1 or data.set_epoch(epoch=70 + run.current_epoch))
    trainer(ranks, max_epochs=3, callbacks=callbacks).fit(Recorder(), loader)
    assert by_epoch() == [[70], [70], [72]]


def test_an_epoch_set_in_a_reloaded_hook_stands():
    class Reloads(Recorder):
        def train_dataloader(self):
            (data := Staged(2)).set_epoch(10 * self.current_epoch + 5)
            return DataLoader(data)

    trainer(1, max_epochs=3, reload_dataloaders_every_n_epochs=2).fit(Reloads())
    assert by_epoch() == [[5], [5], [25]]


def test_an_epoch_set_at_the_last_ones_end_survives_a_resume():
    for tag, path in (("whole", None), ("run", "ckpt/3.ckpt")):
        data = Staged(2)
        callbacks = [
            save_every(1),
            LambdaCallback(on_train_epoch_end=lambda run, _, data=data: data.set_epoch(50 + run.current_epoch)),
        ]
        trainer(1, max_epochs=3, callbacks=callbacks).fit(Recorder(tag), DataLoader(data), ckpt_path=path)
    assert seen() == seen("whole")[3:]


@pytest.mark.parametrize(("workers", "ranks"), [({}, 1), (PERSISTENT, 2)], ids=["inline", "persistent"])
@pytest.mark.parametrize("through", ["itself", "the trainer"])
def test_a_samplers_epoch_stands_until_the_next_starts(through, workers, ranks):
    sampler = Rotates()

    def set_epoch(run):
        if run.current_epoch == 1:
            (sampler if through == "itself" else run.train_dataloader.sampler).set_epoch(7)

    loader = DataLoader(Ids(99), 2, sampler=sampler, **workers)
    trainer(ranks, max_epochs=3, callbacks=at_epoch_start(set_epoch)).fit(Recorder(), loader)
    assert [ids[0] for ids in by_epoch()] == [0, 28, 8]


def test_a_split_shuffle_follows_the_users_epoch():
    callbacks = at_epoch_start(lambda run: run.train_dataloader.sampler.set_epoch(run.current_epoch // 2))
    trainer(max_epochs=3, callbacks=callbacks).fit(Recorder(), DataLoader(Ids(16), 4, shuffle=True))
    assert seen(rank=0, epoch=0) == seen(rank=0, epoch=1) != seen(rank=0, epoch=2)


@pytest.mark.parametrize(("workers", "ranks"), [({}, 2), ({"num_workers": 1}, 1)], ids=["inline", "workers"])
def test_a_shuffled_buffer_may_grow_and_shrink_when_the_epoch_starts(workers, ranks):
    buffer, sizes = [0], [4, 12, 8]

    def fill(run):
        buffer[:] = range(100 * run.current_epoch, 100 * run.current_epoch + sizes[run.current_epoch])

    run = trainer(ranks, max_epochs=3, callbacks=at_epoch_start(fill))
    run.fit(Validating(), DataLoader(buffer, 2, shuffle=True, **workers), DataLoader(Ids(2)))
    for epoch, size in enumerate(sizes):
        assert_once(seen(stage="train", epoch=epoch), range(100 * epoch, 100 * epoch + size))
        assert_once(seen(stage="val", epoch=epoch), range(2))


@pytest.mark.parametrize(("hook", "ranks"), [("on_validation_start", 1), ("on_validation_epoch_start", 2)])
def test_a_validation_buffer_may_be_filled_when_validation_starts(hook, ranks):
    buffer = [0, 1]

    def fill(run, _):
        buffer[:] = [10 + run.current_epoch, 20]

    run = trainer(ranks, max_epochs=2, callbacks=[LambdaCallback(**{hook: fill})])
    run.fit(Validating(), DataLoader(Ids(2)), DataLoader(buffer))
    assert sorted(seen(stage="val")) == [10, 11, 20, 20]


class Joins(Validating):
    def ids(self, batch):
        return torch.cat(list(batch.values())) if isinstance(batch, dict) else batch


@pytest.mark.parametrize(("hook", "ranks"), [("on_train_epoch_start", 2), ("on_train_epoch_end", 1)])
def test_a_swapped_member_is_split_and_sets_the_epochs_length(hook, ranks):
    combined = CombinedLoader({"a": DataLoader(range(8), 2), "b": DataLoader(range(10, 14), 2)}, "min_size")

    def swap(run, _):
        if run.current_epoch == (hook == "on_train_epoch_start"):
            combined.flattened = [combined.flattened[0], DataLoader(range(20, 28), 2, shuffle=True)]

    trainer(ranks, max_epochs=3, callbacks=[LambdaCallback(**{hook: swap})]).fit(Joins(), combined)
    assert_once(seen(epoch=0), [*range(4), *range(10, 14)])
    for epoch in (1, 2):
        assert_once(seen(epoch=epoch), [*range(8), *range(20, 28)])


def test_members_may_change_places():
    def swap(run):
        if run.current_epoch == 1:
            loaders = run.fit_loop._combined_loader
            loaders.flattened = loaders.flattened[::-1]

    loaders = {"a": DataLoader(range(4), 1), "b": DataLoader(range(10, 14), 1)}
    trainer(max_epochs=2, callbacks=at_epoch_start(swap)).fit(Joins(), loaders)
    assert sorted(batches(epoch=1)) == [[10 + i, i] for i in range(4)]


def test_a_swapped_validation_member_counts_each_sample_once():
    combined = CombinedLoader([DataLoader(range(3), 2), DataLoader(range(10, 13), 2)], "sequential")

    def swap(*_):
        combined.flattened[1] = DataLoader(range(20, 27), 2)

    run = trainer(max_epochs=2, callbacks=[LambdaCallback(on_train_epoch_end=swap)])
    run.fit(Validating(), DataLoader(Ids(2)), combined)
    assert_once(seen(stage="val", epoch=1), [*range(3), *range(20, 27)])


def test_a_run_that_swaps_members_resumes_exactly():
    for tag, path in (("whole", None), ("run", "ckpt/5.ckpt")):
        combined = CombinedLoader(
            {"a": DataLoader(range(8), 2, shuffle=True), "b": DataLoader(range(10, 14), 2)}, "max_size_cycle"
        )

        def swap(run, combined=combined):
            combined.flattened = [
                combined.flattened[0],
                DataLoader(range(20, 24 + 4 * run.current_epoch), 2, shuffle=True),
            ]

        trainer(1, max_epochs=3, callbacks=[save_every(1), *at_epoch_start(swap)]).fit(
            Joins(tag), combined, ckpt_path=path
        )
    assert batches() == batches("whole")[5:]


class Normalises(Validating):
    def __init__(self, tag):
        super().__init__(tag)
        self.norm, self.batch_size, self.lr = torch.nn.BatchNorm1d(1, affine=False), 2, 0.01

    def train_dataloader(self):
        return DataLoader(Ids(24), self.batch_size)

    def val_dataloader(self):
        return DataLoader(Ids(4), 2)

    def training_step(self, batch, batch_idx):
        self.norm(batch.float()[:, None])
        return super().training_step(batch, batch_idx)


class Rescales(pl.callbacks.BatchSizeFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.scale_batch_size(trainer, module)


class RefindsLr(pl.callbacks.LearningRateFinder):
    def on_fit_start(self, *_):
        pass

    def on_train_epoch_start(self, trainer, module):
        if trainer.current_epoch == 1:
            self.lr_find(trainer, module)


CALLBACKS = {
    "averaging": lambda: pl.callbacks.StochasticWeightAveraging(0.01, 1),
    "accumulation": lambda: pl.callbacks.GradientAccumulationScheduler({1: 5, 2: 2}),
    "batch size": lambda: pl.callbacks.BatchSizeFinder(max_trials=2, steps_per_trial=1),
    "batch size later": lambda: Rescales(max_trials=2, steps_per_trial=1),
    "learning rate": lambda: pl.callbacks.LearningRateFinder(num_training_steps=3, update_attr=False),
    "learning rate later": lambda: RefindsLr(num_training_steps=3, update_attr=False),
    "limit": lambda: LambdaCallback(
        on_train_epoch_start=lambda run, _: setattr(run.fit_loop, "max_batches", 3 + run.current_epoch)
    ),
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_lightnings_callbacks_shape_the_epochs_as_on_stock(name):
    if name == "learning rate" and not at_least(pl, "2.5"):
        pytest.skip("Stock Lightning 2.4 loses the batches that its finder has read")
    for tag, kind in BOTH.items():
        trainer(1, kind=kind, max_epochs=3, callbacks=[CALLBACKS[name]()]).fit(model := Normalises(tag))
        note(tag, weight=model.weight.item(), mean=model.norm.running_mean.item())
    assert notes("ours") == notes("stock")


@pytest.mark.parametrize(
    "settings",
    [{"shuffle": True}, {"sampler": WeightedRandomSampler([1] * 11, 11)}],
    ids=["shuffle", "weighted"],
)
def test_a_split_loaders_samplers_answer_as_on_stock(settings):
    class Asks(Validating):
        def on_train_epoch_end(self):
            for name, loader in (("train", self.trainer.train_dataloader), ("val", self.trainer.val_dataloaders)):
                sampler, batching = loader.sampler, loader.batch_sampler
                answers = {
                    key: getattr(sampler, key)
                    for key in ("num_replicas", "num_samples", "total_size", "epoch", "drop_last")
                }
                answers.update(
                    kinds=[isinstance(sampler, DistributedSampler), isinstance(batching, BatchSampler)],
                    lengths=[len(loader), len(sampler), len(batching), len(batching.sampler), len(sampler.dataset)],
                    listed=[len(list(sampler)), len(list(batching))],
                    batching=[batching.batch_size, batching.drop_last, loader.batch_size, batching.sampler is sampler],
                )
                note(f"{self.tag}-answers", rank=sampler.rank, name=name, **answers)

    for tag, kind in BOTH.items():
        trainer(kind=kind, max_epochs=2).fit(Asks(tag), DataLoader(Ids(11), 2, **settings), DataLoader(Ids(8), 2))
    for rank in range(2):
        assert notes("ours-answers", rank=rank) == notes("stock-answers", rank=rank)


def test_a_split_loaders_sampler_lists_the_epochs_own_indices():
    def ask(run):
        note("listed", rank=run.global_rank, epoch=run.current_epoch, ids=list(run.train_dataloader.sampler))

    trainer(max_epochs=2, callbacks=at_epoch_start(ask)).fit(Recorder(), DataLoader(Ids(11), 2, shuffle=True))
    for rank in range(2):
        assert seen("listed", rank=rank) == seen(rank=rank)


@pytest.mark.parametrize("hook", ["setup", "on_fit_start", "on_train_start"])
def test_a_passed_dataset_keeps_an_epoch_set_once(hook):
    data = Staged(2)
    callbacks = [LambdaCallback(**{hook: lambda *_, **__: data.set_epoch(9)})]
    trainer(1, max_epochs=3, callbacks=callbacks).fit(Recorder(), DataLoader(data))
    assert by_epoch() == [[9]] * 3 and "set_epoch" not in vars(data)


@pytest.mark.parametrize(("sets", "epochs"), [(True, [[9]] * 3), (False, [[0], [1], [2]])])
def test_a_dataset_made_in_setup_keeps_an_epoch_set_in_the_loader_hook(sets, epochs):
    class Data(pl.LightningDataModule):
        def setup(self, stage):
            self.sets = {"train": Staged(2)}

        def train_dataloader(self):
            if sets:
                self.sets["train"].set_epoch(9)
            return DataLoader(self.sets["train"], **PERSISTENT)

    trainer(1, max_epochs=3).fit(Recorder(), Data())
    assert by_epoch() == epochs


def test_a_constructors_own_set_epoch_leaves_later_epochs_to_the_trainer():
    class Begins(Staged):
        def __init__(self):
            super().__init__(2)
            self.set_epoch(0)

    trainer(1, max_epochs=3, reload_dataloaders_every_n_epochs=1).fit(Recorder(), lambda: DataLoader(Begins()))
    assert by_epoch() == [[0], [1], [2]]


def test_ddp_on_one_device_has_a_distributed_sampler_as_on_stock():
    def fix_the_epoch(trainer):
        assert isinstance(trainer.train_dataloader.batch_sampler.sampler, DistributedSampler)
        trainer.train_dataloader.sampler.set_epoch(7)
        trainer.train_dataloader.batch_sampler.batch_size = 2 + trainer.current_epoch

    strategy = pl.strategies.DDPStrategy(start_method="fork")
    trainer(1, strategy, max_epochs=2, callbacks=at_epoch_start(fix_the_epoch)).fit(
        Recorder(), DataLoader(Ids(12), 4, True)
    )
    assert seen(epoch=0) == seen(epoch=1) != list(range(12)) and list(map(len, batches())) == [2] * 6 + [3] * 4


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_samplers_epoch_is_the_users_under_overfit_batches_too(ranks):
    callbacks = at_epoch_start(lambda run: run.train_dataloader.sampler.set_epoch(run.current_epoch))
    run = trainer(ranks, max_epochs=3, overfit_batches=1, callbacks=callbacks)
    run.fit(Recorder(), DataLoader(Ids(99), 2 // ranks, sampler=Rotates()))
    assert by_epoch() == [[0, 1], [4, 5], [8, 9]]
