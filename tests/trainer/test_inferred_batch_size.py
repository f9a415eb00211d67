import pytest
import torch
from torch.utils.data import DataLoader, default_collate

from tests.kit import Ids, Recorder, Stream, trainer, warned


class Logs(Recorder):
    def __init__(self, **settings):
        super().__init__()
        self.settings = {"on_epoch": True, **settings}

    def training_step(self, batch):
        self.log("given", 1.0, on_epoch=True, batch_size=1)
        self.log("score", 1.0, **self.settings)
        return self.weight.sum()

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        self.training_step(batch)


def images(ids):
    return [torch.zeros(3, 5, 5) for _ in ids]


def detection(ids):
    return tuple(images(ids)), tuple({"boxes": torch.zeros(3, 4)} for _ in ids)


def time_first(ids):
    return torch.zeros(8, len(ids))


@pytest.mark.parametrize(("size", "collate"), [(4, images), (3, images), (4, detection), (4, time_first)])
def test_a_misread_size_is_told_once(size, collate):
    trainer(1, max_epochs=2).fit(Logs(), DataLoader(Ids(13), size, collate_fn=collate))
    (text,) = warned("infers a batch size")
    assert "'score'" in text and "batch_size=" in text


def test_it_is_told_once_on_ranks_for_the_loader_that_it_concerns():
    loaders = [DataLoader(Ids(13), 4), DataLoader(Ids(16), 4, collate_fn=images)]
    trainer().test(Logs(sync_dist=True), loaders, verbose=False)
    (text,) = warned("infers a batch size")
    assert "size of 3" in text and "[1] has 4 samples" in text


def test_it_is_told_for_a_stream():
    trainer(1).test(Logs(), DataLoader(Stream(13), 4, collate_fn=images), verbose=False)
    assert warned("infers a batch size")


@pytest.mark.parametrize("settings", [{"batch_size": 4}, {"on_epoch": False}, {"reduce_fx": "sum"}])
def test_a_size_that_is_given_or_not_used_gets_no_warning(settings):
    trainer(1).fit(Logs(**settings), DataLoader(Ids(13), 4, collate_fn=images))
    assert not warned("infers a batch size")


def test_a_size_that_may_be_right_gets_no_warning():
    collates = [
        default_collate,
        lambda ids: [torch.zeros(2 * len(ids), 5), torch.zeros(len(ids))],  # two views
        lambda ids: [torch.tensor([i for i in ids if i not in (5, 13)])] * 2,  # filtered
        lambda ids: [torch.zeros(5 + sum(ids))] * 2,  # packed
    ]
    ready = [torch.zeros(rows, 1) for rows in (5, 3)]
    loaders = [DataLoader(Ids(14), 4, collate_fn=collate) for collate in collates]
    loaders += [DataLoader(ready, None), DataLoader(ready, 1, collate_fn=lambda items: items[0]), [images(range(4))]]
    trainer(1).test(Logs(), loaders, verbose=False)
    assert not warned("infers a batch size")
