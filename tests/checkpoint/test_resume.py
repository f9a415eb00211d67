"""A resumed run is the run that was never interrupted."""

import os
import random
import signal

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.multiprocessing import ProcessExitedException, ProcessRaisedException
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    Subset,
    WeightedRandomSampler,
)

from lightning_data import CombinedLoader, CycleIterator, shard
from tests.conformance import Joins, Noisy, assert_resumes_anywhere
from tests.kit import (
    Augmented,
    Buckets,
    Ids,
    Recorder,
    Reusable,
    Shuffled,
    SizedStream,
    Stream,
    Validating,
    assert_once,
    batches,
    note,
    notes,
    raises,
    save_every,
    seen,
    trainer,
    warned,
)
from tests.sources import Counts, HoldsGenerator, InPlace, Lazy, ShuffleBuffer, UnseededGenerator, shuffled


class Cursor(IterableDataset):
    """A stream with a state. It may split itself over ranks."""

    def __init__(self, splits):
        self.splits, self.next, self.start = splits, 0, 0

    def __iter__(self):
        self.next, self.start = self.start, 0
        while self.next < 6:
            self.next += 1
            yield self.next + 100 * self.splits * (torch.distributed.is_initialized() and torch.distributed.get_rank())

    def state_dict(self):
        return {"next": self.next}

    def load_state_dict(self, state):
        self.start = state["next"]


class Warms(DataLoader):
    """Its state is no position, but a count that its collate function keeps."""

    def __init__(self):
        self.count = count = [0]

        def collate(rows):
            count[0] += 1
            return torch.tensor(rows) + 100 * count[0]

        super().__init__(Augmented(6), 2, shuffle=True, collate_fn=collate)

    def state_dict(self):
        return {"count": self.count[0]}

    def load_state_dict(self, state):
        self.count[0] = state["count"]


class KeepsState(DataLoader):
    def state_dict(self):
        return self.dataset.state_dict()

    def load_state_dict(self, state):
        self.dataset.load_state_dict(state)


class Mixes(DataLoader):
    def __iter__(self):
        return (batch + torch.rand(()) for batch in super().__iter__())


class Twice(DataLoader):
    def __iter__(self):
        return (batch + i for batch in super().__iter__() for i in (0, 100))

    def __len__(self):
        return 2 * super().__len__()


class Windows(Reusable):
    def __len__(self):
        return 2


LOADERS = {
    "shuffled": lambda: shuffled(7),
    "persistent workers": lambda: shuffled(8, num_workers=2, persistent_workers=True),
    "weighted": lambda: DataLoader(Augmented(9), 2, sampler=WeightedRandomSampler(range(9), 8)),
    "unsized sampler": lambda: DataLoader(Ids(24), 6, sampler=Lazy()),
    "held generator": lambda: DataLoader(Ids(24), 6, sampler=HoldsGenerator()),
    "sampler with a past": lambda: DataLoader(Ids(24), 6, sampler=InPlace()),
    "batch sampler": lambda: DataLoader(Augmented(13), batch_sampler=Buckets()),
    "reusable": lambda: Reusable(Augmented(8), batch_size=2, shuffle=True),
    "reusable with its own length": lambda: Windows(Augmented(10), batch_size=2, shuffle=True),
    "own iter": lambda: Mixes(Augmented(8), 2, shuffle=True),
    "more batches than steps": lambda: Twice(Augmented(4), 2, shuffle=True),
    "cycled member": lambda: [shuffled(10), DataLoader(Ids(24), 12, sampler=InPlace())],
    "max_size": lambda: CombinedLoader([shuffled(8), shuffled(4)], "max_size"),
    "cycle": lambda: CycleIterator(shuffled(4), 3),
    "stream": lambda: DataLoader(Shuffled(8), 2),
    "sized stream": lambda: DataLoader(shard(SizedStream(8)), 2),
    "sharded stream": lambda: DataLoader(shard(ShuffleBuffer(12)), 3, num_workers=2, persistent_workers=True),
    "stream with a generator": lambda: DataLoader(UnseededGenerator(8), 2),
    "own state": Counts,
    "indexable with a state": Warms,
    "list": lambda: torch.arange(6).view(3, 2),
}


@pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)
def test_every_kind_of_loader_resumes_at_every_step(make):
    assert_resumes_anywhere(make, hooks=("on_train_batch_end", "on_train_epoch_end"), max_epochs=3)
    assert not warned("resum")


@pytest.mark.parametrize(
    "name", ["shuffled", "batch sampler", "reusable", "sharded stream", "own state", "indexable with a state"]
)
def test_two_ranks_resume_at_every_step(name):
    class OwnDropout(Noisy):
        def on_fit_start(self):
            torch.rand(self.global_rank)

    assert_resumes_anywhere(LOADERS[name], ranks=2, model=OwnDropout)


@pytest.mark.parametrize("splits", [False, True])
def test_a_sharded_stream_with_a_state_is_split_as_before_the_checkpoint(splits):
    assert_resumes_anywhere(lambda: KeepsState(shard(Cursor(splits)), 1 + splits), ranks=2, max_epochs=1)


def test_three_ranks_with_their_own_sampler_resume():
    assert_resumes_anywhere(lambda: lambda: DataLoader(Ids(12), 2, sampler=DistributedSampler(range(12))), ranks=3)


HOOKS = (
    *("on_train_start", "on_train_epoch_start", "on_train_batch_start", "on_after_backward", "on_train_batch_end"),
    *("on_validation_start", "on_validation_batch_end", "on_validation_end", "on_train_epoch_end", "on_train_end"),
)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"accumulate_grad_batches": 2, "val_check_interval": 0.6, "num_sanity_val_steps": 1},
        {"max_steps": 7, "max_epochs": -1, "val_check_interval": 3, "check_val_every_n_epoch": None},
        {"limit_train_batches": 2},
    ],
    ids=["plain", "accumulating", "max_steps", "limited"],
)
def test_a_checkpoint_from_any_hook_resumes(settings):
    assert_resumes_anywhere(lambda: (shuffled(10), DataLoader(Augmented(1))), hooks=HOOKS, **settings)
    for path in os.listdir("ckpt"):  # a validation that was due or under way is not lost, nor a finished one repeated
        _, step, hook = path.removesuffix(".ckpt").split("-")
        if "accumulate_grad_batches" not in settings and hook in (
            "on_train_batch_end",
            "on_validation_start",
            "on_validation_end",
        ):
            first = int(step) + (hook == "on_validation_end")
            wanted = [record["step"] for record in notes("whole", stage="val") if record["step"] >= first]
            assert [record["step"] for record in notes(path.removesuffix(".ckpt"), stage="val")] == wanted, path


@pytest.mark.parametrize("every", [1, 2])
def test_the_reload_schedule_holds_and_an_estimate_changes_nothing(every):
    class Reloads(Noisy):
        def train_dataloader(self):
            start = 100 * self.current_epoch + random.randrange(50)
            return DataLoader(Subset(Augmented(999), range(start, start + 4)), 2, shuffle=True)

        def val_dataloader(self):
            return DataLoader([self.current_epoch])

        def configure_optimizers(self):
            assert self.trainer.estimated_stepping_batches == 8
            return super().configure_optimizers()

    hooks = ("on_train_epoch_start", "on_train_batch_end", "on_train_epoch_end")
    assert_resumes_anywhere(tuple, model=Reloads, hooks=hooks, max_epochs=4, reload_dataloaders_every_n_epochs=every)


