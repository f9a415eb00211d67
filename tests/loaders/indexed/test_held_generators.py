"""Generators that datasets, transforms and samplers hold neither repeat nor stand in the way of a resume."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader, Subset

from tests.conformance import assert_resumes_anywhere
from tests.kit import Ids, Recorder, seen, trainer, warned


def draw(rng):
    if isinstance(rng, torch.Generator):
        return float(torch.rand((), generator=rng, dtype=torch.float64))
    return rng.random()


class Jitter(torch.nn.Module):
    def __init__(self, rng):
        super().__init__()
        self.rng = rng

    def forward(self, _=None):
        return draw(self.rng)


class Draws(Ids):
    def __init__(self, *transforms):
        super().__init__(8)
        self.transforms = {"train": list(transforms)}

    def __getitem__(self, i):
        return torch.tensor([each(i) for each in self.transforms["train"]], dtype=torch.float64)


def nested(seed=1):
    held = random.Random(seed)
    return Subset(
        ConcatDataset(
            [
                Draws(
                    torch.nn.Sequential(Jitter(torch.Generator().manual_seed(seed))),
                    lambda _: held.random(),
                    partial(lambda rng, _: rng.random(), np.random.RandomState(seed)),
                    Jitter(np.random.Generator(np.random.Philox(seed))).forward,
                )
            ]
        ),
        range(8),
    )


def values(tag="run", **match):
    return [value for row in seen(tag, **match) for value in row]


def test_draws_differ_by_rank_batch_and_epoch_but_not_by_the_number_of_workers():
    for workers in (0, 2):
        loader = DataLoader(nested(), 2, num_workers=workers, persistent_workers=bool(workers))
        trainer(max_epochs=2).fit(Recorder(f"with{workers}"), loader)
    assert len(set(values("with2"))) == 2 * 8 * 4
    assert values("with0", rank=1) == values("with2", rank=1)


def test_the_users_seed_decides_the_draws():
    for tag, seed in (("first", 1), ("again", 1), ("other", 2)):
        trainer(1).fit(Recorder(tag), DataLoader(nested(seed), 2))
    assert values("first") == values("again") and not set(values("first")) & set(values("other"))


def test_generators_that_began_equal_stay_equal():
    twins = Draws(Jitter(np.random.default_rng(3)), Jitter(np.random.default_rng(3)))
    trainer(max_epochs=2).fit(Recorder(), DataLoader(twins, 2, num_workers=1))
    assert all(image == mask for image, mask in seen()) and len(set(values())) == 16


class Helped:
    def __init__(self, rng):
        self.helper = SimpleNamespace(parts=[Jitter(rng)])

    def __len__(self):
        return 8

    def __iter__(self):
        return iter(sorted(range(8), key=self.helper.parts[0]))


def shared(workers=0):
    rng = np.random.default_rng(5)
    return DataLoader(Draws(Jitter(rng)), 2, sampler=Helped(rng), num_workers=workers)


def test_one_that_the_sampler_shares_does_not_echo_it():
    trainer(1, max_epochs=2).fit(Recorder(), shared())
    assert len(set(values())) == 16 and not set(values()) & set(np.random.default_rng(5).random(64))


class Redraws(Ids):
    """Picks its samples for each epoch."""

    def __init__(self, rng):
        super().__init__(4)
        self.rng = rng

    def set_epoch(self, epoch):
        self.rows = [self.rng.random() for _ in range(4)]

    def __getitem__(self, i):
        return self.rows[i]


def test_ranks_agree_on_what_set_epoch_draws():
    trainer(max_epochs=2).fit(
        Recorder(), DataLoader(Redraws(np.random.default_rng(1)), 2, num_workers=1, persistent_workers=True)
    )
    assert len(set(seen())) == 8


def with_val():
    data = Draws(Jitter(np.random.default_rng()))
    return DataLoader(data, 4), DataLoader(data, 8)


RESUMED = {
    "transforms": lambda: DataLoader(Draws(Jitter(np.random.default_rng())), 4, num_workers=1),
    "shared with the sampler": shared,
    "shared with validation": with_val,
    "a sampler's helper": lambda: DataLoader(Ids(8), 4, sampler=Helped(random.Random())),
    "global draws in set_epoch": lambda: DataLoader(Redraws(np.random), 2),
    "own draws in set_epoch": lambda: DataLoader(Redraws(random.Random()), 2, num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("make", RESUMED.values(), ids=RESUMED)
def test_draws_resume_exactly(make):
    assert_resumes_anywhere(make, hooks=("on_train_batch_end", "on_train_epoch_end"))
    assert not warned("train_dataloader ")


@pytest.mark.parametrize("shared", [True, False])
def test_two_loaders_draw_alike_only_from_separate_generators(shared):
    class Joined(Recorder):
        def ids(self, batch):
            return torch.cat(batch, 1)

    first, second = (Draws(Jitter(np.random.default_rng(3))) for _ in range(2))
    trainer(1).fit(Joined(), [DataLoader(first, 2), DataLoader(first if shared else second, 2)])
    assert len(set(values())) == (16 if shared else 8)
