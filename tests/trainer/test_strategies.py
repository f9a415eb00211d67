"""Strategy hooks, and batches of every type."""

from collections import OrderedDict, UserDict, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import pytest
import torch
from pytorch_lightning.strategies import DDPStrategy
from torch.utils.data import DataLoader

from tests.kit import Augmented, Ids, Recorder, Validating, assert_once, note, notes, raises, seen, trainer


class DeviceLoader:
    """Like XLA's: reads everything ahead, hides the sampler, and swallows errors."""

    def __init__(self, loader):
        self._loader = loader

    def __len__(self):
        return len(self._loader)

    def __iter__(self):
        ready = []
        with suppress(OSError):
            ready.extend(self._loader)
        return iter(ready)


def rebuild(loader):
    return DataLoader(loader.dataset, loader.batch_size, sampler=loader.sampler)


class Rewraps(DDPStrategy):
    def __init__(self, wrap, together=1):
        super().__init__(start_method="fork")
        self.wrap, self.together = wrap, together

    @property
    def distributed_sampler_kwargs(self):
        return {"num_replicas": self.world_size // self.together, "rank": self.global_rank // self.together}

    def process_dataloader(self, loader):
        note("processed", kind=type(loader).__name__, length=len(loader))
        return self.wrap(loader)


@pytest.mark.parametrize("wrap", [DeviceLoader, rebuild])
def test_process_dataloader_runs_once_on_the_split_loader(wrap):
    loaders = DataLoader(Ids(16), 2, shuffle=True), DataLoader(Ids(15), 2)
    trainer(2, Rewraps(wrap), max_epochs=2).fit(Validating(), *loaders)
    assert notes("processed") == [{"kind": "DataLoader", "length": 4}] * 4
    assert_once(seen(stage="train", epoch=1), range(16))
    assert_once(seen(stage="val", epoch=1), range(15))
    assert seen(stage="train", rank=0, epoch=0) != seen(stage="train", rank=0, epoch=1)


def test_ranks_that_share_a_model_get_the_same_data():
    run = trainer(4, Rewraps(DeviceLoader, together=2))
    run.fit(Recorder(), DataLoader(Augmented(8), 2, shuffle=True))
    assert seen(rank=0) == seen(rank=1) and seen(rank=2) == seen(rank=3)
    assert_once(map(int, seen(rank=0) + seen(rank=2)), range(8))
    assert run.data_report()[0]["samples"] == 8


def test_an_error_that_the_wrapper_swallows_fails_the_run():
    class Corrupt(Ids):
        def __getitem__(self, i):
            if i == 5:
                raise OSError("truncated")
            return i

    with raises(OSError, r"(?s)truncated.*index 5"):
        trainer(2, Rewraps(DeviceLoader)).fit(Recorder(), DataLoader(Corrupt(8)))


class Pair(NamedTuple):
    ids: torch.Tensor
    rest: object = None


@dataclass
class Mutable:
    ids: torch.Tensor
    rest: object = None


@dataclass(frozen=True)
class Frozen:
    ids: torch.Tensor
    rest: object = None


class Custom:
    def __init__(self, ids):
        self.ids = ids


def every_type(samples):
    ids = torch.tensor(samples).float()
    mappings = [OrderedDict(a=ids), defaultdict(list, a=ids), UserDict(a=ids)]
    return Pair(ids, Frozen(ids, Mutable(ids, Pair(ids, (Frozen(ids), Custom(ids), mappings)))))


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_keep_their_types(workers):
    class Checks(Recorder):
        def ids(self, batch):
            frozen, custom, mappings = batch.rest.rest.rest.rest
            chain = batch, batch.rest, batch.rest.rest, batch.rest.rest.rest, frozen, custom, *mappings
            assert list(map(type, chain)) == [
                Pair,
                Frozen,
                Mutable,
                Pair,
                Frozen,
                Custom,
                OrderedDict,
                defaultdict,
                UserDict,
            ]
            assert frozen.ids.dtype == torch.float64
            return frozen.ids

    trainer(precision="64-true").fit(Checks(), DataLoader(Ids(8), 2, collate_fn=every_type, num_workers=workers))
    assert_once(seen(), range(8))