def test_epoch_hooks_and_plateau_schedulers_act_once():
    class Schedules(Noisy):
        def on_train_epoch_start(self):
            self.trainer.train_dataloader.dataset.n = 4 + 2 * self.current_epoch + 2 * np.random.randint(2)
            self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9

        def validation_step(self, batch, batch_idx):
            self.log("worse", float(self.current_epoch))

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "worse"}}

    hooks = ("on_train_batch_end", "on_validation_end", "on_train_epoch_end")
    assert_resumes_anywhere(lambda: (shuffled(), DataLoader([0])), model=Schedules, hooks=hooks, max_epochs=3)


@pytest.mark.parametrize("how", ["max_steps", "should_stop"])
def test_a_run_that_was_stopped_inside_an_epoch_goes_on_in_it(how):
    class Stops(pl.Callback):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop = trainer.global_step == 4

    def fit(tag, path=None, **settings):
        pl.seed_everything(0)
        model, run = Noisy(tag), trainer(1, max_epochs=2, **settings)
        run.fit(model, shuffled(), DataLoader(Ids(1)), ckpt_path=path)
        run.save_checkpoint(f"{tag}.ckpt")
        return model.weight

    fit("first", **({"max_steps": 4} if how == "max_steps" else {"callbacks": [Stops()]}))
    assert torch.equal(fit("rest", "first.ckpt"), fit("whole"))
    assert seen("first", stage="train") + seen("rest", stage="train") == seen("whole", stage="train")


def test_an_epoch_end_hook_that_needs_outputs_survives_a_last_batch_checkpoint():
    class Stacks(Recorder):
        def on_train_epoch_start(self):
            self.outputs = []

        def on_train_batch_end(self, outputs, *_):
            self.outputs.append(outputs["loss"])

        def on_train_epoch_end(self):
            torch.stack(self.outputs)

    trainer(1, callbacks=[save_every(2)]).fit(Stacks("first"), DataLoader(Ids(2)))
    trainer(1, max_epochs=2).fit(Stacks(), DataLoader(Ids(2)), ckpt_path="ckpt/2.ckpt")
    assert seen(epoch=1) == [0, 1] and warned("`on_train_epoch_end` is skipped")


def test_after_sigkill_of_one_rank():
    class Dies(Noisy):
        def on_train_batch_start(self, *_):
            if self.global_step == 4 and self.global_rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)

    pl.seed_everything(0)
    whole, rest = Noisy("whole"), Noisy("rest")
    trainer(max_epochs=2).fit(whole, shuffled())
    pl.seed_everything(0)
    with pytest.raises((ProcessExitedException, ProcessRaisedException), match=r"SIGKILL|Connection"):
        trainer(max_epochs=2, callbacks=[save_every(1)]).fit(Dies("first"), shuffled())
    trainer(max_epochs=2).fit(rest, shuffled(), ckpt_path="ckpt/4.ckpt")
    assert torch.equal(whole.weight, rest.weight)


def first_steps(loader, ranks=2, steps=3):
    trainer(ranks, callbacks=[save_every(steps)], max_steps=steps).fit(Recorder("first"), loader)
    return f"ckpt/{steps}.ckpt"


@pytest.mark.parametrize(("ranks", "size", "workers"), [(3, 4, 0), (1, 5, 2), (2, 7, 0)])
@pytest.mark.parametrize("sampler", [RandomSampler, torch.utils.data.SubsetRandomSampler])
def test_another_shape_misses_and_repeats_nothing(ranks, size, workers, sampler):
    path = first_steps(DataLoader(Ids(96), 4, sampler=sampler(range(96))))
    loader = DataLoader(Ids(96), size, sampler=sampler(range(96)), num_workers=workers)
    trainer(ranks, max_epochs=2).fit(Validating("rest"), loader, DataLoader(Ids(3)), ckpt_path=path)
    assert_once(seen("first") + seen("rest", stage="train", epoch=0), range(96))
    assert_once(seen("rest", stage="train", epoch=1), range(96))
    assert [record["stage"] for record in notes("rest", rank=0, epoch=0)][-1] == "val"


