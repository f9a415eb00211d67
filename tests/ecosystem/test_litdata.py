import time
from functools import partial

import pytest
from litdata import StreamingDataLoader, StreamingDataset
from litdata.streaming import Cache
from torch.utils.data import DataLoader

from lightning_data import shard
from tests import kit
from tests.ecosystem import promises
from tests.ecosystem.promises import BATCH, RANKS, N


@pytest.fixture(autouse=True)
def chunks(own_folder_and_environment, tmp_path):
    (tmp_path / "chunks").mkdir()
    cache = Cache("chunks", chunk_size=5)
    for i in range(N):
        cache[i] = {"id": i}
    cache.done()
    cache.merge()


def streaming(workers=0, wrap=lambda dataset: dataset, **settings):
    dataset = StreamingDataset("chunks", shuffle=True, **settings)
    return StreamingDataLoader(wrap(dataset), batch_size=BATCH, num_workers=workers)


def in_torchs_loader(**settings):
    return DataLoader(StreamingDataset("chunks", shuffle=True, **settings), BATCH)


LOADERS = {
    "no workers": streaming,
    "workers": partial(streaming, 2),
    "through shard": partial(streaming, wrap=shard),
    "in torch's loader": in_torchs_loader,
}


@pytest.mark.parametrize("build", LOADERS.values(), ids=LOADERS)
class TestChunks:
    def test_train_and_resume(self, build):
        promises.assert_trains_and_resumes(partial(build, drop_last=False), dropped=RANKS * BATCH - 1)

    def test_evaluate(self, build):
        promises.assert_evaluates(partial(build, drop_last=False))


def test_by_default_it_drops_what_does_not_fill_a_step():
    promises.fit(streaming, callbacks=[kit.save_every(1)])
    for epoch in range(promises.EPOCHS):
        ids = promises.samples(epoch=epoch)
        assert len(set(ids)) == len(ids) == N - N % (RANKS * BATCH)
    promises.assert_resumes(streaming)


class ValidatingModel(promises.Model):
    """A checkpoint from an epoch's last step then resumes inside that epoch."""

    def val_dataloader(self):
        return streaming()

    def validation_step(self, batch, batch_idx):
        pass


class DearState(StreamingDataLoader):
    """As with many chunks, whose names the state lists: it is not kept for every batch."""

    def state_dict(self):
        time.sleep(0.02)
        return super().state_dict()


@pytest.mark.parametrize("validates", [False, True])
def test_a_state_that_is_slow_to_take_resumes(validates):
    def build():
        return DearState(StreamingDataset("chunks", shuffle=True, drop_last=False), batch_size=BATCH, num_workers=2)

    model = ValidatingModel if validates else promises.Model
    promises.assert_trains_and_resumes(build, model, dropped=RANKS * BATCH - 1)


def test_a_loader_built_before_the_ranks_exist_is_reported():
    row = promises.fit(streaming(), max_epochs=1)
    assert row["repeated"] == N
    assert kit.warned("must be built where ranks exist")
