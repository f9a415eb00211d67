"""`batches_at` gives what the run had, or says why it cannot."""

import copy
import random
import warnings

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from torch.utils.data import ConcatDataset, DataLoader, DistributedSampler, SubsetRandomSampler, get_worker_info

from lightning_data import CycleIterator, LengthBatchSampler, MixSampler, batches_at
from lightning_data.objects.fingerprint import fingerprint
from lightning_data.randomness.global_rng import RngState
from tests.checkpoint.test_format import FIXTURES
from tests.kit import Augmented, Ids, Stream, notes
from tests.trainer.steps.test_skipping import Numbered, SavesOnException, fit, quick, shuffled


class Rich(Augmented):
    """Draws from the global generators and its own, and follows the epoch in shared memory."""

    def __init__(self, n):
        self.n, self.rng, self.epoch = n, np.random.default_rng(), torch.zeros(()).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)
        self.shift = random.random() / 10

    def __getitem__(self, i):
        return super().__getitem__(i) / 2 + i / 2 + self.rng.random() / 10 + self.shift + 100 * int(self.epoch)


class NoisyBuffer:
    def __init__(self):
        self.buffer = torch.zeros(2, dtype=torch.float64)

    def __call__(self, samples):
        return self.buffer[: len(samples)].copy_(torch.tensor(samples) + torch.rand(()) / 10)


class InPlace:
    def __init__(self, n):
        self.order = list(range(n))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


def rich(**settings):
    return DataLoader(Rich(21), 2, shuffle=True, generator=torch.Generator(), collate_fn=NoisyBuffer(), **settings)


def mixed(weights=(2, 1)):
    data = ConcatDataset([Augmented(14), Augmented(9)])
    return DataLoader(data, 2, sampler=MixSampler(data, weights))


def ends():
    return ModelCheckpoint("ends", "{epoch}", save_top_k=-1, auto_insert_metric_name=False)


def assert_served(loader, checkpoint, steps, tag="run"):
    """It serves exactly these steps, without a warning."""
    for step in steps:
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            got = batches_at(loader, checkpoint, step=step)
        wanted = sorted(notes(tag, stage="train", step=step), key=lambda each: (each["batch_idx"], each["rank"]))
        assert [(each.rank, Numbered().ids(each.data).tolist()) for each in got] == [
            (each["rank"], each["ids"]) for each in wanted
        ]
    for step in (steps[0] - 1, steps[-1] + 1):
        with pytest.raises(ValueError, match=f"which are {steps[0]} to {steps[-1]}"):
            batches_at(loader, checkpoint, step=step)


def test_it_reproduces_all_ranks_and_the_window_and_changes_nothing():
    fit("run", rich(), ranks=2, accumulate_grad_batches=2, callbacks=[ends()])
    loader = rich(num_workers=1)

    def state():
        held = loader.generator.get_state(), loader.dataset.rng.bit_generator.state, loader.dataset.epoch
        return fingerprint([*held, sorted(vars(loader.dataset)), loader.collate_fn.buffer, RngState.take()])

    before, attributes = state(), dict(vars(loader))
    batch = batches_at(loader, torch.load("run/4.ckpt", weights_only=False), step=3)[1]
    assert state() == before and vars(loader) == attributes and not hasattr(Rich.set_epoch, "__wrapped__")
    assert batch.rank == 1 and batch.indices == [int(each) - 100 for each in batch.data]
    assert_served(loader, "run/4.ckpt", range(3, 6))
    assert_served(loader, "run/6.ckpt", range(6, 9))
    assert_served(loader, "ends/0.ckpt", range(3, 6))