def test_the_users_distributed_sampler_resumes_on_other_ranks():
    def loader():
        return DataLoader(Ids(48), 2, sampler=DistributedSampler(range(48)))

    path = first_steps(loader)
    trainer(3).fit(Recorder(), loader, ckpt_path=path)
    assert_once(seen("first") + seen(), range(48))


class Loud(Ids):
    def __getitem__(self, i):
        note("loaded")
        return i


@pytest.mark.parametrize("kind", [DataLoader, Mixes])
def test_skipped_samples_are_never_loaded(kind):
    path = first_steps(kind(Ids(40), 4, shuffle=True), ranks=1, steps=8)
    trainer(1).fit(Recorder(), kind(Loud(40), 4, shuffle=True), ckpt_path=path)
    assert len(notes("loaded")) == 8


def test_a_loaders_own_state_spares_the_reads():
    path = first_steps(Counts(10), ranks=1, steps=8)
    os.remove("read.jsonl")
    trainer(1).fit(Recorder(), Counts(10), ckpt_path=path)
    assert len(batches()) == 2 and len(notes("read")) == 3  # one more, to check the state


@pytest.mark.parametrize(
    ("before", "after", "ranks", "told"),
    [
        (shuffled(40), shuffled(50), 2, "dataset length was 40 and is now 50"),
        (shuffled(40), DataLoader(Ids(40), 2), 2, "sampler was RandomSampler and is now SequentialSampler"),
        (shuffled(40), [shuffled(40)] * 2, 2, "loaders was 1 and is now 2"),
        (DataLoader(Subset(Ids(99), range(40))), DataLoader(Subset(Ids(99), range(1, 41))), 2, "subset indices"),
        (DataLoader(Stream(40)), DataLoader(Stream(40)), 3, "ranks was 2 and is now 3"),
    ],
    ids=["length", "sampler", "loaders", "subset", "stream"],
)
def test_changed_data_is_refused_with_a_way_on(before, after, ranks, told):
    path = first_steps(before)
    with raises(RuntimeError, f"{told}.*resume_from_next_epoch=True"):
        trainer(ranks).fit(Joins(), after, ckpt_path=path)
    trainer(ranks, max_epochs=2, options={"resume_from_next_epoch": True}).fit(Joins(), after, ckpt_path=path)
    assert {record["epoch"] for record in notes("run")} == {1} and notes("run")[0]["step"] == 3


@pytest.mark.parametrize("path", ["ckpt/3.ckpt", "end.ckpt"])
def test_fine_tuning_from_a_finished_epoch_on_new_data(path):
    run = trainer(1, callbacks=[save_every(3)])
    run.fit(Recorder("first"), shuffled(6))
    run.save_checkpoint("end.ckpt")
    trainer(max_epochs=2).fit(Recorder(), DataLoader(shard(Stream(100, 108)), 2), ckpt_path=path)
    assert_once(seen(), range(100, 108))


def test_a_sampler_with_another_order_goes_on_at_the_same_position_with_a_warning():
    path = first_steps(DataLoader(Ids(8), sampler=range(8)), ranks=1)
    trainer(1).fit(Recorder(), DataLoader(Ids(8), sampler=range(7, -1, -1)), ckpt_path=path)
    assert seen() == [4, 3, 2, 1, 0] and len(warned("gives another order than before the checkpoint")) == 1


def test_a_stream_that_reads_differently_is_reported():
    path = first_steps(DataLoader(Stream(20)), ranks=1)
    trainer(1).fit(Recorder(), DataLoader(Stream(5, 20)), ckpt_path=path)
    assert len(warned("does not begin with the batch")) == 1


def test_drop_last_that_leaves_nothing_on_another_shape_still_validates():
    path = first_steps(DataLoader(Ids(30), 4, drop_last=True), steps=2)
    trainer(2).fit(Validating(), DataLoader(Ids(30), 8, drop_last=True), DataLoader(Ids(2)), ckpt_path=path)
    assert {record["stage"] for record in notes("run")} == {"val"}
