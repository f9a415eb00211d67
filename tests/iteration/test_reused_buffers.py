"""Reading ahead overwrites no batch that lies in a buffer which its loader fills again."""

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from lightning_data import DataConnector
from tests.conformance import assert_resumes_anywhere
from tests.kit import Ids, Recorder, SizedStream, Stream, Validating, note, notes, seen, trainer


class IntoBuffer:
    def __init__(self):
        self.buffer = torch.zeros(2, dtype=torch.long)

    def __call__(self, samples):
        return self.buffer[: len(samples)].copy_(torch.as_tensor(samples))


class Staging(DataLoader):
    def __iter__(self):
        return map(IntoBuffer(), super().__iter__())


class Counts(IterableDataset):
    """Goes on where it was left, and starts over only once it has seen its end."""

    def __init__(self, size):
        self.size, self.at = size, 0

    def __len__(self):
        return self.size

    def __iter__(self):
        while self.at < self.size:
            self.at += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


LOADERS = {
    "subclass": lambda: Staging(Ids(7), 2),
    "subclass with workers": lambda: Staging(Ids(7), 2, num_workers=1),
    "subclass over a stream": lambda: Staging(SizedStream(7), 2),
    "stream": lambda: DataLoader(SizedStream(7), 2, collate_fn=IntoBuffer()),
    "stream with a state": lambda: DataLoader(Counts(7), 2, collate_fn=IntoBuffer()),
    "indexable": lambda: DataLoader(Ids(7), 2, collate_fn=IntoBuffer()),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_the_trainer_gives_each_batch_and_knows_the_last(kind):
    class Notes(Validating):
        def on_train_batch_end(self, *_):
            note("last", last=self.trainer.is_last_batch)

    trainer(1, max_epochs=2, options={"max_bad_samples": 1}).fit(Notes(), LOADERS[kind](), LOADERS[kind]())
    assert seen(stage="train") == seen(stage="val") == [*range(7)] * 2
    assert [each["last"] for each in notes("last")] == [False, False, False, True] * 2


@pytest.mark.parametrize("stage", ["train", "val"])
def test_a_plain_loop_reads_no_further_than_torch_even_without_a_length(stage):
    for loader in (LOADERS["subclass"](), DataLoader(Stream(7), 2, collate_fn=IntoBuffer())):
        prepared = DataConnector().prepare_dataloader(loader, stage)
        assert [i for batch in prepared for i in batch.tolist()] == list(range(7))


@pytest.mark.parametrize("taken", [1, 2, 3])
@pytest.mark.parametrize("collate", [None, IntoBuffer()], ids=["read ahead", "not read ahead"])
def test_a_plain_loop_that_left_a_stream_early_resumes_where_it_would_go_on(collate, taken):
    whole, resumed = (DataConnector().prepare_dataloader(DataLoader(Counts(12), 2, collate_fn=collate)) for _ in "ab")
    for number, _ in enumerate(whole, 1):
        if number == taken:
            resumed.load_state_dict(whole.state_dict())
            break
    whole.set_epoch(1), resumed.set_epoch(1)
    wanted = [batch.tolist() for batch in whole]
    assert [batch.tolist() for batch in resumed] == wanted and wanted[0][0] == 2 * (taken if collate else taken + 1)


def test_a_rank_that_counts_what_it_has_left_keeps_its_last_batch():
    class Uneven(Recorder):
        def train_dataloader(self):
            stream = SizedStream(100, 110) if self.global_rank else SizedStream(4)
            return DataLoader(stream, 2, collate_fn=IntoBuffer())

    (run := trainer()).fit(Uneven())
    assert seen(rank=1) == [100, 101, 102, 103] and run.data_report()[0]["dropped"] == 6


class Halves(DataLoader):
    """Cuts each batch in two, and does not say so in its length."""

    def __iter__(self):
        return (half for batch in super().__iter__() for half in batch.chunk(2))


class HalvesTheLast(DataLoader):
    def __iter__(self):
        return (part for batch in super().__iter__() for part in batch.chunk(2 if 5 in batch else 1))

    def __len__(self):
        return super().__len__() + 1


class HalvesTheSecond(DataLoader):
    def __iter__(self):
        return (part for batch in super().__iter__() for part in batch.chunk(2 if 3 in batch else 1))


@pytest.mark.parametrize("kind", [Staging, Halves, HalvesTheLast, HalvesTheSecond])
def test_a_subclass_resumes_between_the_pieces_of_a_step(kind):
    assert_resumes_anywhere(lambda: kind(Ids(6), 2), max_epochs=1)


class Filters(DataLoader):
    def __iter__(self):
        return (batch for batch in map(IntoBuffer(), super().__iter__()) if batch[0] < 6)


class Overstated(Stream):
    def __len__(self):
        return 10


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize(
    "make", [lambda: Filters(Ids(10), 2), lambda: DataLoader(Overstated(6), 2, collate_fn=IntoBuffer())]
)
def test_a_loader_that_ends_before_its_length_steps_and_validates(make, window):
    run = trainer(1, max_epochs=2, accumulate_grad_batches=window)
    run.fit(Validating(), loader := make(), DataLoader(Ids(1)))
    assert seen(stage="train") == [*range(6)] * 2
    steps = [3, 6] if window == 1 else [1, 2] if isinstance(loader, Filters) else [2, 4]  # a subclass steps as on stock
    assert [each["step"] for each in notes("run", stage="val")] == steps


def test_a_step_may_read_the_buffer_of_a_subclass_under_accumulation():
    static = torch.zeros(2, dtype=torch.long)  # as the input of a captured graph is

    class Fills(DataLoader):
        def __iter__(self):
            return map(static.copy_, super().__iter__())

    class ReadsTheBuffer(Recorder):
        def ids(self, batch):
            return static

    trainer(1, accumulate_grad_batches=2).fit(ReadsTheBuffer(), Fills(Ids(8), 2))
    assert seen() == list(range(8))
