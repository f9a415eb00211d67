"""Bad items, unreadable and changed files, and checkpoints that do not fit a `FileStream`."""

import random

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_data import FileStream, mix, pack
from lightning_data.trainer import saving
from tests.kit import Recorder, assert_once, notes, raises, save_every, seen, trainer, warned
from tests.loops.front_ends import train
from tests.pretraining.corpus import cases, fit, items, loader, read, stream


def breaks_off(file):
    for item in read(file):
        if item == 205:
            raise OSError("The file is cut short.")
        yield item


def refuses(item):
    if item in (3, 404):
        raise ValueError("A bad item.")
    return item


@cases("workers", 2, 0)
def test_bad_items_and_the_rest_of_a_file_are_left_out_and_counted_once(workers):
    def make():
        return loader(workers, read=breaks_off, transform=refuses)

    train("trainer", 1, make, save_at=12, max_bad_samples=3)
    train("trainer", 1, make, resume=True, max_bad_samples=3)
    for epoch in (0, 1):
        assert_once(seen(epoch=epoch), set(items()) - {3, 404, *range(205, 212)})
    assert len(notes("run-report")[-1]["bad_samples"]) == 3
    assert warned("item 4 of 4") and warned("reading 2 from item 5 on") and not warned("gives other items")


@pytest.mark.parametrize("settings, told", [({"read": breaks_off}, "reading 2"), ({"transform": refuses}, "item")])
@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_names_the_file_and_the_option(settings, told, workers):
    with pytest.raises((OSError, ValueError), match=f"(?s)While .*{told}.*max_bad_samples"):
        fit("run", loader(workers, **settings))


@cases("workers", 1, 0)
def test_too_many_bad_items_end_an_endless_stream(workers):
    with raises(RuntimeError, "max_bad_samples"):
        fit("run", loader(workers, transform=lambda item: 1 / 0, repeat=True), 2, options={"max_bad_samples": 5})


def test_an_endless_stream_without_items_says_so():
    with pytest.raises(RuntimeError, match="would wait for ever"):
        fit("run", loader(files=[3], repeat=True))


@pytest.mark.parametrize("shuffle", [False, True])
@cases("workers", 0, 2)
def test_a_changed_file_is_named(shuffle, workers):
    fit("first", loader(files=[2], shuffle=shuffle), max_steps=2, callbacks=[save_every(2)])
    fit("rest", loader(workers, files=[2], shuffle=shuffle, read=lambda file: read(file)[1:]), 1, 2)
    assert warned("The file 2 gives other items")


@pytest.mark.parametrize(
    "data, told",
    [
        (lambda: loader(files=[0, 1, 2, 4, 3, 5, 6]), "another list of 7, which differs at 4"),
        (lambda: loader(files=range(8)), "had 7 files.*at 7"),
        (lambda: loader(shuffle=False), "had `shuffle=True`"),
        (lambda: DataLoader(mix([stream()], [1]), 2), "it had `FileStream`"),
        (lambda: DataLoader(range(47), 2), "Cannot resume"),
    ],
)
def test_other_data_is_refused_unless_the_epoch_is_given_up(data, told):
    fit("first", loader(), max_steps=2, callbacks=[save_every(2)])
    with pytest.raises(RuntimeError, match=f"(?s){told}.*resume_from_next_epoch"):
        fit("refused", data(), 1, 2)
    fit("rest", data(), 1, 2, max_epochs=2, options={"resume_from_next_epoch": True})
    assert not seen("rest", epoch=0) and len(set(seen("rest"))) >= 47


def test_giving_up_the_epoch_starts_an_endless_stream_again_and_says_so():
    flags = {"limit_train_batches": 5, "max_epochs": 2}
    fit("first", loader(repeat=True, shuffle=False), max_steps=2, callbacks=[save_every(2)], **flags)
    fit("rest", loader(repeat=True, shuffle=False), 1, 2, options={"resume_from_next_epoch": True}, **flags)
    assert seen("rest") == items()[:10] and warned("starts again from its first item")


def test_ranks_with_other_lists_are_refused():
    with raises(RuntimeError, "other files on rank 1 than on rank 0"):
        trainer().fit(Recorder(), lambda: loader(files=range(torch.distributed.get_rank(), 7)))


def test_ranks_with_other_numbers_of_workers_are_refused():
    with raises(RuntimeError, "the same `num_workers`"):
        trainer().fit(Recorder(), lambda: loader(1 + torch.distributed.get_rank()))


@pytest.mark.parametrize("ranks, workers", [(2, 0), (1, 2)])
def test_a_read_that_shuffles_a_shared_file_is_refused(ranks, workers):
    with raises(RuntimeError, "share the file 0"):
        fit("run", loader(workers, files=[0], read=lambda _: random.sample(range(1000), 1000)), ranks)


def test_a_checkpoint_that_lacks_a_rank_is_refused(monkeypatch):
    monkeypatch.setattr(saving, "_PATIENCE", 0.2)

    class SavesAlone(Recorder):
        def on_train_batch_end(self, *_):
            if self.global_step == 2:  # the barrier pairs with the one in Lightning's `save_checkpoint`
                self.trainer.strategy.barrier() if self.global_rank else self.trainer.save_checkpoint("ckpt/2.ckpt")

    trainer(max_steps=3).fit(SavesAlone("first"), loader())
    for ranks in (1, 2):
        with raises(RuntimeError, "does not say where rank 1 was"):
            fit("rest", loader(), ranks, 2)
    fit("rest", loader(), 1, 2, max_epochs=2, options={"resume_from_next_epoch": True})
    assert_once(seen("rest"), items())


@pytest.mark.parametrize(
    "arguments, settings, told",
    [
        (("data/*.txt", read), {}, "takes a list of files"),
        (({1, 2}, read), {}, "takes a list of files"),
        (([], read), {}, "got no files"),
        (([1], "r"), {}, "as `read`"),
        (([1], read), {"buffer_size": 0}, "positive integer"),
        (([1], lambda file: "text"), {}, "write `yield`"),
    ],
)
def test_wrong_arguments(arguments, settings, told):
    with pytest.raises((TypeError, ValueError), match=told):
        list(FileStream(*arguments, **settings))


def test_a_bad_item_in_a_mix_is_named_by_its_source_file_and_number():
    data = mix({"web": stream([0], transform=refuses, shuffle=False)}, [1])
    (run := trainer(1, options={"max_bad_samples": 1, "threads": 2})).fit(Recorder(), DataLoader(data, 2))
    (row,) = run.data_report()
    assert row["bad_samples"] == [("web", 0, 3)] and row["notes"] == ["threads do not apply to a stream"]


def test_an_evaluation_that_would_never_end_is_warned_of():
    class Stops(Recorder):
        def test_step(self, batch, batch_idx):
            if batch_idx == 40:
                raise TimeoutError

    trainer(1, limit_test_batches=3).test(Recorder(), loader(repeat=True))
    assert not warned("never ends")
    with pytest.raises(TimeoutError):
        trainer(1).test(Stops(), loader(repeat=True))
    assert warned("never ends by itself. Leave that out, or set `limit_test_batches`")


def test_an_endless_stream_of_empty_documents_is_refused():
    with pytest.raises(ValueError, match="in a row that have no token"):
        next(iter(pack(iter(bytes, None), 8)))