CASES = {
    "mix": (mixed, {"limit_train_batches": 7}, range(7, 14)),
    "lengths": (
        lambda: DataLoader(Augmented(16), batch_sampler=LengthBatchSampler([5] * 16, max_tokens=10)),
        {},
        range(8, 16),
    ),
    "in place": (lambda: DataLoader(Augmented(14), 2, sampler=InPlace(14)), {}, range(7, 14)),
    "held": (
        lambda: DataLoader(Ids(14), 2, sampler=SubsetRandomSampler(range(14), torch.Generator())),
        {},
        range(7, 14),
    ),
    "cycled": (lambda: [shuffled(14), CycleIterator(shuffled(5))], {}, range(7, 14)),
    "scheduled": (lambda: shuffled(14), {"callbacks": [GradientAccumulationScheduler({1: 2})]}, range(7, 11)),
    "worker_init_fn": (lambda: shuffled(14, num_workers=1, worker_init_fn=random.seed), {}, range(7, 14)),
}


@pytest.mark.parametrize("case", quick(CASES, "cycled", "scheduled"))
def test_it_serves_the_epoch_in_which_the_checkpoint_resumes(case):
    data, settings, steps = CASES[case]
    fit("run", data(), max_epochs=2, **settings)
    assert_served(data(), "run/9.ckpt", steps)
    assert_served(data(), f"run/{steps[0]}.ckpt", steps)


@pytest.mark.slow
def test_a_distributed_sampler_is_given_each_rank():
    def loader(rank):
        return DataLoader(Augmented(12), 2, sampler=DistributedSampler(range(12), 2, rank))

    class Splits(Numbered):
        def train_dataloader(self):
            return loader(self.global_rank)

    fit("run", None, ranks=2, model=Splits)
    assert_served(loader(0), "run/4.ckpt", range(3, 6))


def test_it_follows_a_planned_skip_and_refuses_what_came_before_one():
    fit("run", shuffled(), {3: 4}, max_epochs=1)
    assert_served(shuffled(), "run/2.ckpt", range(6))
    assert_served(shuffled(), "run/4.ckpt", range(3, 6))


def test_it_goes_back_over_a_resume_but_not_over_a_change():
    fit("run", mixed(), max_steps=4)
    fit("run", mixed(), resume="run/4.ckpt", max_steps=6)
    fit("run", mixed((1, 3)), resume="run/6.ckpt", max_epochs=1)
    assert_served(mixed((1, 3)), "run/8.ckpt", range(6, len(mixed((1, 3)))))
    assert batches_at(mixed(), "run/6.ckpt", step=1)[0].data.tolist() == notes("run", step=1)[0]["ids"]
    fit("first", shuffled(), max_steps=2)
    fit("wider", DataLoader(Augmented(20), 4, shuffle=True), resume="first/2.ckpt", max_epochs=1)
    assert_served(DataLoader(Augmented(20), 4, shuffle=True), "wider/3.ckpt", range(2, 6), "wider")


def test_the_checkpoint_of_an_exception_serves_the_step_that_raised():
    class Raises(Numbered):
        def on_train_batch_end(self, _, __, batch_idx):
            assert batch_idx != 6

    with pytest.raises(AssertionError):
        fit("run", rich(), model=Raises, callbacks=[SavesOnException()], accumulate_grad_batches=2)
    assert batches_at(rich(), "stopped.ckpt", step=3)[0].data.tolist() == notes("run", step=3)[0]["ids"]


def test_what_hooks_did_to_the_seeds_is_kept_and_what_they_may_do_is_said():
    loader = rich()

    class Reseeds(pl.Callback):
        def on_train_epoch_start(self, trainer, _):
            loader.generator.manual_seed(50 + trainer.current_epoch)
            if trainer.current_epoch == 2:
                loader.dataset.set_epoch(7)

    fit("run", loader, max_steps=23, callbacks=[Reseeds()])
    assert_served(rich(), "run/13.ckpt", range(11, 22))
    with pytest.warns(UserWarning, match="`Reseeds.on_train_epoch_start` may have changed"):
        batches_at(rich(), "run/11.ckpt", step=12)
    with pytest.warns(UserWarning, match="own call of `set_epoch`"):  # which drew from generators that nobody seeded
        batches_at(rich(), "run/23.ckpt", step=22)


def make_generator(_):
    get_worker_info().dataset.rng = random.Random()


