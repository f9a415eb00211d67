from functools import partial

import albumentations as A
import numpy as np
import pytest
from torch.utils.data import DataLoader

from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, EPOCHS, N


class Images(kit.Ids):
    """Albumentations' transforms draw from generators of their own."""

    def __init__(self, seed):
        super().__init__(N)
        brighten = A.RandomBrightnessContrast(brightness_limit=(0.1, 0.9), contrast_limit=(0, 0), p=1)
        self.transform = A.Compose([A.OneOf([brighten], p=1)], seed=seed)

    def __getitem__(self, i):
        return {"id": i + float(self.transform(image=np.zeros((2, 2, 3), np.float32))["image"][0, 0, 0])}


def augmented(seed=None, **settings):
    return DataLoader(Images(seed), BATCH, shuffle=True, **settings)


@pytest.mark.parametrize("seed", [None, 1])
@pytest.mark.parametrize("settings", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}])
def test_draws_differ_by_worker_rank_and_epoch_and_resume(seed, settings):
    promises.assert_trains_and_resumes(partial(augmented, seed, **settings), padding=1)
    assert len({round(i % 1, 7) for i in kit.seen()}) >= EPOCHS * N
    assert not kit.warned("train_dataloader ")


def test_its_seed_decides_the_draws_whatever_the_number_of_workers():
    for tag, seed, workers in (("first", 1, 0), ("again", 1, 2), ("other", 2, 0)):
        promises.fit(partial(augmented, seed, num_workers=workers), tag, max_epochs=1)
    assert kit.seen("first", rank=1) == kit.seen("again", rank=1) != kit.seen("other", rank=1)
