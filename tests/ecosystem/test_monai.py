from functools import partial

import pytest
import torch
from monai.data import DataLoader, Dataset, ThreadDataLoader
from monai.transforms import Compose, RandShiftIntensityd

from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, N


def threaded(kind=ThreadDataLoader, **settings):
    return kind(Dataset([{"id": i} for i in range(N)]), batch_size=BATCH, shuffle=True, **settings)


class Echoing(ThreadDataLoader):
    def __len__(self):
        return super().__len__() * self.repeats


def echoing():
    return threaded(Echoing, repeats=2)


def shifts():
    return {tuple(round(i % 1, 3) for i in batch) for batch in kit.batches()}


def augmented(kind, workers):
    """MONAI's transforms draw from generators of their own."""
    shift = Compose([RandShiftIntensityd("id", (0.1, 0.9), prob=1.0)])
    data = Dataset([{"id": torch.tensor([float(i)])} for i in range(N)], shift)
    return kind(data, batch_size=BATCH, shuffle=True, num_workers=workers)


class ImageModel(promises.Model):
    def ids(self, batch):
        return batch["id"].as_tensor().flatten()


LOADERS = {
    "no workers": threaded,
    "workers": partial(threaded, num_workers=2),
    "thread workers": partial(threaded, num_workers=2, use_thread_workers=True),
}


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
class TestThreadDataLoader:
    def test_trains_and_resumes(self, build):
        promises.assert_trains_and_resumes(build, padding=1)

    def test_evaluates(self, build):
        promises.assert_evaluates(build)


def test_repeats_end_at_len_as_on_stock_and_are_reported():
    build, steps = partial(threaded, repeats=2), 6
    row = promises.assert_trains(build, padding=N // 2 + 2, dropped=N // 2)
    batches = kit.batches(epoch=0, rank=0)
    assert len(batches) == steps and batches[::2] == batches[1::2]
    assert row["dropped"] > 0 and kit.warned("Give it a `__len__`")
    promises.assert_resumes(build)


def test_repeats_that_len_counts_train_and_resume():
    promises.fit(echoing, callbacks=[kit.save_every(1)])
    for epoch in range(promises.EPOCHS):
        ids = promises.samples(epoch=epoch)
        assert set(ids) == set(range(N)) and len(ids) == 2 * (N + 1)
    promises.assert_resumes(echoing)


def test_repeats_that_len_counts_evaluate():
    promises.assert_evaluates(echoing, times=2)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [DataLoader, ThreadDataLoader])
def test_random_transforms_differ_by_worker_rank_and_epoch_and_resume(kind, workers):
    promises.assert_trains_and_resumes(partial(augmented, kind, workers), ImageModel, padding=1)
    assert len(shifts()) == len(kit.batches())
    assert not kit.warned("train_dataloader ")