def test_augmentation_that_the_run_did_not_seed_is_not_passed_off_as_its_own():
    for tag, options in (("threads", {"threads": 2}), ("did not seed", {"seed_dataset_generators": False})):
        fit(tag, rich(), options=options, max_steps=1)
        with pytest.warns(UserWarning, match=tag):
            batches_at(rich(), f"{tag}/1.ckpt", step=0)
    fit("later", rich(), resume="threads/1.ckpt", max_steps=2)
    with pytest.raises(ValueError, match="which are 1 to 10"):
        batches_at(rich(), "later/2.ckpt", step=0)
    fit("run", shuffled(), max_steps=1)
    with pytest.raises(ValueError, match="makes the generator"):
        batches_at(shuffled(num_workers=1, worker_init_fn=make_generator), "run/1.ckpt", step=0)


def test_another_loader_is_refused():
    fit("run", shuffled(21), max_steps=2)
    others = {
        "batch size was 2": DataLoader(Augmented(21), 3, shuffle=True),
        "dataset length was 21": shuffled(22),
        "length was 11": shuffled(21, drop_last=True),
        "sampler was RandomSampler": DataLoader(Augmented(21), 2),
        "other random generators": shuffled(21, generator=torch.Generator()),
        "1 training loader": [shuffled(21), shuffled(21)],
        "indexable data": DataLoader(Stream(21), 2),
    }
    for text, loader in others.items():
        with pytest.raises(ValueError, match=text):
            batches_at(loader, "run/2.ckpt", step=1)
    used = DataLoader(Ids(20), 2, sampler=InPlace(20))
    fresh = copy.deepcopy(used)
    fit("used", used, max_steps=3)
    with pytest.raises(ValueError, match="another order"):
        batches_at(used, "used/2.ckpt", step=0)
    assert batches_at(fresh, "used/2.ckpt", step=0)[0].indices == notes("used")[0]["ids"]


def test_runs_that_it_cannot_follow_are_refused():
    class ByHand(Numbered):
        def training_step(self, batch, batch_idx):
            self.optimizers().step()

    def by_hand(tag):
        model = ByHand(tag)
        model.automatic_optimization = False
        return model

    def holed():
        return DataLoader(Ids(20), 2, collate_fn=lambda ids: None if 2 in ids else torch.tensor(ids))

    fit("hand", shuffled(), model=by_hand, max_steps=2)
    fit("stream", DataLoader(Stream(20), 2), max_steps=2)
    fit("holes", holed(), max_steps=3)
    refused = {"hand/2.ckpt": "manual optimization", "stream/2.ckpt": "read a stream", "holes/3.ckpt": "only step 3"}
    refused |= {FIXTURES / f"version-{version}.ckpt": "an earlier release" for version in (1, 2, 3)}
    for checkpoint, text in refused.items():
        with pytest.raises(ValueError, match=text):
            batches_at(shuffled(), checkpoint, step=1)
    with pytest.raises(ValueError, match="holds no position"):
        batches_at(shuffled(), {"state_dict": {}}, step=1)


def test_a_buffer_that_a_hook_had_filled_is_missed():
    buffer = list(range(8))

    class Fills(pl.Callback):
        def on_train_epoch_start(self, *_):
            buffer[:] = range(100, 108)

    fit("run", DataLoader(buffer, 2), callbacks=[Fills()], max_epochs=1)
    assert_served(DataLoader(buffer, 2), "run/2.ckpt", range(4))
    with pytest.warns(UserWarning, match="holds other numbers"):
        batches_at(DataLoader(list(range(8)), 2), "run/2.ckpt", step=1)


def test_a_call_from_inside_the_run_does_not_change_it():
    def loader():
        made = rich()
        made.dataset.rng = np.random.default_rng(0)
        return made

    class Looks(pl.Callback):
        def on_train_batch_start(self, trainer, *_):
            if trainer.global_step == 14:
                assert_served(trainer.train_dataloader, "looks/2.ckpt", range(11), "looks")

    fit("run", loader(), max_steps=24)
    fit("looks", loader(), max_steps=24, callbacks=[Looks()])
    assert notes("looks") == notes("run")
